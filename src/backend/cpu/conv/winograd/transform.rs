//! Applies a table along both axes of a tile, to a group of channels at a time.

#![expect(clippy::needless_range_loop, reason = "loops with constant bounds are unrolled into registers")]

use std::ops::{Deref, Range};

use bytemuck::Zeroable;
use pulp::Simd;

use super::tables::{MOST, Table};
use crate::backend::cpu::vector::{LANES, vectorised};

/// The most channels that go to the points at once.
pub const MAX_CHANNELS: usize = 128;

/// The positions of a tile in some rows and columns, each a run of groups. The others are zeros.
pub struct Positions<'a> {
    pub values: &'a [f32],
    pub by_row: usize,
    pub by_column: usize,
    pub rows: Range<usize>,
    pub columns: Range<usize>,
}

impl<'a> Positions<'a> {
    /// A filter's taps, one every `pitch`.
    pub fn taps(values: &'a [f32], pitch: usize) -> Self {
        Self { values, by_row: 3 * pitch, by_column: pitch, rows: 0..3, columns: 0..3 }
    }

    /// The start of each position's run, which has so many groups.
    #[inline(always)]
    fn starts(&self, side: usize, groups: usize) -> [[*const f32; MOST]; MOST] {
        static ZEROS: Page = Page([0.0; _]);
        #[repr(align(64))]
        struct Page([f32; MAX_CHANNELS]);
        let Self { values, by_row, by_column, ref rows, ref columns } = *self;
        assert!(rows.start < rows.end && columns.start < columns.end);
        assert!((rows.len() - 1) * by_row + (columns.len() - 1) * by_column + groups * LANES <= values.len());
        assert!(groups * LANES <= MAX_CHANNELS || (*rows == (0..side) && *columns == (0..side)));
        let mut starts = [[ZEROS.0.as_ptr(); MOST]; MOST];
        for y in 0..side {
            for x in 0..side {
                let (down, across) = (y.wrapping_sub(rows.start), x.wrapping_sub(columns.start));
                let start = values
                    .as_ptr()
                    .wrapping_add(down.wrapping_mul(by_row))
                    .wrapping_add(across.wrapping_mul(by_column));
                starts[y][x] =
                    if (down < rows.len()) & (across < columns.len()) { start } else { starts[y][x] };
            }
        }
        starts
    }
}

/// Where the values of some groups lie at each point or position of a tile, which count row by row.
#[derive(Clone, Copy)]
pub struct Pitches {
    pub place: usize,
    pub group: usize,
}

impl Pitches {
    /// The elements from the first of a tile of that `side` to the end of its last.
    pub fn reach(self, side: usize, groups: usize) -> usize {
        (side * side - 1) * self.place + (groups - 1) * self.group + LANES
    }
}

/// A table, with code that has its entries as constants.
pub struct Transform {
    table: Table,
    pub to_points: fn(&Positions, groups: usize, points: &mut [f32], Pitches),
    /// The transpose. Each position gets a run of groups, `pitch` after that of the one before.
    pub from_points: fn(points: &[f32], Pitches, groups: usize, positions: &mut [f32], pitch: usize),
}

impl Deref for Transform {
    type Target = Table;

    fn deref(&self) -> &Table {
        &self.table
    }
}

/// A table as a type, for code that is compiled for it.
pub trait Constant {
    const TABLE: Table;
}

impl Transform {
    pub const fn of<T: Constant>() -> Self {
        Self { table: T::TABLE, to_points: to_points::<T>, from_points: from_points::<T> }
    }
}

/// A loop with a constant index, so that a tile stays in registers and zeros cost nothing.
macro_rules! unrolled {
    ($index:ident < $count:expr, $body:block) => {
        unrolled!($index, $count, $body, 0 1 2 3 4 5 6 7 8)
    };
    ($index:ident, $count:expr, $body:block, $($each:literal)*) => {
        $(if const { $each < $count } {
            const $index: usize = $each;
            $body
        })*
    };
}

pub(super) use unrolled;

pub type Line<S> = [<S as Simd>::f32s; MOST];

fn to_points<T: Constant>(positions: &Positions, groups: usize, points: &mut [f32], pitches: Pitches) {
    assert!(groups > 0 && pitches.reach(T::TABLE.points, groups) <= points.len());
    vectorised!(|simd| {
        let positions = &positions.starts(T::TABLE.positions, groups);
        for at in vectors(simd, groups) {
            // SAFETY: each position has so many groups, and the points reach over every place and group.
            unsafe {
                let target = points.as_mut_ptr().add(at / LANES * pitches.group + at % LANES);
                tile_to_points::<T, _>(simd, positions, at, target, pitches.place);
            }
        }
    });
}

fn from_points<T: Constant>(
    points: &[f32],
    pitches: Pitches,
    groups: usize,
    positions: &mut [f32],
    pitch: usize,
) {
    assert!(groups > 0 && pitches.reach(T::TABLE.points, groups) <= points.len());
    assert!(Pitches { place: pitch, group: LANES }.reach(T::TABLE.positions, groups) <= positions.len());
    vectorised!(|simd| {
        for at in vectors(simd, groups) {
            // SAFETY: both reach over every place and group.
            unsafe {
                let source = points.as_ptr().add(at / LANES * pitches.group + at % LANES);
                tile_from_points::<T, _>(simd, source, pitches.place, positions.as_mut_ptr().add(at), pitch);
            }
        }
    });
}

/// Where each vector of so many groups starts.
#[inline(always)]
fn vectors<S: Simd>(_: S, groups: usize) -> impl Iterator<Item = usize> {
    (0..groups * LANES / S::F32_LANES).map(|vector| vector * S::F32_LANES)
}

/// # Safety
/// Each position must have a vector `at` that place, and `target` one every `pitch` for each point.
#[inline(always)]
unsafe fn tile_to_points<T: Constant, S: Simd>(
    simd: S,
    positions: &[[*const f32; MOST]; MOST],
    at: usize,
    mut target: *mut f32,
    pitch: usize,
) {
    let mut half = [Line::<S>::zeroed(); MOST];
    unrolled!(X < T::TABLE.positions, {
        let mut column = Line::<S>::zeroed();
        for y in 0..T::TABLE.positions {
            // SAFETY: the caller vouches for it.
            column[y] = unsafe { positions[y][X].add(at).cast::<S::f32s>().read_unaligned() };
        }
        let column = line_to_points::<T, S>(simd, column);
        unrolled!(Y < T::TABLE.points, { half[Y][X] = column[Y] });
    });
    unrolled!(Y < T::TABLE.points, {
        let row = line_to_points::<T, S>(simd, half[Y]);
        for x in 0..T::TABLE.points {
            // SAFETY: the caller vouches for it.
            unsafe { target.cast::<S::f32s>().write_unaligned(row[x]) };
            target = target.wrapping_add(pitch);
        }
    });
}

/// # Safety
/// `source` must have a vector every `from` for each point, and `target` one every `to` for each position.
#[inline(always)]
unsafe fn tile_from_points<T: Constant, S: Simd>(
    simd: S,
    mut source: *const f32,
    from: usize,
    target: *mut f32,
    to: usize,
) {
    let mut half = [Line::<S>::zeroed(); MOST];
    unrolled!(Y < T::TABLE.points, {
        let mut row = Line::<S>::zeroed();
        for x in 0..T::TABLE.points {
            // SAFETY: the caller vouches for it.
            row[x] = unsafe { source.cast::<S::f32s>().read_unaligned() };
            source = source.wrapping_add(from);
        }
        let row = multiply::<T, S, true>(simd, butterflies::<T, S>(simd, row));
        unrolled!(X < T::TABLE.positions, { half[X][Y] = row[X] });
    });
    unrolled!(X < T::TABLE.positions, {
        let column = multiply::<T, S, true>(simd, butterflies::<T, S>(simd, half[X]));
        for y in 0..T::TABLE.positions {
            // SAFETY: the caller vouches for it.
            unsafe {
                target.add((y * T::TABLE.positions + X) * to).cast::<S::f32s>().write_unaligned(column[y])
            };
        }
    });
}

#[inline(always)]
pub fn line_to_points<T: Constant, S: Simd>(simd: S, line: Line<S>) -> Line<S> {
    butterflies::<T, S>(simd, multiply::<T, S, false>(simd, line))
}

#[inline(always)]
fn butterflies<T: Constant, S: Simd>(simd: S, mut line: Line<S>) -> Line<S> {
    if const { T::TABLE.pairs > 0 } {
        (line[1], line[2]) = (simd.add_f32s(line[1], line[2]), simd.sub_f32s(line[1], line[2]));
    }
    if const { T::TABLE.pairs > 1 } {
        (line[3], line[4]) = (simd.add_f32s(line[3], line[4]), simd.sub_f32s(line[3], line[4]));
    }
    line
}

/// The table, or its transpose, times a line.
#[inline(always)]
fn multiply<T: Constant, S: Simd, const TRANSPOSED: bool>(simd: S, line: Line<S>) -> Line<S> {
    let mut result = line;
    unrolled!(ROW < MOST, {
        unrolled!(TERM < T::TABLE.terms(TRANSPOSED, ROW).1, {
            let (column, weight) = const { T::TABLE.terms(TRANSPOSED, ROW).0[TERM] };
            result[ROW] = if const { TERM == 0 } {
                simd.mul_f32s(simd.splat_f32s(weight), line[column])
            } else {
                simd.mul_add_e_f32s(simd.splat_f32s(weight), line[column], result[ROW])
            };
        });
    });
    result
}
