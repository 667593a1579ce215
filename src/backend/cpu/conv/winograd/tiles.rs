//! The tiles of a batch of maps, and their way to the points.

use std::ops::Range;

use super::Scheme;
use super::tables::MOST;
use super::transform::{MAX_CHANNELS, Pitches, Positions, Transform};
use crate::backend::cpu::ahead::Lines;
use crate::backend::cpu::conv::source::Source;
use crate::backend::cpu::parallel::runs;
use crate::backend::cpu::vector::{LANES, add_rows, groups, vectorised};
use crate::tape::Shape;

/// Room for the values of one tile.
pub const STAGE: usize = MOST * MOST * MAX_CHANNELS;

#[derive(Clone, Copy)]
pub struct Grid {
    down: usize,
    across: usize,
    pub len: usize,
}

impl Grid {
    /// The tiles that cover a scheme's results.
    pub fn new(results: Shape, scheme: &Scheme, batch: usize) -> Self {
        let [down, across] = [results.height, results.width].map(|it| it.div_ceil(scheme.output.positions));
        Self { down, across, len: batch * down * across }
    }

    /// About the rows of a batch of maps that some tiles cover, when they start every `step`.
    pub fn rows(self, tiles: &Range<usize>, step: usize, map: Shape) -> Range<usize> {
        let row = |tile: usize| tile / self.down * map.height + tile % self.down * step;
        row(tiles.start / self.across)..row(tiles.end.div_ceil(self.across))
    }

    /// A tile's image, and its row and column among that image's tiles.
    #[inline(always)]
    pub fn place(self, tile: usize) -> [usize; 3] {
        [tile / self.across / self.down, tile / self.across % self.down, tile % self.across]
    }
}

/// One matrix a point.
#[derive(Clone, Copy)]
pub struct Stack {
    pub pitches: Pitches,
}

impl Stack {
    pub fn new(rows: usize, columns: usize) -> Self {
        // An odd number of cache lines between points, so that they do not compete for one set of the cache.
        let group = rows * LANES;
        Self { pitches: Pitches { group, place: (rows * columns) | LANES } }
    }

    pub fn len(self, points: usize) -> usize {
        points * self.pitches.place
    }
}

/// Tiles of a source that start every `step`, and `padding` before the map.
#[derive(Clone, Copy)]
pub struct Tiles<'a> {
    pub source: Source<'a>,
    pub grid: Grid,
    pub transform: &'a Transform,
    pub step: usize,
    pub padding: usize,
}

impl<'a> Tiles<'a> {
    pub fn inputs(source: Source<'a>, grid: Grid, scheme: &'a Scheme) -> Self {
        Self { source, grid, transform: scheme.input, step: scheme.step, padding: scheme.padding }
    }

    /// What as many tiles again will read.
    pub fn lines_after(self, tiles: &Range<usize>) -> Lines {
        self.source.lines(self.grid.rows(&(tiles.end..tiles.end + tiles.len()), self.step, self.source.shape))
    }

    /// Fills a stack with a row a tile and a column a channel. Adds the pixels to `totals`, if there are any.
    pub fn to_points(
        self,
        tiles: Range<usize>,
        channels: Range<usize>,
        (points, stack): (&mut [f32], Stack),
        stage: &mut [f32],
        mut totals: Option<&mut [f64]>,
    ) {
        let (Self { source, transform, step, padding, .. }, first) = (self, channels.start);
        let (side, Shape { height, width, .. }) = (transform.positions, source.shape);
        for (index, tile) in tiles.enumerate() {
            let [image, down, across] = self.grid.place(tile);
            // Along one axis, the positions of the tile that lie on the map.
            let inside =
                |start: usize, len: usize| padding.saturating_sub(start)..side.min(len + padding - start);
            let (rows, columns) = (inside(down * step, height), inside(across * step, width));
            let corner = [
                image * height + down * step + rows.start - padding,
                across * step + columns.start - padding,
            ];
            for part in runs(channels.clone(), MAX_CHANNELS) {
                let (values, [by_row, by_column]) =
                    source.rectangle(corner, [rows.len(), columns.len()], &part, stage);
                let positions =
                    Positions { values, by_row, by_column, rows: rows.clone(), columns: columns.clone() };
                let points =
                    &mut points[(part.start - first) / LANES * stack.pitches.group + index * LANES..];
                (transform.to_points)(&positions, part.len() / LANES, points, stack.pitches);
                if let Some(totals) = &mut totals {
                    vectorised!({
                        for at in groups(part.len()) {
                            let pixels = (0..rows.len())
                                .flat_map(|y| (0..columns.len()).map(move |x| y * by_row + x * by_column));
                            add_rows(
                                &mut totals[part.start - first + at..],
                                pixels.map(|start| &values[start..]),
                                at,
                            );
                        }
                    });
                }
            }
        }
    }
}
