//! Memory that is fetched into the cache beside the arithmetic of a product.

use std::ops::Range;

use super::vector::LANES;

/// Evenly spaced runs of cache lines. They may lie anywhere, since a prefetch never faults.
#[derive(Clone, Copy)]
pub struct Lines {
    start: *const f32,
    /// In lines, as is `taken`.
    run: usize,
    taken: usize,
    pitch: usize,
    runs: usize,
}

impl Lines {
    pub const NONE: Self = Self { start: std::ptr::null(), run: 0, taken: 0, pitch: 0, runs: 0 };

    pub fn new(values: *const [f32], run: Range<usize>) -> Self {
        let start = values.cast::<f32>().wrapping_add(run.start);
        Self { start, run: run.len() / LANES, runs: 1, ..Self::NONE }
    }

    pub fn repeated(self, runs: usize, pitch: usize) -> Self {
        Self { runs, pitch, ..self }
    }

    /// The first of so many that are next.
    #[inline(always)]
    pub fn take(&mut self, lines: usize) -> Option<*const f32> {
        let next = (self.runs > 0).then_some(self.start.wrapping_add(self.taken * LANES))?;
        self.taken += lines;
        if self.taken >= self.run {
            (self.start, self.taken, self.runs) = (self.start.wrapping_add(self.pitch), 0, self.runs - 1);
        }
        Some(next)
    }
}

pub struct Ahead {
    /// What one of the next products needs.
    pub soon: Lines,
    /// What the work after the products needs. It is fetched at half the rate, which main memory can keep up.
    pub later: [Lines; 3],
}

impl Ahead {
    pub fn new(soon: Lines) -> Self {
        Self { soon, later: [Lines::NONE; _] }
    }

    #[inline(always)]
    pub fn take(&mut self, lines: usize) -> Option<*const f32> {
        self.soon.take(lines).or_else(|| self.later.iter_mut().find_map(|later| later.take(lines)))
    }
}
