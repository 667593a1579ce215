//! Cutting work into tasks, and letting them write one buffer.

use std::marker::PhantomData;
use std::ops::Range;

use rayon::prelude::*;

/// A length cut into nearly equal parts, each a whole number of units.
#[derive(Clone, Copy, Debug)]
pub struct Cut {
    len: usize,
    unit: usize,
    pub parts: usize,
}

impl Cut {
    /// The fewest parts of at most `longest`, or of one unit if that is longer.
    pub fn new(len: usize, unit: usize, longest: usize) -> Self {
        Self { len, unit, parts: len.div_ceil(unit).div_ceil((longest / unit).max(1)) }
    }

    /// More parts, where that lets `threads` share them evenly when each comes `times` over.
    pub fn evened(self, times: usize, threads: usize) -> Self {
        let parts = (self.parts * times).next_multiple_of(threads).div_ceil(times);
        Self { parts: parts.min(self.len.div_ceil(self.unit)), ..self }
    }

    /// Evens out a grid of tasks along this cut, or along `other` where this has fewer parts than there are threads.
    pub fn evened_with(self, other: Self, threads: usize) -> [Self; 2] {
        match self.parts < threads {
            true => [self, other.evened(self.parts, threads)],
            false => [self.evened(other.parts, threads), other],
        }
    }

    pub fn part(self, index: usize) -> Range<usize> {
        let start =
            |index: usize| (index * self.len.div_ceil(self.unit) / self.parts * self.unit).min(self.len);
        start(index)..start(index + 1)
    }

    pub fn iter(self) -> impl Iterator<Item = Range<usize>> {
        (0..self.parts).map(move |index| self.part(index))
    }

    pub fn longest(self) -> usize {
        (self.len.div_ceil(self.unit).div_ceil(self.parts) * self.unit).min(self.len)
    }
}

/// Runs of `len`, and then what is left.
#[inline(always)]
pub fn runs(whole: Range<usize>, len: usize) -> impl Iterator<Item = Range<usize>> + Clone {
    whole.clone().step_by(len).map(move |start| start..whole.end.min(start + len))
}

/// Calls `task` in parallel on each pair of parts. A thread stays with one part of the columns for long.
pub fn each_pair(rows: Cut, columns: Cut, task: impl Fn(Range<usize>, Range<usize>) + Sync) {
    let pairs = (0..rows.parts * columns.parts).into_par_iter().with_max_len(1);
    pairs.for_each(|index| task(rows.part(index % rows.parts), columns.part(index / rows.parts)));
}

/// Calls `task` in parallel on each row of `values`, with its index and that row of `optional`, unless that
/// is empty.
pub fn with_optional<T: Send, U: Send>(
    values: &mut [T],
    optional: &mut [U],
    row: usize,
    task: impl Fn(usize, &mut [T], &mut [U]) + Sync,
) {
    let rows = values.par_chunks_mut(row).enumerate();
    if optional.is_empty() {
        rows.for_each(|(index, values)| task(index, values, &mut []));
    } else {
        rows.zip(optional.par_chunks_mut(row)).for_each(|((index, values), it)| task(index, values, it));
    }
}

/// A buffer whose tasks own interleaved parts, which slices cannot express.
pub struct Shared<'a, T> {
    values: *mut [T],
    borrow: PhantomData<&'a mut [T]>,
}

// SAFETY: it lends only parts that no other thread uses, as a split slice does.
unsafe impl<T: Send> Sync for Shared<'_, T> {}

impl<'a, T> Shared<'a, T> {
    pub fn new(values: &'a mut [T]) -> Self {
        Self { values, borrow: PhantomData }
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.values.is_empty()
    }

    pub fn address(&self) -> *const [T] {
        self.values
    }

    /// # Safety
    /// No other part that is in use may overlap this one.
    #[expect(clippy::mut_from_ref, reason = "the caller promises that it is exclusive")]
    #[inline(always)]
    pub unsafe fn part(&self, start: usize, len: usize) -> &mut [T] {
        assert!(start <= self.values.len() && len <= self.values.len() - start);
        // SAFETY: it lies inside the borrowed buffer, and the caller has it alone.
        unsafe { std::slice::from_raw_parts_mut(self.values.cast::<T>().add(start), len) }
    }
}
