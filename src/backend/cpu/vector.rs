//! Loops that compile to vector instructions.

pub(super) use crate::dispatch::vectorised;
use crate::tape::CHANNEL_MULTIPLE;

pub const LANES: usize = CHANNEL_MULTIPLE;

/// A pixel is a whole number of these, and each fills whole vector registers.
pub type Lanes<T = f32> = [T; LANES];

/// Asks for a cache line. Any address will do.
#[inline(always)]
pub fn prefetch(address: *const f32) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults, and every x86-64 has it.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(address.cast());
    }
    let _ = address;
}

/// Where each [`Lanes`] of `len` elements starts.
#[inline(always)]
pub fn groups(len: usize) -> Groups {
    Groups { at: 0, len }
}

pub struct Groups {
    at: usize,
    len: usize,
}

impl Iterator for Groups {
    type Item = usize;

    #[inline(always)]
    fn next(&mut self) -> Option<usize> {
        barrier();
        self.at += LANES;
        if self.at <= self.len { Some(self.at - LANES) } else { None }
    }
}

/// In a loop over groups, keeps the compiler from vectorising across them, with slow gathers.
#[inline(always)]
pub fn barrier() {
    #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
    // SAFETY: it holds no instruction.
    unsafe {
        std::arch::asm!("", options(nomem, nostack, preserves_flags));
    }
}

#[inline(always)]
pub fn load<T: Copy, const N: usize>(values: &[T], start: usize) -> [T; N] {
    *values[start..start + N].first_chunk().expect("the length is exact")
}

#[inline(always)]
pub fn store<T: Copy, const N: usize>(values: &mut [T], start: usize, group: [T; N]) {
    values[start..start + N].copy_from_slice(&group);
}

/// `array::from_fn`, but certain to be inlined.
#[inline(always)]
pub fn lanewise<T: Copy + Default>(lane: impl Fn(usize) -> T) -> Lanes<T> {
    let mut lanes = [T::default(); LANES];
    for (index, value) in lanes.iter_mut().enumerate() {
        *value = lane(index);
    }
    lanes
}

/// Adds the first of `terms` to `totals`.
#[inline(always)]
pub fn add_to(totals: &mut [f32], terms: &[f32]) {
    for at in groups(totals.len()) {
        let (total, term): (Lanes, Lanes) = (load(totals, at), load(terms, at));
        store(totals, at, lanewise(|lane| total[lane] + term[lane]));
    }
}

/// Adds the group that starts `at` in each of a few rows to the first of `totals`.
#[inline(always)]
pub fn add_rows<'a>(totals: &mut [f64], rows: impl Iterator<Item = &'a [f32]>, at: usize) {
    let mut sum: Lanes = [0.0; _];
    for row in rows {
        let term: Lanes = load(row, at);
        sum = lanewise(|lane| sum[lane] + term[lane]);
        barrier();
    }
    let total: Lanes<f64> = load(totals, 0);
    store(totals, 0, lanewise(|lane| total[lane] + f64::from(sum[lane])));
}
