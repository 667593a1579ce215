//! sums = patches · filters. A task owns some filters of a run of output pixels.

use super::patches::{self, MAX_COLUMNS, Run};
use crate::backend::cpu::ahead::{Ahead, Lines};
use crate::backend::cpu::conv::sink::{Sink, Sums};
use crate::backend::cpu::conv::source::Source;
use crate::backend::cpu::conv::{Setting, panel, pooling};
use crate::backend::cpu::matrix::{Matrix, Product};
use crate::backend::cpu::parallel::{Cut, each_pair, runs};
use crate::backend::cpu::scratch::{Needs, Scratch};
use crate::backend::cpu::vector::LANES;
use crate::tape::instruction::ConvShape;

/// The rows of sums in one task.
const MAX_ROWS: usize = 96;
const MAX_FILTERS: usize = 512;

fn tiling(shape: &ConvShape, setting: Setting) -> [Cut; 2] {
    let corners = pooling(shape.activation).pow(2);
    let pixels = Cut::new(setting.batch * shape.output().pixels(), 1, MAX_ROWS / corners);
    let filters = Cut::new(shape.sums.channels, panel(shape.sums.channels), MAX_FILTERS);
    pixels.evened_with(filters, setting.threads)
}

pub fn needs(shape: &ConvShape, setting: Setting) -> Needs {
    let [pixels, filters] = tiling(shape, setting);
    let rows = pixels.longest() * pooling(shape.activation).pow(2);
    Needs { per_thread: rows * (filters.longest() + MAX_COLUMNS), ..Needs::default() }
}

pub fn run(
    shape: &ConvShape,
    input: Source,
    weights: &[f32],
    sink: Sink,
    scratch: &Scratch,
    setting: Setting,
) {
    let (side, width, bundle) =
        (pooling(shape.activation), panel(shape.sums.channels), shape.depth() * LANES);
    let [pixels, filters] = tiling(shape, setting);
    each_pair(pixels, filters, |pixels, filters| {
        let (rows, run) = (pixels.len() * side * side, Run { map: shape.output(), pixels: &pixels, side });
        let mut space = scratch.per_thread.mine();
        let (sums, space) = space.split_at_mut(rows * filters.len());
        for columns in runs(0..patches::depth(shape), MAX_COLUMNS) {
            let pitch = patches::copy(shape, input, run, columns.clone(), space);
            for part in runs(filters.clone(), width) {
                let start = |filter: usize, column: usize| filter / LANES * bundle + column * LANES;
                let next = if part.end < filters.end {
                    start(part.end, columns.start)
                } else {
                    start(filters.start, columns.end)
                };
                let product = Product {
                    rows,
                    depth: columns.len(),
                    columns: part.len(),
                    left: Matrix::new(space, pitch),
                    transposed: false,
                    right: Matrix::new(&weights[start(part.start, columns.start)..], bundle),
                };
                let result = Matrix::new(&mut sums[(part.start - filters.start) * rows..], pitch);
                product.write(
                    result,
                    columns.start > 0,
                    &mut Ahead::new(
                        Lines::new(weights, next..next + columns.len() * LANES)
                            .repeated(width / LANES, bundle),
                    ),
                );
            }
        }
        let sums =
            Sums { values: sums, group: rows * LANES, right: LANES, down: 2 * LANES, window: 4 * LANES };
        // SAFETY: the cuts give each pair of a pixel and a filter to one task.
        unsafe { sink.finish(sums, pixels, 1, filters) };
    });
}
