//! The fused instructions that a backend executes.
//!
//! Tensors are NHWC in the job's precision, and every one but the image has a multiple of
//! [`super::CHANNEL_MULTIPLE`] channels. The padding channels hold zeros, and every instruction writes them.
//! A buffer that an instruction writes overlaps no other buffer of that instruction. Unless it says
//! otherwise, an instruction overwrites its outputs. Counters, samples, rates and losses are in [`Feed`].

use serde::{Deserialize, Serialize};

pub use super::centres::MoveCentres;
pub use super::head::{Rescale, RescaleGradient, Rows, Scoring};
pub use super::loss::{Distances, LossInput, Losses};
pub use super::share::{Combine, Exchange};
use super::{Buffer, ImageSet, Normalisation, Optimizer, Shape, Window};

/// A batch of activations or of their gradients. `shape` counts the padding channels.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tensor {
    pub buffer: Buffer,
    pub shape: Shape,
}

/// The buffers that connect the steps on a device with the host.
#[derive(Clone, Copy, Debug)]
pub struct Feed {
    /// One [`super::StepState`].
    pub state: Buffer,
    /// A batch of [`super::Sample`] a slot.
    pub samples: Buffer,
    /// One [`super::StepRates`] a slot.
    pub rates: Buffer,
    /// One [`super::LossTerms`] a slot.
    pub losses: Buffer,
}

/// Cuts the current slot's samples from the stored images, divides by 255, adds their noise and normalises.
#[derive(Clone, Copy, Debug)]
pub struct Gather {
    pub images: Buffer,
    pub set: ImageSet,
    pub normalisation: Normalisation,
    pub output: Tensor,
}

/// How a first layer sees the image. Each window counts as one pixel's channels, `[tap][channel]` and then
/// zeros, which makes the layer a 1×1 convolution. That map is never stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Unfolding {
    pub image: Shape,
    /// Of the window, which is not square when a linear layer reads the image.
    pub height: usize,
    pub width: usize,
    pub stride: usize,
    pub padding: usize,
}

/// What follows a convolution's bias.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Activation {
    Identity,
    /// A channel is the larger of two filters, at the same place in bundles 2b and 2b + 1.
    ///
    /// Its winners are a byte for every 8 channels: bit c % 8 is set where the later filter won.
    Mfm,
    /// MFM, then a 2×2 max-pool of stride 2 over a map with even sides.
    ///
    /// Its winners are four bytes for every 8 channels of the pooled map, again with a bit a channel: the
    /// winning pixel's MFM bit, its column in the window, its row, and a zero byte.
    MfmPool,
}

impl Activation {
    /// The bytes of winners for every 8 output channels of a pixel.
    pub const fn winner_bytes(self) -> usize {
        match self {
            Activation::Identity => 0,
            Activation::Mfm => 1,
            Activation::MfmPool => 4,
        }
    }
}

/// The sizes that a convolution's three passes share. A linear layer is a 1×1 convolution on a 1×1 map.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct ConvShape {
    pub input: Shape,
    /// Set where the input buffer holds the image, and `input` is the shape of that unfolded.
    pub unfolding: Option<Unfolding>,
    pub window: Window,
    /// The map of sums, with one channel a filter. With an activation it is never stored.
    pub sums: Shape,
    pub activation: Activation,
}

impl ConvShape {
    pub const fn output(&self) -> Shape {
        let Shape { height, width, channels } = self.sums;
        match self.activation {
            Activation::Identity => self.sums,
            Activation::Mfm => Shape::new(height, width, channels / 2),
            Activation::MfmPool => Shape::new(height / 2, width / 2, channels / 2),
        }
    }

    /// The elements of one filter.
    pub const fn depth(&self) -> usize {
        self.window.taps() * self.input.channels
    }
}

/// A batch norm in training and its ReLU, which an instruction applies to its input as it loads it. Only a
/// plan for the CPU has them.
#[derive(Clone, Copy, Debug)]
pub struct Normed {
    /// As in [`Norm`].
    pub moments: Buffer,
    pub scale: Buffer,
    pub shift: Buffer,
}

/// output = ReLU, if asked, of activation((input ∗ filters) · gain + bias) + residual.
#[derive(Clone, Copy, Debug)]
pub struct Conv {
    pub shape: ConvShape,
    pub input: Buffer,
    pub normed: Option<Normed>,
    /// In the order of [`super::ParameterLayout`], in the job's precision.
    pub filters: Buffer,
    /// An f32 a filter, from a [`Fold`]. Only with [`Activation::Identity`], as is `relu`.
    pub gain: Option<Buffer>,
    pub bias: Option<Buffer>,
    pub residual: Option<Buffer>,
    pub relu: bool,
    pub output: Buffer,
    /// Written in training, when there is an activation.
    pub winners: Option<Buffer>,
}

/// The gradient of a convolution's input, plus `addend`.
#[derive(Clone, Copy, Debug)]
pub struct ConvDataGradient {
    pub shape: ConvShape,
    /// Has the shape of the output. The winners say which sum each element belongs to.
    pub output_gradient: Buffer,
    pub winners: Option<Buffer>,
    pub filters: Buffer,
    pub addend: Option<Buffer>,
    pub input_gradient: Buffer,
}

/// The f32 gradients of a convolution's filters and bias.
#[derive(Clone, Copy, Debug)]
pub struct ConvWeightGradient {
    pub shape: ConvShape,
    pub input: Buffer,
    pub normed: Option<Normed>,
    pub output_gradient: Buffer,
    pub winners: Option<Buffer>,
    pub filter_gradient: Buffer,
    pub bias_gradient: Option<Buffer>,
}

/// output = ReLU, if asked, of (batch norm of input) + residual.
#[derive(Clone, Copy, Debug)]
pub struct Norm {
    pub input: Tensor,
    pub scale: Buffer,
    pub shift: Buffer,
    pub running_mean: Buffer,
    pub running_variance: Buffer,
    /// In training: receives each channel's batch mean, then each channel's 1 / sqrt(variance + ε), and the
    /// running statistics move. A lone element's unbiased variance counts as zero. `None` in inference,
    /// which uses the running statistics.
    pub moments: Option<Buffer>,
    pub residual: Option<Buffer>,
    pub relu: bool,
    /// Empty where every reader takes the input as [`Normed`].
    pub output: Buffer,
}

#[derive(Clone, Copy, Debug)]
pub struct NormGradient {
    pub input: Tensor,
    pub scale: Buffer,
    pub moments: Buffer,
    pub output_gradient: Buffer,
    /// The forward output, where there was a ReLU: the gradient passes only where that is above zero.
    pub gate: Option<Buffer>,
    /// In place of a gate: makes it from the input.
    pub normed: Option<Normed>,
    /// Receives the gradient that passed the gate, for the residual.
    pub gated_gradient: Option<Buffer>,
    pub input_gradient: Buffer,
    pub scale_gradient: Buffer,
    pub shift_gradient: Buffer,
}

/// In the forward pass `large` is the input. In the backward pass both are gradients, and it is the result.
#[derive(Clone, Copy, Debug)]
pub struct MaxPool {
    pub large: Tensor,
    pub normed: Option<Normed>,
    pub small: Tensor,
    pub window: Window,
    /// As in [`super::Op::MaxPool`].
    pub plus_mean: bool,
    /// A byte for each element of `small`: the winning tap, row by row. `None` in inference.
    pub winners: Option<Buffer>,
}

/// The mean over a whole map, or its gradient, with `large` as in [`MaxPool`].
#[derive(Clone, Copy, Debug)]
pub struct AveragePool {
    pub large: Tensor,
    pub small: Tensor,
}

/// An element-by-element function of two tensors, which may be the same one.
#[derive(Clone, Copy, Debug)]
pub struct Binary {
    pub left: Buffer,
    pub right: Buffer,
    pub output: Buffer,
}

/// Scales the elements that [`crate::random::dropout_keeps`] and zeroes the rest. It is its own gradient.
#[derive(Clone, Copy, Debug)]
pub struct Dropout {
    pub input: Tensor,
    pub rate: f64,
    pub site: u32,
    pub output: Buffer,
}

/// The optimizer, over the flat f32 buffers. It changes no weight if the step has failed or any gradient is
/// not finite, which fails it. It then advances the counters.
#[derive(Clone, Copy, Debug)]
pub struct Update {
    pub optimizer: Optimizer,
    /// For improved Adam, the look-ahead point.
    pub weights: Buffer,
    /// The sum over the step's batches. The update takes their mean, and clips that.
    pub gradients: Buffer,
    /// Weight decay applies to this many leading elements.
    pub decayed: usize,
    /// Receives the weights rounded to bf16, where that is the precision.
    pub rounded: Option<Buffer>,
    /// The mean gradient, or SGD's momentum.
    pub first: Buffer,
    /// The mean squared gradient, for both Adams.
    pub second: Option<Buffer>,
    /// The largest `second` so far, for improved Adam.
    pub peak: Option<Buffer>,
    /// For improved Adam.
    pub velocity: Option<Buffer>,
    /// For improved Adam with a rate memory for each weight.
    pub rate_memory: Option<Buffer>,
}

/// Undoes improved Adam's look-ahead: settled = weights − momentum · velocity.
#[derive(Clone, Copy, Debug)]
pub struct Settle {
    pub weights: Buffer,
    pub velocity: Buffer,
    pub momentum: f64,
    pub settled: Buffer,
    pub rounded: Option<Buffer>,
}

/// Turns a batch norm on its running statistics into the gain and bias of the convolution before it:
/// gain = scale / sqrt(variance + ε), and bias = (own bias − mean) · gain + shift.
#[derive(Clone, Copy, Debug)]
pub struct Fold {
    pub scale: Buffer,
    pub shift: Buffer,
    pub running_mean: Buffer,
    pub running_variance: Buffer,
    pub own_bias: Option<Buffer>,
    pub gain: Buffer,
    pub bias: Buffer,
}

#[derive(Clone, Copy, Debug)]
pub enum Instruction {
    Gather(Gather),
    Conv(Conv),
    ConvDataGradient(ConvDataGradient),
    ConvWeightGradient(ConvWeightGradient),
    Norm(Norm),
    NormGradient(NormGradient),
    MaxPool(MaxPool),
    MaxPoolGradient(MaxPool),
    AveragePool(AveragePool),
    AveragePoolGradient(AveragePool),
    /// left + right.
    Add(Binary),
    /// Zero where right ≤ 0, and left elsewhere: ReLU and its gradient.
    Gate(Binary),
    Dropout(Dropout),
    Rescale(Rescale),
    RescaleGradient(RescaleGradient),
    Scoring(Scoring),
    Losses(Losses),
    MoveCentres(MoveCentres),
    Combine(Combine),
    Exchange(Exchange),
    Update(Update),
    Settle(Settle),
    Fold(Fold),
}

impl Instruction {
    /// Every buffer that it reads or writes, the feed aside.
    pub fn buffers(&self) -> Vec<Buffer> {
        let normed = self.normed().into_iter().flat_map(|it| [it.moments, it.scale, it.shift]);
        self.operands().into_iter().chain(normed).filter(|buffer| buffer.len > 0).collect()
    }

    pub fn normed(&self) -> Option<Normed> {
        match self {
            Self::Conv(it) => it.normed,
            Self::ConvWeightGradient(it) => it.normed,
            Self::NormGradient(it) => it.normed,
            Self::MaxPool(it) => it.normed,
            _ => None,
        }
    }

    fn operands(&self) -> Vec<Buffer> {
        fn all(always: &[Buffer], optional: &[Option<Buffer>]) -> Vec<Buffer> {
            always.iter().chain(optional.iter().flatten()).copied().collect()
        }
        match *self {
            Self::Gather(it) => vec![it.images, it.output.buffer],
            Self::Conv(it) => {
                all(&[it.input, it.filters, it.output], &[it.gain, it.bias, it.residual, it.winners])
            }
            Self::ConvDataGradient(it) => {
                all(&[it.output_gradient, it.filters, it.input_gradient], &[it.winners, it.addend])
            }
            Self::ConvWeightGradient(it) => {
                all(&[it.input, it.output_gradient, it.filter_gradient], &[it.winners, it.bias_gradient])
            }
            Self::Norm(it) => all(
                &[it.input.buffer, it.scale, it.shift, it.running_mean, it.running_variance, it.output],
                &[it.moments, it.residual],
            ),
            Self::NormGradient(it) => {
                let read = [it.input.buffer, it.scale, it.moments, it.output_gradient];
                let written = [it.input_gradient, it.scale_gradient, it.shift_gradient];
                all(&[&read[..], &written].concat(), &[it.gate, it.gated_gradient])
            }
            Self::MaxPool(it) | Self::MaxPoolGradient(it) => {
                all(&[it.large.buffer, it.small.buffer], &[it.winners])
            }
            Self::AveragePool(it) | Self::AveragePoolGradient(it) => vec![it.large.buffer, it.small.buffer],
            Self::Add(it) | Self::Gate(it) => vec![it.left, it.right, it.output],
            Self::Dropout(it) => vec![it.input.buffer, it.output],
            Self::Rescale(it) => vec![it.input.values, it.output],
            Self::RescaleGradient(it) => all(&[it.input.values, it.input_gradient], &[it.output_gradient]),
            Self::Scoring(it) => vec![it.logits.buffer, it.scores],
            Self::Losses(it) => {
                let inputs = it.logits.into_iter().chain(it.distances.map(|distances| distances.embedding));
                let state = it.distances.into_iter().flat_map(|it| [it.centres, it.moved, it.mined, it.rows]);
                inputs.flat_map(|input| [input.values.buffer, input.gradient]).chain(state).collect()
            }
            Self::MoveCentres(it) => vec![it.rows, it.centres, it.moved],
            Self::Combine(it) => it.buffers(),
            Self::Exchange(it) => vec![it.buffer()],
            Self::Update(it) => all(
                &[it.weights, it.gradients, it.first],
                &[it.rounded, it.second, it.peak, it.velocity, it.rate_memory],
            ),
            Self::Settle(it) => all(&[it.weights, it.velocity, it.settled], &[it.rounded]),
            Self::Fold(it) => all(
                &[it.scale, it.shift, it.running_mean, it.running_variance, it.gain, it.bias],
                &[it.own_bias],
            ),
        }
    }
}
