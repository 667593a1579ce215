//! The small operations that a model records.

use std::fmt;
use std::str::FromStr;

use anyhow::Context;
use serde::{Deserialize, Serialize};

use super::ParameterId;

/// Added to batch norm's variance.
pub const NORM_EPSILON: f64 = 1e-5;
/// The share of a batch's statistics in batch norm's running ones.
pub const NORM_MOMENTUM: f64 = 0.1;

/// The size of one image's activations. Tensors are NHWC, and a vector is 1×1.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Shape {
    pub height: usize,
    pub width: usize,
    pub channels: usize,
}

impl Shape {
    pub const fn new(height: usize, width: usize, channels: usize) -> Self {
        Self { height, width, channels }
    }

    pub const fn pixels(self) -> usize {
        self.height * self.width
    }

    pub const fn elements(self) -> usize {
        self.pixels() * self.channels
    }

    pub const fn with_channels(self, channels: usize) -> Self {
        Self { channels, ..self }
    }
}

impl fmt::Display for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}x{}x{}", self.height, self.width, self.channels)
    }
}

impl FromStr for Shape {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> anyhow::Result<Self> {
        let sides: Option<Vec<usize>> =
            text.split(['x', 'X', '×']).map(|side| side.trim().parse().ok()).collect();
        let [height, width, channels] =
            sides.and_then(|it| it.try_into().ok()).context("write it like 64x64x1")?;
        Ok(Self::new(height, width, channels))
    }
}

/// A square window that slides over a map.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Window {
    pub size: usize,
    pub stride: usize,
    pub padding: usize,
}

impl Window {
    /// Each pixel by itself.
    pub const POINT: Self = Self { size: 1, stride: 1, padding: 0 };
    /// 2×2 windows that halve a map.
    pub const HALVING: Self = Self { size: 2, stride: 2, padding: 0 };

    /// A window padded by half its size, which at stride 1 keeps the size of a map.
    pub const fn centred(size: usize, stride: usize) -> Self {
        Self { size, stride, padding: size / 2 }
    }

    pub const fn taps(self) -> usize {
        self.size * self.size
    }

    /// The shape that sliding over `input` gives, or `None` where the window does not fit.
    pub fn slide(self, input: Shape) -> Option<Shape> {
        let side = |side: usize| {
            Some((side + 2 * self.padding).checked_sub(self.size)?.checked_div(self.stride)? + 1)
        };
        let sound = self.padding < self.size;
        sound.then_some(Shape::new(side(input.height)?, side(input.width)?, input.channels))
    }
}

/// What a network does to each channel of its pixels before the first layer pads them with zeros:
/// (pixel − mean) / deviation. A grey image takes the first of each three.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Normalisation {
    pub mean: [f64; 3],
    pub deviation: [f64; 3],
}

impl Normalisation {
    pub const NONE: Self = Self { mean: [0.0; 3], deviation: [1.0; 3] };
}

impl Default for Normalisation {
    fn default() -> Self {
        Self::NONE
    }
}

/// The result of an operation: its position on the tape.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Value(pub(crate) usize);

impl Value {
    pub const fn index(self) -> usize {
        self.0
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct NormParameters {
    pub scale: ParameterId,
    pub shift: ParameterId,
    pub running_mean: ParameterId,
    pub running_variance: ParameterId,
}

/// One operation. Wherever candidates tie, the first wins.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Op {
    /// The batch's augmented pixels, from 0 to 1, after the network's [`Normalisation`].
    Image,
    /// A tensor that the caller sets, and whose gradient the caller may read.
    Variable,
    /// The weight is `[filters, channels, size, size]`.
    Conv {
        input: Value,
        weight: ParameterId,
        bias: Option<ParameterId>,
        window: Window,
    },
    /// The weight is `[outputs, inputs]`, with the input flattened channel first, as PyTorch does.
    Linear {
        input: Value,
        weight: ParameterId,
        bias: Option<ParameterId>,
        /// Scales each row of the weight to unit length first.
        unit_rows: bool,
    },
    /// A vector times `length`, over its own length or [`super::Loss::SMALLEST_LENGTH`], whichever is larger.
    Rescale {
        input: Value,
        length: f64,
    },
    /// Max-feature-map: the larger of each channel in the first half and its partner in the second.
    Mfm {
        input: Value,
    },
    Add {
        left: Value,
        right: Value,
    },
    /// Candidates go row by row, and padding is never one.
    MaxPool {
        input: Value,
        window: Window,
        /// Adds the window's mean, in which padding counts as zeros.
        plus_mean: bool,
    },
    /// The mean of each channel over the whole map.
    AveragePool {
        input: Value,
    },
    BatchNorm {
        input: Value,
        parameters: NormParameters,
    },
    Relu {
        input: Value,
    },
    /// Inverted dropout. `site` numbers the dropouts of a network, for [`crate::random::dropout_keeps`].
    Dropout {
        input: Value,
        rate: f64,
        site: u32,
    },
}

impl Op {
    pub fn inputs(&self) -> Vec<Value> {
        match *self {
            Op::Image | Op::Variable => vec![],
            Op::Add { left, right } => vec![left, right],
            Op::Conv { input, .. }
            | Op::Linear { input, .. }
            | Op::Rescale { input, .. }
            | Op::Mfm { input }
            | Op::MaxPool { input, .. }
            | Op::AveragePool { input }
            | Op::BatchNorm { input, .. }
            | Op::Relu { input }
            | Op::Dropout { input, .. } => vec![input],
        }
    }
}

/// An operation and the shape of its result.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Node {
    pub op: Op,
    pub shape: Shape,
}
