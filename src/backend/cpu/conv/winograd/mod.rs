//! Winograd's convolution for 3×3 windows. Tiles of the map and the filters are taken to a grid of points, where
//! the convolution is one matrix product a point, and the products are taken back.

mod correlation;
mod few;
mod tables;
mod tiles;
mod transform;
pub mod weight_gradient;

use ndarray::Array2;

use crate::tape::Window;
use crate::tape::instruction::ConvShape;
pub use correlation::Correlation;
use few::{FEW, Operands};
use tables::*;
use transform::Transform;

/// The taps of a filter.
const TAPS: usize = 9;

/// One way to correlate tiles.
pub struct Scheme {
    input: &'static Transform,
    filter: &'static Transform,
    output: &'static Transform,
    /// From one tile's input to the next one's, and how far the first starts before the map.
    step: usize,
    padding: usize,
    /// For a batch of at most [`FEW`] tiles.
    few: Option<fn(&Operands, &mut [f32], usize)>,
}

impl Scheme {
    fn points(&self) -> usize {
        self.input.points.pow(2)
    }

    fn filter_points(&self) -> usize {
        self.filter.points.pow(2)
    }

    /// Each point, the filter's point that meets it, and whether it is the first to meet that.
    fn each_point(&self) -> impl Iterator<Item = (usize, usize, bool)> {
        let (side, own) = (self.input.points, self.filter.points);
        let point = move |y: usize, x: usize| {
            (y * side + x, y.min(own - 1) * own + x.min(own - 1), y < own && x < own)
        };
        (0..side).flat_map(move |y| (0..side).map(move |x| point(y, x)))
    }
}

/// A scheme's tables without their signs, from which its rounding can be bounded. Each has a row a point.
pub struct Magnitudes {
    pub input: Array2<f64>,
    pub filter: Array2<f64>,
    pub output: Array2<f64>,
    pub step: usize,
    pub padding: usize,
}

impl From<&Scheme> for Magnitudes {
    fn from(&Scheme { input, filter, output, step, padding, .. }: &Scheme) -> Self {
        let [input, filter, output] = [input, filter, output].map(|table| {
            let entry =
                |(point, position): (usize, usize)| table.magnitude(point.min(table.points - 1), position);
            Array2::from_shape_fn((input.points, table.positions), entry)
        });
        Self { input, filter, output, step, padding }
    }
}

pub struct Schemes {
    pub forward: Scheme,
    /// The data gradient is a correlation too, with the filters flipped.
    backward: Scheme,
}

/// Calls a function that is compiled for one table.
macro_rules! with_table {
    ($($function:ident)::+, $table:expr) => {{
        struct Own;
        impl transform::Constant for Own {
            const TABLE: Table = $table;
        }
        $($function)::+::<Own>
    }};
}

macro_rules! transform {
    ($table:expr) => {
        &const { with_table!(Transform::of, $table)() }
    };
}

macro_rules! at_stride_one {
    ($input:expr, $filter:expr, $output:expr) => {{
        let (input, filter, output) = (transform!($input), transform!($filter), transform!($output));
        let backward = Scheme { input, filter, output, step: $output.positions, padding: 1, few: None };
        Schemes { forward: Scheme { few: Some(with_table!(few::multiply, $filter)), ..backward }, backward }
    }};
}

static TWO: Schemes = at_stride_one!(TWO_INPUT, TWO_FILTER, TWO_OUTPUT);
static FOUR: Schemes = at_stride_one!(FOUR_INPUT, FOUR_FILTER, FOUR_OUTPUT);
static STRIDED: Schemes = {
    let (input, filter, output) =
        (transform!(STRIDED_INPUT), transform!(STRIDED_FILTER), transform!(STRIDED_OUTPUT));
    let forward = Scheme { input, filter, output, step: 8, padding: 1, few: None };
    let (input, output) = (transform!(SPREAD_INPUT), transform!(SPREAD_OUTPUT));
    Schemes { backward: Scheme { input, output, step: 4, padding: 0, ..forward }, forward }
};

/// How the CPU computes a convolution's three passes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Algorithm {
    Direct,
    /// Winograd's tiles of 2×2 sums, for a 3×3 window at a stride of 1.
    Tiles2,
    /// Tiles of 4×4 sums, at a stride of 1 or 2.
    Tiles4,
}

impl Algorithm {
    pub const ALL: [Self; 3] = [Self::Direct, Self::Tiles2, Self::Tiles4];

    /// The cheapest, or the one that is `held`. Where that does not apply, it has no schemes and acts as direct.
    pub fn choose(shape: &ConvShape, batch: usize, held: Option<Self>) -> Self {
        let usable = Self::ALL.into_iter().filter(|&it| it == Self::Direct || it.schemes(shape).is_some());
        held.or_else(|| usable.min_by_key(|it| it.cost(shape, batch))).unwrap_or(Self::Direct)
    }

    /// Of the forward pass and the weight gradient, and of the data gradient. `None` if it is direct.
    pub fn magnitudes(self, shape: &ConvShape) -> Option<[Magnitudes; 2]> {
        self.schemes(shape).map(|it| [&it.forward, &it.backward].map(Magnitudes::from))
    }

    pub(super) fn schemes(self, shape: &ConvShape) -> Option<&'static Schemes> {
        match (self, shape.window) {
            (Self::Tiles2, Window { size: 3, stride: 1, padding: 1 }) => Some(&TWO),
            (Self::Tiles4, Window { size: 3, stride: 1, padding: 1 }) => Some(&FOUR),
            (Self::Tiles4, Window { size: 3, stride: 2, padding: 1 }) => Some(&STRIDED),
            _ => None,
        }
    }

    /// In multiplications.
    fn cost(self, shape: &ConvShape, batch: usize) -> usize {
        /// What it costs to take one value to or from a point, as measured on Zen 5.
        const POINT: usize = 8;
        let (channels, filters) = (shape.input.channels, shape.sums.channels);
        let Some(Schemes { forward: scheme, .. }) = self.schemes(shape) else {
            return batch * shape.sums.pixels() * shape.depth() * filters;
        };
        let tiles = tiles::Grid::new(shape.sums, scheme, batch).len;
        if few::suits(tiles) && scheme.few.is_some() {
            // Making the filters' points in registers costs as much as two tiles.
            return (FEW + 2) * scheme.points() * channels * filters;
        }
        let points = tiles * scheme.points();
        points * (channels * filters + POINT * (channels + filters))
            + POINT * scheme.filter_points() * channels * filters
    }
}
