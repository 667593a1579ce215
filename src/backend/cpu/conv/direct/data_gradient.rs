//! A task owns some channels of some rows of the input's gradient. For each tap it multiplies the sums'
//! gradient by that tap's weights and adds the products where the tap read, so a stride causes no work on zeros.

use std::ops::Range;

use crate::backend::cpu::ahead::{Ahead, Lines};
use crate::backend::cpu::conv::sink::{Sink, Sums};
use crate::backend::cpu::conv::source::Source;
use crate::backend::cpu::conv::{Setting, panel};
use crate::backend::cpu::matrix::{Matrix, Product};
use crate::backend::cpu::parallel::{Cut, each_pair, runs};
use crate::backend::cpu::registers::transpose;
use crate::backend::cpu::scratch::{Needs, Scratch};
use crate::backend::cpu::vector::{LANES, add_to, vectorised};
use crate::tape::Window;
use crate::tape::instruction::ConvShape;

/// About so many rows of sums share each transposed block of weights.
const ROWS: usize = 192;
const MAX_CHANNELS: usize = 256;
/// The filters in one product.
const MAX_DEPTH: usize = 256;

/// The input's pixels, in whole rows, and its channels.
fn tiling(shape: &ConvShape, setting: Setting) -> [Cut; 2] {
    let input = shape.input;
    let longest = (ROWS * input.pixels() / shape.sums.pixels()).min(4 * ROWS);
    let pixels = Cut::new(setting.batch * input.pixels(), input.width, longest);
    let channels = Cut::new(input.channels, panel(input.channels), MAX_CHANNELS);
    pixels.evened_with(channels, setting.threads)
}

/// The rows of sums that reach the input's `pixels` through some rows of the window, and those between.
/// Rows count through the whole batch.
fn reaching(shape: &ConvShape, pixels: &Range<usize>, window_rows: Range<usize>) -> Range<usize> {
    let Window { stride, padding, .. } = shape.window;
    let first_at_or_below = |pixel: usize, window_row: usize| {
        let (image, y) = (pixel / shape.input.pixels(), pixel % shape.input.pixels() / shape.input.width);
        let row = (y + padding).saturating_sub(window_row).div_ceil(stride).min(shape.sums.height);
        image * shape.sums.height + row
    };
    let end = if pixels.end.is_multiple_of(shape.input.pixels()) {
        pixels.end / shape.input.pixels() * shape.sums.height
    } else {
        first_at_or_below(pixels.end, window_rows.start)
    };
    first_at_or_below(pixels.start, window_rows.end - 1)..end
}

pub fn needs(shape: &ConvShape, setting: Setting) -> Needs {
    let [pixels, channels] = tiling(shape, setting);
    let rows = pixels.iter().map(|pixels| reaching(shape, &pixels, 0..shape.window.size).len()).max();
    let (sums, width) = (rows.unwrap_or(0) * shape.sums.width, panel(shape.input.channels));
    let per_thread = pixels.longest() * channels.longest() + sums * (MAX_DEPTH + width) + MAX_DEPTH * width;
    Needs { per_thread, ..Needs::default() }
}

pub fn run(
    shape: &ConvShape,
    gradient: Source,
    weights: &[f32],
    sink: Sink,
    scratch: &Scratch,
    setting: Setting,
) {
    let ConvShape { input, sums, window, .. } = *shape;
    let (width, bundle) = (panel(input.channels), shape.depth() * LANES);
    let [pixels, channels] = tiling(shape, setting);
    let start = |filter: usize, tap: usize, channel: usize| {
        filter / LANES * bundle + (tap * input.channels + channel) * LANES
    };
    each_pair(pixels, channels, |pixels, channels| {
        let all = reaching(shape, &pixels, 0..window.size);
        let pitch = all.len() * sums.width * LANES;
        let mut space = scratch.per_thread.mine();
        let (totals, space) = space.split_at_mut(pixels.len() * channels.len());
        let (gradients, space) = space.split_at_mut(pitch * MAX_DEPTH / LANES);
        let (transposed, products) = space.split_at_mut(MAX_DEPTH * width);
        // Each sum then has a pixel of its own, and the products need no moving.
        let in_place = window == Window::POINT;
        if !in_place {
            totals.fill(0.0);
        }
        for filters in runs(0..sums.channels, MAX_DEPTH) {
            vectorised!(|simd| {
                for (index, row) in all.clone().enumerate() {
                    for x in 0..sums.width {
                        gradient.copy(
                            simd,
                            row,
                            x,
                            &filters,
                            &mut gradients[(index * sums.width + x) * LANES..],
                            pitch,
                        );
                    }
                }
            });
            for tap in 0..window.taps() {
                let rows = reaching(shape, &pixels, tap / window.size..tap / window.size + 1);
                for part in runs(channels.clone(), width).filter(|_| !rows.is_empty()) {
                    let first = start(filters.start, tap, part.start);
                    transpose_block(&weights[first..], bundle, filters.len(), part.len(), transposed);
                    let product = Product {
                        rows: rows.len() * sums.width,
                        depth: filters.len(),
                        columns: part.len(),
                        left: Matrix::new(&gradients[(rows.start - all.start) * sums.width * LANES..], pitch),
                        transposed: false,
                        right: Matrix::new(transposed, filters.len() * LANES),
                    };
                    let next = match (part.end < channels.end, tap + 1 < window.taps()) {
                        (true, _) => start(filters.start, tap, part.end),
                        (false, true) => start(filters.start, tap + 1, channels.start),
                        (false, false) => start(filters.end, 0, channels.start),
                    };
                    let ahead = &mut Ahead::new(
                        Lines::new(weights, next..next + width * LANES)
                            .repeated(filters.len() / LANES, bundle),
                    );
                    let totals = &mut totals[(part.start - channels.start) * pixels.len()..]
                        [..part.len() * pixels.len()];
                    if in_place {
                        product.write(Matrix::new(totals, pitch), filters.start > 0, ahead);
                        continue;
                    }
                    product.write(Matrix::new(products, pitch), false, ahead);
                    for (totals, products) in
                        totals.chunks_mut(pixels.len() * LANES).zip(products.chunks(pitch))
                    {
                        scatter(shape, tap, rows.clone(), products, totals, pixels.start);
                    }
                }
            }
        }
        let sums = Sums { values: totals, group: pixels.len() * LANES, right: LANES, down: 0, window: 0 };
        // SAFETY: the cuts give each pair of a pixel and a channel to one task.
        unsafe { sink.finish(sums, pixels, 1, channels) };
    });
}

/// Makes a matrix of some weights with a row a filter and a column a channel.
fn transpose_block(weights: &[f32], bundle: usize, filters: usize, channels: usize, target: &mut [f32]) {
    vectorised!(|simd| {
        for filter in (0..filters).step_by(LANES) {
            for channel in (0..channels).step_by(LANES) {
                let source = &weights[filter / LANES * bundle + channel * LANES..];
                transpose(simd, source, &mut target[channel * filters + filter * LANES..]);
            }
        }
    });
}

/// Adds one group of a tap's products over some rows of sums to the pixels that the tap read.
fn scatter(
    shape: &ConvShape,
    tap: usize,
    rows: Range<usize>,
    products: &[f32],
    totals: &mut [f32],
    first: usize,
) {
    let ConvShape { input, sums, window: Window { size, stride, padding }, .. } = *shape;
    vectorised!({
        for (row, products) in rows.zip(products.chunks_exact(sums.width * LANES)) {
            let y = (row % sums.height * stride + tap / size).wrapping_sub(padding);
            if y >= input.height {
                continue;
            }
            let start = (row / sums.height * input.height + y) * input.width - first;
            let mut x = (tap % size).wrapping_sub(padding);
            for product in products.chunks_exact(LANES) {
                if x < input.width {
                    add_to(&mut totals[(start + x) * LANES..][..LANES], product);
                }
                x = x.wrapping_add(stride);
            }
        }
    });
}
