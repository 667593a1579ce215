//! Products of small matrices, read where they lie.
//!
//! A matrix is `[group][row][lane]`, where a group is [`LANES`] columns. Filters, patches and Winograd's
//! transforms all have that form already, so nothing is packed.

use pulp::Simd;

use super::ahead::Ahead;
use super::registers::scaled_sum;
use super::vector::{LANES, Lanes, prefetch, vectorised};

#[derive(Clone, Copy)]
pub struct Matrix<T> {
    pub values: T,
    /// From one group to the next.
    pub pitch: usize,
}

impl<T: AsRef<[f32]>> Matrix<T> {
    #[inline(always)]
    pub fn new(values: T, pitch: usize) -> Self {
        Self { values, pitch }
    }

    #[inline(always)]
    fn holds(&self, rows: usize, columns: usize) -> bool {
        (columns.div_ceil(LANES) - 1) * self.pitch + rows * LANES <= self.values.as_ref().len()
    }
}

/// left · right, of `rows` × `depth` and `depth` × `columns`. Each element is summed in the order of depth.
#[derive(Clone, Copy)]
pub struct Product<'a> {
    pub rows: usize,
    pub depth: usize,
    /// Whole groups.
    pub columns: usize,
    pub left: Matrix<&'a [f32]>,
    /// Whether `left` holds the transpose.
    pub transposed: bool,
    pub right: Matrix<&'a [f32]>,
}

impl Product<'_> {
    /// Sets `result` to the product, or adds the product to it.
    pub fn write(&self, result: Matrix<&mut [f32]>, add: bool, ahead: &mut Ahead) {
        let Self { rows, depth, columns, left, transposed, right } = *self;
        assert!(rows > 0 && depth > 0 && columns > 0 && columns.is_multiple_of(LANES));
        assert!(if transposed { left.holds(depth, rows) } else { left.holds(rows, depth) });
        assert!(right.holds(depth, columns) && result.holds(rows, columns));
        let whole = Block {
            left: left.values.as_ptr(),
            right: right.values.as_ptr(),
            result: result.values.as_mut_ptr(),
            left_pitch: left.pitch,
            right_pitch: right.pitch,
            result_pitch: result.pitch,
            depth,
            add,
        };
        vectorised!(|simd| {
            // SAFETY: each matrix holds its part of the product, and the result is borrowed exclusively.
            unsafe {
                if transposed {
                    for (group, row) in (0..rows).step_by(LANES).enumerate() {
                        let (left, result) =
                            (whole.left.add(group * left.pitch), whole.result.add(row * LANES));
                        let block = Block { left, result, ..whole };
                        block.cover::<_, true>(simd, LANES.min(rows - row), columns / LANES, ahead);
                    }
                } else {
                    whole.cover::<_, false>(simd, rows, columns / LANES, ahead);
                }
            }
        });
    }
}

/// The first elements of a part of a product.
#[derive(Clone, Copy)]
struct Block {
    left: *const f32,
    right: *const f32,
    result: *mut f32,
    left_pitch: usize,
    right_pitch: usize,
    result_pitch: usize,
    depth: usize,
    add: bool,
}

/// How many [`Lanes`] of sums stay in registers. The other quarter holds the operands.
const fn room<S: Simd>() -> usize {
    let groups = S::REGISTER_COUNT * 3 / 4 * S::F32_LANES / LANES;
    if groups < 2 { 2 } else { groups }
}

/// Whether [`Block::cover`] can choose so many rows and groups. No code is compiled for other sizes.
const fn is_used<S: Simd>(tall: usize, wide: usize) -> bool {
    tall * wide <= room::<S>() && (wide == 1 || 6 * wide <= room::<S>())
}

/// The length of the next of the fewest nearly equal parts, without a division.
#[inline(always)]
const fn next_part(left: usize, longest: usize) -> usize {
    match left {
        _ if left <= longest => left,
        _ if left <= 2 * longest => left.div_ceil(2),
        _ if left <= 3 * longest => left.div_ceil(3),
        _ => longest,
    }
}

impl Block {
    /// Cuts the part into blocks whose sums fit the registers.
    ///
    /// # Safety
    /// The three matrices must reach over so many rows and groups, and nothing else may use the result.
    /// A transposed `left` has at most [`LANES`] such rows, which are one of its groups.
    #[inline(always)]
    unsafe fn cover<S: Simd, const TRANSPOSED: bool>(
        self,
        simd: S,
        rows: usize,
        groups: usize,
        ahead: &mut Ahead,
    ) {
        let mut group = 0;
        while group < groups {
            let wide = next_part(groups - group, (room::<S>() / 6).max(1));
            let tallest = if wide == 4 { 6 } else { room::<S>().min(8) };
            let mut row = 0;
            while row < rows {
                let tall = next_part(rows - row, tallest);
                let block = Self {
                    left: self.left.wrapping_add(if TRANSPOSED { row } else { row * LANES }),
                    right: self.right.wrapping_add(group * self.right_pitch),
                    result: self.result.wrapping_add(group * self.result_pitch + row * LANES),
                    ..self
                };
                let ahead =
                    [ahead.take(self.depth), if wide > 2 { ahead.soon.take(self.depth) } else { None }];
                macro_rules! sizes {
                    ($($tall:literal)*) => {
                        match tall {
                            $($tall => sizes!($tall; 1 2 3 4),)*
                            _ => unreachable!(),
                        }
                    };
                    ($tall:literal; $($wide:literal)*) => {
                        match wide {
                            // SAFETY: the block lies inside what the caller vouches for.
                            $($wide if const { is_used::<S>($tall, $wide) } => unsafe {
                                block.multiply::<S, $tall, $wide, TRANSPOSED>(simd, ahead)
                            },)*
                            _ => unreachable!(),
                        }
                    };
                }
                sizes!(1 2 3 4 5 6 7 8);
                row += tall;
            }
            group += wide;
        }
    }

    /// # Safety
    /// As for [`Self::cover`].
    #[inline(always)]
    unsafe fn multiply<S: Simd, const ROWS: usize, const GROUPS: usize, const TRANSPOSED: bool>(
        self,
        simd: S,
        ahead: [Option<*const f32>; 2],
    ) {
        let Self { left_pitch, right_pitch, result_pitch, .. } = self;
        let (run, by_depth, by_row) = if TRANSPOSED { (self.depth, LANES, 1) } else { (LANES, 1, LANES) };
        let (mut left, mut right, mut remaining) = (self.left, self.right, self.depth);
        let mut ahead = [ahead[0].unwrap_or(right), ahead[1].unwrap_or(right)];
        let mut sums = [[[0.0; LANES]; GROUPS]; ROWS];
        while remaining > 0 {
            let steps = remaining.min(run);
            for step in 0..steps {
                prefetch(ahead[0]);
                if GROUPS > 2 {
                    prefetch(ahead[1]);
                }
                let mut factors = [[0.0; LANES]; GROUPS];
                for (group, factors) in factors.iter_mut().enumerate() {
                    // SAFETY: this row of `right` is within the depth.
                    *factors = unsafe { right.add(group * right_pitch).cast::<Lanes>().read() };
                }
                for (row, sums) in sums.iter_mut().enumerate() {
                    // SAFETY: this column of `left` is within the depth.
                    let factor = unsafe { left.add(step * by_depth + row * by_row).read() };
                    for group in 0..GROUPS {
                        sums[group] = scaled_sum(simd, factor, factors[group], sums[group]);
                    }
                }
                (right, ahead) =
                    (right.wrapping_add(LANES), [ahead[0].wrapping_add(LANES), ahead[1].wrapping_add(LANES)]);
            }
            (left, remaining) = (left.wrapping_add(left_pitch), remaining - steps);
        }
        #[expect(clippy::needless_range_loop, reason = "the sums stay in registers under constant indices")]
        for group in 0..GROUPS {
            // SAFETY: these rows of the group are the block's own.
            let result = unsafe { &mut *self.result.add(group * result_pitch).cast::<[Lanes; ROWS]>() };
            for row in 0..ROWS {
                result[row] = if self.add {
                    scaled_sum(simd, 1.0, result[row], sums[row][group])
                } else {
                    sums[row][group]
                };
            }
        }
    }
}
