//! Winograd's convolution on magnitudes, where nothing cancels. Its rounding is a share of that.

use ndarray::linalg::kron;
use ndarray::{Array2, Array3, ArrayView2, Axis, s, stack};

use crate::backend::Magnitudes;
use crate::backend::reference::Tensor;

/// The roundings on the way to the points and back: three transforms, each along two axes, each with a
/// rounded constant, three terms and a butterfly.
pub const TRANSFORM_ROUNDINGS: usize = 3 * 2 * 5;

const TAPS: usize = 9;

/// Each is `[point, tile, channel]`, or for filters `[point, channel, filter]`.
type Points = Array3<f64>;

pub struct Winograd<'a>(pub &'a Magnitudes);

impl Winograd<'_> {
    /// `weight` is `[filter, channel, tap]`. With `flipped` this is the data gradient.
    pub fn correlate(&self, input: &Tensor, weight: &[f64], flipped: bool, result: &Tensor) -> Tensor {
        let (depth, columns) = (input.dim().3, result.dim().3);
        let filters = Array3::from_shape_fn((TAPS, depth, columns), |(tap, row, column)| match flipped {
            false => weight[(column * depth + row) * TAPS + tap],
            true => weight[(row * columns + column) * TAPS + TAPS - 1 - tap],
        });
        let filters = transform(self.0.filter.view(), filters);
        let sums = transform(self.0.output.t(), products(&self.inputs(input, result), &filters));
        let (side, [down, across]) = (self.0.output.ncols(), self.grid(result));
        Tensor::from_shape_fn(result.dim(), |(image, y, x, column)| {
            sums[[y % side * side + x % side, (image * down + y / side) * across + x / side, column]]
        })
    }

    pub fn weight_gradient(&self, input: &Tensor, gradient: &Tensor) -> Vec<f64> {
        let gradients = self.tiles(gradient, &self.0.output, self.0.output.ncols(), 0, gradient);
        let sums = products(&gradients.permuted_axes([0, 2, 1]), &self.inputs(input, gradient));
        transform(self.0.filter.t(), sums).permuted_axes([1, 2, 0]).iter().copied().collect()
    }

    fn grid(&self, result: &Tensor) -> [usize; 2] {
        [result.dim().1, result.dim().2].map(|side| side.div_ceil(self.0.output.ncols()))
    }

    fn inputs(&self, input: &Tensor, result: &Tensor) -> Points {
        self.tiles(input, &self.0.input, self.0.step, self.0.padding, result)
    }

    /// The tiles of `map` that lie behind those of `result`, at the points.
    fn tiles(
        &self,
        map: &Tensor,
        table: &Array2<f64>,
        step: usize,
        padding: usize,
        result: &Tensor,
    ) -> Points {
        let (side, [down, across], (batch, .., channels)) = (table.ncols(), self.grid(result), map.dim());
        let tiles = Array3::from_shape_fn(
            (side * side, batch * down * across, channels),
            |(place, tile, channel)| {
                let y = (tile / across % down * step + place / side).wrapping_sub(padding);
                let x = (tile % across * step + place % side).wrapping_sub(padding);
                map.get([tile / across / down, y, x, channel]).copied().unwrap_or(0.0)
            },
        );
        transform(table.view(), tiles)
    }
}

/// Applies a table along both axes of the squares that the first axis holds.
fn transform(table: ArrayView2<f64>, squares: Array3<f64>) -> Points {
    let both = kron(&table, &table);
    let mut result = Points::zeros((both.nrows(), squares.dim().1, squares.dim().2));
    for (index, square) in squares.axis_iter(Axis(1)).enumerate() {
        result.slice_mut(s![.., index, ..]).assign(&both.dot(&square));
    }
    result
}

fn products(left: &Points, right: &Points) -> Points {
    let each: Vec<_> =
        left.outer_iter().zip(right.outer_iter()).map(|(left, right)| left.dot(&right)).collect();
    stack(Axis(0), &each.iter().map(|it| it.view()).collect::<Vec<_>>()).expect("the products have one shape")
}
