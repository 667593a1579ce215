//! The forward products of very few tiles. A filter's points are then used too seldom to be worth storing, so
//! they are made in registers, one row of points at a time.

#![expect(clippy::needless_range_loop, reason = "loops with constant bounds are unrolled into registers")]

use bytemuck::Zeroable;
use pulp::Simd;

use super::TAPS;
use super::transform::{Constant, Line, Pitches, line_to_points, unrolled};
use crate::backend::cpu::vector::{LANES, prefetch, vectorised};

/// The rows of both stacks. Those past the last tile are computed too, and mean nothing.
pub const FEW: usize = 4;
/// The channels whose weights stay in the first cache while each row of points reads them.
const CHUNK: usize = 2 * LANES;

#[inline(always)]
fn fills_a_group<S: Simd>(_: S) -> bool {
    S::F32_LANES == LANES
}

/// With narrower vectors, the loads of the inputs cost more than is saved.
pub fn suits(tiles: usize) -> bool {
    tiles <= FEW && vectorised!(|simd| { fills_a_group(simd) })
}

/// One bundle of filters, and the tiles at the points.
pub struct Operands<'a> {
    /// The bundle comes first. What follows it is fetched ahead.
    pub weights: &'a [f32],
    pub channels: usize,
    pub inputs: &'a [f32],
    pub pitches: Pitches,
}

/// Sets a group of sums at each point, one every `pitch`. `T` is the filter's table. It needs [`suits`].
pub fn multiply<T: Constant>(operands: &Operands, sums: &mut [f32], pitch: usize) {
    let (channels, points) = (operands.channels, T::TABLE.points.pow(2));
    assert!(
        channels > 0 && channels.is_multiple_of(LANES) && operands.weights.len() >= TAPS * channels * LANES
    );
    assert!(
        operands.pitches.reach(T::TABLE.points, channels / LANES) + (FEW - 1) * LANES
            <= operands.inputs.len()
    );
    for point in 0..points {
        sums[point * pitch..][..FEW * LANES].fill(0.0);
    }
    vectorised!(|simd| {
        for first in (0..channels).step_by(CHUNK) {
            assert!(fills_a_group(simd));
            // SAFETY: the checks above cover every channel, point and row.
            unsafe { chunk::<T, _>(simd, operands, first, sums.as_mut_ptr(), pitch) };
        }
    });
}

/// # Safety
/// The operands must hold what they say, and `sums` a group of [`FEW`] rows every `pitch` for each point.
#[inline(always)]
unsafe fn chunk<T: Constant, S: Simd>(
    simd: S,
    operands: &Operands,
    first: usize,
    sums: *mut f32,
    pitch: usize,
) {
    let Operands { weights, channels, inputs, pitches } = *operands;
    let (side, tap, end) = (T::TABLE.points, channels * LANES, channels.min(first + CHUNK));
    let next = if end < channels { CHUNK * LANES } else { TAPS * tap - first * LANES };
    unrolled!(Y < T::TABLE.points, {
        let sum = |x: usize, tile: usize| {
            sums.wrapping_add((Y * side + x) * pitch + tile * LANES).cast::<S::f32s>()
        };
        let mut totals = [Line::<S>::zeroed(); FEW];
        for channel in first..end {
            let taps = weights.as_ptr().wrapping_add(channel * LANES);
            let mut line = Line::<S>::zeroed();
            unrolled!(X < 3, {
                if 3 * Y + X < TAPS {
                    prefetch(taps.wrapping_add((3 * Y + X) * tap + next));
                }
                let mut column = Line::<S>::zeroed();
                for y in 0..3 {
                    // SAFETY: the bundle has nine taps of every channel.
                    column[y] = unsafe { taps.add((3 * y + X) * tap).cast::<S::f32s>().read_unaligned() };
                }
                line[X] = line_to_points::<T, S>(simd, column)[Y];
            });
            let line = line_to_points::<T, S>(simd, line);
            let start = Y * side * pitches.place + channel / LANES * pitches.group + channel % LANES;
            unrolled!(X < T::TABLE.points, {
                for tile in 0..FEW {
                    // SAFETY: the inputs have these rows of every channel at every point.
                    let input =
                        unsafe { inputs.as_ptr().add(start + X * pitches.place + tile * LANES).read() };
                    totals[tile][X] = simd.mul_add_e_f32s(simd.splat_f32s(input), line[X], totals[tile][X]);
                }
            });
        }
        unrolled!(X < T::TABLE.points, {
            for tile in 0..FEW {
                // SAFETY: the caller vouches for the sums.
                unsafe {
                    sum(X, tile)
                        .write_unaligned(simd.add_f32s(sum(X, tile).read_unaligned(), totals[tile][X]))
                };
            }
        });
    });
}
