//! Operations on [`Lanes`] that name their instructions, since the compiler's own choice is poor.

use bytemuck::{Pod, cast_slice, pod_read_unaligned};
use pulp::Simd;

use super::vector::{LANES, Lanes, lanewise};

/// One bit a lane.
pub type Mask = u16;

const BITS: Lanes<u32> = {
    let (mut bits, mut lane) = ([0; LANES], 0);
    while lane < LANES {
        (bits[lane], lane) = (1 << lane, lane + 1);
    }
    bits
};

/// How many registers hold one [`Lanes`].
const fn count<S: Simd>() -> usize {
    LANES / S::F32_LANES
}

/// The register at an index among some lanes.
#[inline(always)]
fn get<T: Pod, V: Pod>(lanes: &Lanes<T>, index: usize) -> V {
    assert!((index + 1) * size_of::<V>() <= size_of_val(lanes));
    // SAFETY: it lies inside the lanes, and any bytes are valid in both types.
    unsafe { lanes.as_ptr().cast::<V>().add(index).read_unaligned() }
}

#[inline(always)]
fn set<T: Pod, V: Pod>(lanes: &mut Lanes<T>, index: usize, value: V) {
    assert!((index + 1) * size_of::<V>() <= size_of_val(lanes));
    // SAFETY: it lies inside the lanes, and any bytes are valid in both types.
    unsafe { lanes.as_mut_ptr().cast::<V>().add(index).write_unaligned(value) }
}

/// factor · a + b.
#[inline(always)]
pub fn scaled_sum<S: Simd>(simd: S, factor: f32, a: Lanes, mut b: Lanes) -> Lanes {
    for index in 0..count::<S>() {
        let sum = simd.mul_add_e_f32s(simd.splat_f32s(factor), get(&a, index), get(&b, index));
        set(&mut b, index, sum);
    }
    b
}

/// Zeros, but for the lanes in the mask.
#[inline(always)]
pub fn masked<S: Simd>(simd: S, mut values: Lanes, mask: Mask) -> Lanes {
    for index in 0..count::<S>() {
        let own = simd.and_u32s(simd.splat_u32s(mask.into()), get(&BITS, index));
        let kept = simd.select_f32s(
            simd.equal_u32s(own, simd.splat_u32s(0)),
            simd.splat_f32s(0.0),
            get(&values, index),
        );
        set(&mut values, index, kept);
    }
    values
}

/// Where a later candidate takes a maximum from an earlier one. It loses a tie, and NaN always wins.
#[inline(always)]
fn beats<S: Simd>(simd: S, later: S::f32s, earlier: S::f32s) -> S::m32s {
    simd.or_m32s(simd.greater_than_f32s(later, earlier), simd.not_m32s(simd.equal_f32s(later, later)))
}

/// Keeps the larger of each lane in `best`, and notes the tap where that is the candidate.
#[inline(always)]
pub fn challenge<S: Simd>(simd: S, best: &mut Lanes, taps: &mut Lanes<u32>, candidate: Lanes, tap: u32) {
    for index in 0..count::<S>() {
        let (old, new) = (get(best, index), get(&candidate, index));
        let wins = beats(simd, new, old);
        set(best, index, simd.select_f32s(wins, new, old));
        set(taps, index, simd.select_u32s(wins, simd.splat_u32s(tap), get(taps, index)));
    }
}

/// Keeps the larger of each lane, and says where that was the later one.
#[inline(always)]
pub fn contest<S: Simd>(simd: S, mut earlier: Lanes, later: Lanes) -> (Lanes, Mask) {
    let mut won = simd.splat_u32s(0);
    for index in 0..count::<S>() {
        let (old, new) = (get(&earlier, index), get(&later, index));
        let wins = beats(simd, new, old);
        set(&mut earlier, index, simd.select_f32s(wins, new, old));
        // AVX-512 compares straight into a mask.
        if let (1, &[low, high]) = (count::<S>(), bytemuck::bytes_of(&wins)) {
            return (earlier, Mask::from_ne_bytes([low, high]));
        }
        won = simd.or_u32s(won, simd.select_u32s(wins, get(&BITS, index), simd.splat_u32s(0)));
    }
    (earlier, cast_slice(&[won]).iter().fold(0, |all: u32, bit: &u32| all | bit) as Mask)
}

/// Transposes the square of [`LANES`] rows at the start of `source`.
#[inline(always)]
pub fn transpose<S: Simd>(simd: S, source: &[f32], target: &mut [f32]) {
    let (source, target, width) = (&source[..LANES * LANES], &mut target[..LANES * LANES], S::F32_LANES);
    for block in 0..(LANES / width).pow(2) {
        let (top, left) = (block / (LANES / width) * width, block % (LANES / width) * width);
        let mut rows = [simd.splat_f32s(0.0); LANES];
        for row in 0..width {
            rows[row] = pod_read_unaligned(cast_slice(&source[(top + row) * LANES + left..][..width]));
        }
        swap_corners::<S, 8>(simd, &mut rows);
        swap_corners::<S, 4>(simd, &mut rows);
        swap_corners::<S, 2>(simd, &mut rows);
        swap_corners::<S, 1>(simd, &mut rows);
        for row in 0..width {
            target[(left + row) * LANES + top..][..width].copy_from_slice(cast_slice(&rows[row..=row]));
        }
    }
}

/// Swaps the upper right and the lower left quarter of every square whose side is twice `HALF`.
#[inline(always)]
fn swap_corners<S: Simd, const HALF: usize>(simd: S, rows: &mut [S::f32s; LANES]) {
    if HALF >= S::F32_LANES {
        return;
    }
    let marks = lanewise(|lane| (lane & HALF) as u32);
    let is_left = simd.equal_u32s(pod_read_unaligned(cast_slice(&marks[..S::F32_LANES])), simd.splat_u32s(0));
    for pair in 0..S::F32_LANES / 2 {
        let row = pair / HALF * 2 * HALF + pair % HALF;
        let (upper, lower) = (rows[row], rows[row + HALF]);
        rows[row] = simd.select_f32s(is_left, upper, simd.rotate_right_f32s(lower, HALF));
        rows[row + HALF] =
            simd.select_f32s(is_left, simd.rotate_right_f32s(upper, S::F32_LANES - HALF), lower);
    }
}
