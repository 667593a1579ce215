//! At each point, the filters' gradient is the inputsᵀ · the sums' gradient, summed over the tiles.

use super::Scheme;
use super::tiles::{Grid, STAGE, Stack, Tiles};
use super::transform::Pitches;
use crate::backend::cpu::ahead::{Ahead, Lines};
use crate::backend::cpu::conv::shares::{self, Task};
use crate::backend::cpu::conv::source::Source;
use crate::backend::cpu::conv::{Setting, panel};
use crate::backend::cpu::matrix::{Matrix, Product};
use crate::backend::cpu::memory::Frame;
use crate::backend::cpu::parallel::{Cut, runs};
use crate::backend::cpu::scratch::{Needs, Scratch};
use crate::backend::cpu::vector::LANES;
use crate::tape::instruction::{ConvShape, ConvWeightGradient};

/// The tiles in one product. A share of up to twice as many is taken whole, and needs no room to wait in.
const BLOCK: usize = 48;
const SHORTEST_SHARE: usize = 80;
/// The elements of one task's result at the points.
const MAX_WAITING: usize = 3_000_000;

struct Tiling {
    grid: Grid,
    /// A task is one part of each.
    shares: Cut,
    filters: Cut,
    /// The most tiles, channels and filters in one product.
    block: usize,
    chunk: usize,
    panel: usize,
    /// Whether a share has several blocks, so that all its pieces of the result wait at the points.
    waits: bool,
}

impl Tiling {
    fn new(shape: &ConvShape, scheme: &Scheme, setting: Setting) -> Self {
        let (grid, panel) = (Grid::new(shape.sums, scheme, setting.batch), panel(shape.sums.channels));
        let (shares, channels) = (shares::cut(shape, grid.len, SHORTEST_SHARE), shape.input.channels);
        let waits = shares.longest() > 2 * BLOCK;
        let (block, chunk, widest) = match waits {
            true => (BLOCK, 12 * LANES, MAX_WAITING / (scheme.filter_points() * channels)),
            false => (2 * BLOCK, 2 * LANES, usize::MAX),
        };
        let (block, chunk) =
            (Cut::new(shares.longest(), 1, block).longest(), Cut::new(channels, LANES, chunk).longest());
        let filters = Cut::new(shape.sums.channels, panel, widest).evened(shares.parts, setting.threads);
        Self { grid, shares, filters, block, chunk, panel, waits }
    }
}

pub fn needs(shape: &ConvShape, scheme: &Scheme, setting: Setting) -> Needs {
    let Tiling { shares, filters, block, chunk, panel, waits, .. } = Tiling::new(shape, scheme, setting);
    let (chunks, panels) = (shape.input.channels.div_ceil(chunk), filters.longest().div_ceil(panel));
    let stack = |columns| Stack::new(block, columns).len(scheme.points());
    let pieces =
        Stack::new(chunk, panel).len(scheme.filter_points()) * if waits { chunks * panels } else { 1 };
    shares::needs(shape, shares, STAGE + stack(shape.input.channels) + stack(panel) + pieces)
}

pub fn run(
    it: &ConvWeightGradient,
    scheme: &Scheme,
    gradient: Source,
    frame: &Frame,
    scratch: &mut Scratch,
    setting: Setting,
) {
    let shape = &it.shape;
    let Tiling { grid, shares, filters, block, chunk, panel, waits } = Tiling::new(shape, scheme, setting);
    let inputs = Tiles::inputs(Source::input(shape, it.input, it.normed, frame), grid, scheme);
    let gradients =
        Tiles { source: gradient, grid, transform: scheme.output, step: scheme.output.positions, padding: 0 };
    let (channels, piece_stack) = (shape.input.channels, Stack::new(chunk, panel));
    let (chunks, piece_len, pitches) =
        (channels.div_ceil(chunk), piece_stack.len(scheme.filter_points()), piece_stack.pitches);
    let [input_stack, gradient_stack] = [channels, panel].map(|it| Stack::new(block, it));
    shares::run(it, frame, scratch, [shares, filters], |Task { share, filters, result, mut bias, space }| {
        let (stage, space) = space.split_at_mut(STAGE);
        let (input_points, space) = space.split_at_mut(input_stack.len(scheme.points()));
        let (gradient_points, pieces) = space.split_at_mut(gradient_stack.len(scheme.points()));
        for tiles in runs(share.clone(), block) {
            inputs.to_points(tiles.clone(), 0..channels, (input_points, input_stack), stage, None);
            let later = [inputs.lines_after(&tiles), gradients.lines_after(&tiles), Lines::NONE];
            let mut ahead = Ahead { soon: Lines::NONE, later };
            for (panel_index, own) in runs(0..filters.len(), panel).enumerate() {
                let (part, totals) = (
                    filters.start + own.start..filters.start + own.end,
                    bias.as_mut().map(|it| &mut it[own.clone()]),
                );
                gradients.to_points(tiles.clone(), part, (gradient_points, gradient_stack), stage, totals);
                for (index, part) in runs(0..channels, chunk).enumerate() {
                    let piece =
                        &mut pieces[if waits { (panel_index * chunks + index) * piece_len } else { 0 }..];
                    let first = own.start * shape.depth() + part.start * LANES;
                    ahead.soon = Lines::new(result, first..first + part.len() * LANES)
                        .repeated(own.len() / LANES * super::TAPS, channels * LANES);
                    for (point, filter_point, is_first) in scheme.each_point() {
                        let start = filter_point * pitches.place;
                        if waits {
                            ahead.soon =
                                Lines::new(piece, start + pitches.place..start + 2 * pitches.place - LANES);
                        }
                        let left = &input_points[point * input_stack.pitches.place
                            + part.start / LANES * input_stack.pitches.group..];
                        let right = &gradient_points[point * gradient_stack.pitches.place..];
                        let product = Product {
                            rows: part.len(),
                            depth: tiles.len(),
                            columns: own.len(),
                            left: Matrix::new(left, input_stack.pitches.group),
                            transposed: true,
                            right: Matrix::new(right, gradient_stack.pitches.group),
                        };
                        let add = tiles.start > share.start || !is_first;
                        product.write(Matrix::new(&mut piece[start..], pitches.group), add, &mut ahead);
                    }
                    for group in (0..own.len() / LANES).filter(|_| tiles.end == share.end) {
                        let (points, taps) = (
                            &piece[group * pitches.group..],
                            &mut result[first + group * LANES * shape.depth()..],
                        );
                        (scheme.filter.from_points)(
                            points,
                            Pitches { group: LANES, ..pitches },
                            part.len(),
                            taps,
                            channels * LANES,
                        );
                    }
                }
            }
        }
    });
}
