//! A step of several batches, which one process takes in turn or several share out.
//!
//! Every batch of a step meets the same weights, centres and running statistics. So the step's result depends
//! on the number of batches, and only in its rounding on who takes which.

use std::mem;
use std::ops::Range;

use super::instruction::{Instruction, MoveCentres};
use super::plan::Builder;
use super::{Buffer, Element, FEED_SLOTS, StepState};

/// The most batches in a step.
pub const MAX_BATCHES: usize = 4096;
/// Gradients are sent once this many bytes are ready. Less would be bound by latency.
const BUCKET_BYTES: usize = 4 << 20;

/// One of several processes, each with a GPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rank {
    pub index: usize,
    pub count: usize,
}

impl Rank {
    pub const ONLY: Self = Self { index: 0, count: 1 };

    pub fn leads(self) -> bool {
        self.index == 0
    }

    /// Its run of so many things. The last ranks may have fewer, or none.
    pub fn part(self, things: usize) -> Range<usize> {
        let each = things.div_ceil(self.count);
        things.min(self.index * each)..things.min((self.index + 1) * each)
    }
}

/// The batches of a step, and which of them fall to this process.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Share {
    pub batches: usize,
    /// `None` for a process that exchanges nothing.
    pub rank: Option<Rank>,
}

impl Share {
    /// One batch a step, in one process.
    pub const WHOLE: Self = Self { batches: 1, rank: None };

    fn ranks(self) -> usize {
        self.rank.map_or(1, |rank| rank.count)
    }

    /// The forward and backward passes that each rank makes in a step. Each takes one slot of the feed.
    pub fn passes(self) -> usize {
        self.batches.div_ceil(self.ranks())
    }

    /// The slots of the feed, which has room for at least one step.
    pub fn slots(self) -> usize {
        FEED_SLOTS.max(self.passes())
    }

    /// The steps that fit in the feed.
    pub fn steps_a_queue(self) -> usize {
        self.slots() / self.passes()
    }

    /// The position in the step of this rank's first pass.
    pub fn first(self) -> usize {
        self.rank.map_or(0, |rank| rank.index * self.passes())
    }

    /// The batch of a pass. A pass past the step's end repeats its last batch, and counts for nothing.
    pub fn batch(self, pass: usize) -> usize {
        (self.first() + pass).min(self.batches - 1)
    }

    pub fn pass(self, state: StepState) -> usize {
        state.slot as usize % self.passes()
    }
}

/// What joins the passes of a step. All buffers are f32.
#[derive(Clone, Copy, Debug)]
pub enum Combine {
    /// The first pass copies `values` to `kept`, and the others copy them back.
    Rewind { values: Buffer, kept: Buffer },
    /// Adds up `values` · `weight` over the passes that count. The last leaves the sum in `values`, and those
    /// before it in `sums`, which is empty where there is one pass.
    Add { values: Buffer, sums: Buffer, weight: f64 },
    /// Copies `own` to the pass's place in `all`, which has one for each pass of each rank.
    File { own: Buffer, all: Buffer },
    /// Goes on to the next slot, but after the last pass, where the update does.
    Next,
}

impl Combine {
    pub(super) fn buffers(self) -> Vec<Buffer> {
        match self {
            Self::Rewind { values, kept } => vec![values, kept],
            Self::Add { values, sums, .. } => vec![values, sums],
            Self::File { own, all } => vec![own, all],
            Self::Next => Vec::new(),
        }
    }
}

/// A collective of all ranks, in place. Only a step's last pass runs it.
#[derive(Clone, Copy, Debug)]
pub enum Exchange {
    /// Of each f32.
    Sum(Buffer),
    /// Of each u32.
    Largest(Buffer),
    /// Each rank gives its part, and gets all.
    Gather(Buffer),
}

impl Exchange {
    pub fn buffer(self) -> Buffer {
        let (Self::Sum(buffer) | Self::Largest(buffer) | Self::Gather(buffer)) = self;
        buffer
    }
}

impl Builder<'_> {
    /// Weaves the work on a step's batches into the passes, and emits what has to precede the update. Returns
    /// where the backward pass and the update start.
    pub(super) fn share_step(&mut self, backward_start: usize, state: Buffer) -> [usize; 2] {
        let share = self.job.share;
        if share == Share::WHOLE {
            return [backward_start, self.instructions.len()];
        }
        let (buckets, statistics) = (self.buckets(), self.statistics);
        let mut copy =
            |of: Buffer| self.storages.persistent(Element::F32, if share.passes() > 1 { of.len } else { 0 });
        let [kept, statistic_sums, gradient_sums] = [statistics, statistics, self.gradients].map(&mut copy);
        let passes = mem::take(&mut self.instructions).into_iter().zip(mem::take(&mut self.origins));
        if kept.len > 0 {
            self.emit(Instruction::Combine(Combine::Rewind { values: statistics, kept }));
        }

        let (mut moves, mut new_backward_start) = (None, 0);
        for (index, (instruction, origin)) in passes.enumerate() {
            self.origin = origin;
            match instruction {
                Instruction::MoveCentres(it) => moves = Some(self.collect_rows(it)),
                other => self.emit(other),
            }
            self.origin = None;
            if index + 1 == backward_start {
                self.add_up(statistics, statistic_sums, (share.batches as f64).recip());
                new_backward_start = self.instructions.len();
            }
            for (_, bucket) in buckets.iter().filter(|(ready, _)| *ready == index) {
                let sums = gradient_sums.slice(if share.passes() > 1 { bucket.clone() } else { 0..0 });
                // The update divides by the number of batches.
                self.add_up(self.gradients.slice(bucket.clone()), sums, 1.0);
            }
        }
        if share.passes() > 1 {
            self.emit(Instruction::Combine(Combine::Next));
        }

        let update_start = self.instructions.len();
        let failed = mem::offset_of!(StepState, failed);
        self.exchange(Exchange::Largest(state.slice(failed..failed + size_of::<u32>())));
        if let Some(moves) = moves {
            self.emit(Instruction::MoveCentres(moves));
        }
        [new_backward_start, update_start]
    }

    fn exchange(&mut self, exchange: Exchange) {
        if self.job.share.rank.is_some() {
            self.emit(Instruction::Exchange(exchange));
        }
    }

    /// Over the passes, and then over the ranks.
    fn add_up(&mut self, values: Buffer, sums: Buffer, weight: f64) {
        let share = self.job.share;
        if values.len == 0 {
            return;
        }
        if share.passes() > 1 || share.first() >= share.batches || weight != 1.0 {
            self.emit(Instruction::Combine(Combine::Add { values, sums, weight }));
        }
        self.exchange(Exchange::Sum(values));
    }

    /// Returns the move by the rows of the whole step, in its order.
    fn collect_rows(&mut self, own: MoveCentres) -> MoveCentres {
        let share = self.job.share;
        let all = self.storages.persistent(Element::F32, share.ranks() * share.passes() * own.rows.len);
        self.emit(Instruction::Combine(Combine::File { own: own.rows, all }));
        self.exchange(Exchange::Gather(all));
        MoveCentres { rows: all.slice(0..share.batches * own.rows.len), ..own }
    }

    /// Runs of the gradients, each with the last instruction that uses it. They leave out what none writes.
    fn buckets(&self) -> Vec<(usize, Range<usize>)> {
        let mut uses = Vec::new();
        for (index, instruction) in self.instructions.iter().enumerate() {
            let parts = instruction.buffers().into_iter().filter_map(|it| it.range_in(self.gradients));
            uses.extend(parts.map(|part| (index, part)));
        }
        // Layers lie in the order of the forward pass, so the last are ready first.
        uses.sort_by_key(|(_, part)| std::cmp::Reverse(part.end));
        let mut buckets: Vec<(usize, Range<usize>)> = Vec::new();
        for (index, part) in uses {
            let takes_it = |bucket: &Range<usize>| {
                let has_room = bucket.len() * size_of::<f32>() < BUCKET_BYTES;
                // The vectors, which follow the filters, are ready only at the very end.
                let adjoins = part.end == bucket.start && part.end != self.layouts.filters_len;
                part.end > bucket.start || (adjoins && has_room)
            };
            match buckets.last_mut() {
                Some((ready, bucket)) if takes_it(bucket) => {
                    (*ready, bucket.start) = (index.max(*ready), part.start.min(bucket.start));
                }
                _ => buckets.push((index, part)),
            }
        }
        buckets
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_ranks_take_each_batch_once_and_in_order() {
        for (batches, count) in (1..10).flat_map(|batches| (1..10).map(move |count| (batches, count))) {
            let mut counted = Vec::new();
            for rank in (0..count).map(|index| Rank { index, count }) {
                let share = Share { batches, rank: Some(rank) };
                let own = (0..share.passes()).filter(|pass| share.first() + pass < batches);
                let own: Vec<usize> = own.map(|pass| share.batch(pass)).collect();
                assert!(own.iter().copied().eq(rank.part(batches)));
                counted.extend(own);
            }
            assert!(counted.into_iter().eq(0..batches));
        }
    }
}
