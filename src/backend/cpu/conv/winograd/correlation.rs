//! The forward pass and the data gradient. A task owns some columns of a block of tiles.
//!
//! The depth is what is summed over: channels going forward, and filters going back. The columns are the other.

use std::ops::Range;

use super::few::{self, FEW, Operands};
use super::tiles::{Grid, STAGE, Stack, Tiles};
use super::transform::{Pitches, Positions};
use super::{Scheme, Schemes, TAPS};
use crate::backend::cpu::ahead::{Ahead, Lines};
use crate::backend::cpu::conv::sink::{Sink, Sums};
use crate::backend::cpu::conv::source::Source;
use crate::backend::cpu::conv::{Setting, panel, pooling};
use crate::backend::cpu::matrix::{Matrix, Product};
use crate::backend::cpu::parallel::{Cut, each_pair, runs};
use crate::backend::cpu::registers::transpose;
use crate::backend::cpu::scratch::{Needs, Scratch};
use crate::backend::cpu::vector::{LANES, vectorised};
use crate::tape::Shape;
use crate::tape::instruction::ConvShape;

/// The tiles in one task, whose points should stay in cache. Each task takes its own filters to the points,
/// which costs less than reading lines that another core wrote.
const MAX_TILES: usize = 56;
/// Rather than have fewer tiles, the threads share the columns out.
const FEWEST_TILES: usize = 24;
/// Up to this depth, a point takes one product.
const WHOLE_DEPTH: usize = 96;

pub struct Correlation {
    scheme: &'static Scheme,
    backward: bool,
    grid: Grid,
    depth: usize,
    columns: usize,
    /// The depth and the columns of one product.
    chunk: usize,
    panel: usize,
    /// A task is one part of each.
    tile_cut: Cut,
    column_cut: Cut,
}

impl Correlation {
    pub fn forward(shape: &ConvShape, schemes: &'static Schemes, setting: Setting) -> Self {
        Self::new(&schemes.forward, false, shape.input.channels, shape.sums, setting)
    }

    pub fn backward(shape: &ConvShape, schemes: &'static Schemes, setting: Setting) -> Self {
        Self::new(&schemes.backward, true, shape.sums.channels, shape.input, setting)
    }

    fn new(scheme: &'static Scheme, backward: bool, depth: usize, results: Shape, setting: Setting) -> Self {
        let (grid, columns) = (Grid::new(results, scheme, setting.batch), results.channels);
        let panel = panel(columns);
        let chunk = match depth {
            ..=WHOLE_DEPTH => depth,
            // Few tiles do not hide the traffic of a larger piece.
            _ if grid.len < MAX_TILES / 2 => 2 * LANES,
            _ => 4 * LANES,
        };
        let tiles = Cut::new(grid.len, 1, MAX_TILES);
        let whole = Cut::new(columns, panel, columns.next_multiple_of(panel));
        let [tile_cut, column_cut] =
            match grid.len >= FEWEST_TILES * setting.threads || columns < panel * setting.threads {
                true => [tiles.evened(1, setting.threads), whole],
                false => [tiles, whole.evened(tiles.parts, setting.threads)],
            };
        Self { scheme, backward, grid, depth, columns, chunk, panel, tile_cut, column_cut }
    }

    fn filter_stack(&self) -> Stack {
        Stack::new(self.chunk, self.panel)
    }

    /// One chunk of one panel of the filters, at the points.
    fn piece_len(&self) -> usize {
        self.filter_stack().len(self.scheme.filter_points())
    }

    /// The tiles' inputs and their sums, at the points.
    fn stacks(&self) -> [Stack; 2] {
        [self.depth, self.panel].map(|columns| Stack::new(self.tile_cut.longest().max(FEW), columns))
    }

    pub fn needs(&self) -> Needs {
        let stacks: usize = self.stacks().iter().map(|stack| stack.len(self.scheme.points())).sum();
        Needs { per_thread: STAGE + stacks + self.piece_len(), ..Needs::default() }
    }

    pub fn run(&self, source: Source, weights: &[f32], sink: Sink, scratch: &Scratch) {
        let (scheme, [input_stack, sum_stack]) = (self.scheme, self.stacks());
        let inputs = Tiles::inputs(source, self.grid, scheme);
        each_pair(self.tile_cut, self.column_cut, |tiles, columns| {
            let mut space = scratch.per_thread.mine();
            let (stage, space) = space.split_at_mut(STAGE);
            let (points, space) = space.split_at_mut(input_stack.len(scheme.points()));
            let (sums, piece) = space.split_at_mut(sum_stack.len(scheme.points()));
            inputs.to_points(tiles.clone(), 0..self.depth, (points, input_stack), stage, None);
            // Lines that another task writes to are left alone.
            let own = self.grid.rows(&tiles, scheme.output.positions, sink.shape);
            let [result, residual] =
                if columns.len() == self.columns { sink.lines(own) } else { [Lines::NONE; 2] };
            let ahead =
                &mut Ahead { soon: Lines::NONE, later: [residual, result, inputs.lines_after(&tiles)] };
            for panel in runs(columns, self.panel) {
                if let Some(multiply) = scheme.few.filter(|_| few::suits(self.grid.len)) {
                    for (group, column) in panel.clone().step_by(LANES).enumerate() {
                        let weights = &weights[self.locate(0, column).0..];
                        let operands = Operands {
                            weights,
                            channels: self.depth,
                            inputs: points,
                            pitches: input_stack.pitches,
                        };
                        multiply(
                            &operands,
                            &mut sums[group * sum_stack.pitches.group..],
                            sum_stack.pitches.place,
                        );
                    }
                } else {
                    self.multiply((points, tiles.len()), (weights, &panel), sums, [piece, stage], ahead);
                }
                for (index, tile) in tiles.clone().enumerate() {
                    let (points, width) = (&sums[index * LANES..], panel.len());
                    (scheme.output.from_points)(points, sum_stack.pitches, width / LANES, stage, width);
                    // SAFETY: the cuts give each pair of a tile and a column to one task.
                    unsafe { self.finish(tile, panel.clone(), stage, &sink) };
                }
            }
        });
    }

    /// Sets the sums of so many tiles and one panel, taking the filters to the points a piece at a time.
    fn multiply(
        &self,
        (points, tiles): (&[f32], usize),
        (weights, panel): (&[f32], &Range<usize>),
        sums: &mut [f32],
        [piece, stage]: [&mut [f32]; 2],
        ahead: &mut Ahead,
    ) {
        let ([left, result], right) = (self.stacks().map(|it| it.pitches), self.filter_stack().pitches);
        for depth in runs(0..self.depth, self.chunk) {
            let (next_depth, next_column) =
                if depth.end < self.depth { (depth.end, panel.start) } else { (0, panel.end) };
            ahead.soon = self.weights_of(weights, next_depth, next_column);
            self.filters_to_points(weights, depth.start, panel.start, piece, stage);
            for (point, filter_point, _) in self.scheme.each_point() {
                let product = Product {
                    rows: tiles,
                    depth: depth.len(),
                    columns: panel.len(),
                    left: Matrix::new(
                        &points[point * left.place + depth.start / LANES * left.group..],
                        left.group,
                    ),
                    transposed: false,
                    right: Matrix::new(&piece[filter_point * right.place..], right.group),
                };
                product.write(
                    Matrix::new(&mut sums[point * result.place..], result.group),
                    depth.start > 0,
                    ahead,
                );
            }
        }
    }

    /// Where the first tap of a piece starts in the weights, and the distance between taps.
    fn locate(&self, depth: usize, column: usize) -> (usize, usize) {
        let (filter, channel, channels) =
            if self.backward { (depth, column, self.columns) } else { (column, depth, self.depth) };
        (filter * TAPS * channels + channel * LANES, channels * LANES)
    }

    fn weights_of(&self, weights: &[f32], depth: usize, column: usize) -> Lines {
        let (start, tap) = self.locate(depth, column);
        let (filters, channels) =
            if self.backward { (self.chunk, self.panel) } else { (self.panel, self.chunk) };
        Lines::new(weights, start..start + channels * LANES).repeated(filters / LANES * TAPS, tap)
    }

    /// Fills the piece that starts at a depth and a column.
    fn filters_to_points(
        &self,
        weights: &[f32],
        depth: usize,
        column: usize,
        piece: &mut [f32],
        stage: &mut [f32],
    ) {
        const SQUARE: usize = LANES * LANES;
        let (rows, pitches) = (self.chunk.min(self.depth - depth), self.filter_stack().pitches);
        let along_depth = Pitches { group: LANES, ..pitches };
        for (group, column) in (column..self.columns.min(column + self.panel)).step_by(LANES).enumerate() {
            let piece = &mut piece[group * pitches.group..];
            if !self.backward {
                let (start, tap) = self.locate(depth, column);
                (self.scheme.filter.to_points)(
                    &Positions::taps(&weights[start..], tap),
                    rows,
                    piece,
                    along_depth,
                );
                continue;
            }
            for row in (0..rows).step_by(LANES) {
                let (start, tap) = self.locate(depth + row, column);
                vectorised!(|simd| {
                    for index in 0..TAPS {
                        transpose(
                            simd,
                            &weights[start + index * tap..],
                            &mut stage[(TAPS - 1 - index) * SQUARE..],
                        );
                    }
                });
                (self.scheme.filter.to_points)(
                    &Positions::taps(stage, SQUARE),
                    LANES,
                    &mut piece[row * LANES..],
                    along_depth,
                );
            }
        }
    }

    /// Hands the part of a tile that lies on the map to the sink.
    ///
    /// # Safety
    /// No other task may finish the same columns of this tile.
    unsafe fn finish(&self, tile: usize, columns: Range<usize>, sums: &[f32], sink: &Sink) {
        let (side, Shape { height, width, .. }) = (self.scheme.output.positions, sink.shape);
        let [image, down, across] = self.grid.place(tile);
        let pooled = |sums: usize| sums >> pooling(sink.activation).ilog2();
        let first = pooled(image * height + down * side) * pooled(width) + pooled(across * side);
        let pixels = first..first + pooled(side.min(width - across * side));
        let right = columns.len();
        let sums = Sums { values: sums, group: LANES, right, down: side * right, window: 2 * right };
        // SAFETY: tiles do not overlap, and the caller owns this one's columns.
        unsafe { sink.finish(sums, pixels, pooled(side.min(height - down * side)), columns) };
    }
}
