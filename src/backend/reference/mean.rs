//! The mean of each window, in which padding counts as zeros.

use super::Tensor;
use crate::tape::Window;

/// Adds each window's mean to its element of `pooled`.
pub fn forward(window: Window, input: &Tensor, pooled: &mut Tensor) {
    for (at, source) in taps(window, input.dim(), pooled.dim()) {
        pooled[at] += input[source] / window.taps() as f64;
    }
}

/// Adds to `by_input` what the means pass back.
pub fn backward(window: Window, gradient: &Tensor, by_input: &mut Tensor) {
    for (at, source) in taps(window, by_input.dim(), gradient.dim()) {
        by_input[source] += gradient[at] / window.taps() as f64;
    }
}

type Index = (usize, usize, usize, usize);

/// Each element of the result, with each element of the input that its window covers.
fn taps(window: Window, (_, height, width, _): Index, pooled: Index) -> impl Iterator<Item = (Index, Index)> {
    let Window { size, stride, padding } = window;
    ndarray::indices(pooled).into_iter().flat_map(move |at @ (n, y, x, c)| {
        (0..window.taps()).filter_map(move |tap| {
            let row = (y * stride + tap / size).checked_sub(padding).filter(|&it| it < height)?;
            let column = (x * stride + tap % size).checked_sub(padding).filter(|&it| it < width)?;
            Some((at, (n, row, column, c)))
        })
    })
}
