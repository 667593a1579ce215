//! A plan's allocations, and the slices of them that an instruction borrows.

use std::cell::RefCell;
use std::ops::{Deref, DerefMut, Range};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use bytemuck::Pod;
use indicatif::HumanBytes;
use memmap2::{MmapMut, MmapRaw};
use sysinfo::System;

use crate::tape::{Buffer, Job, LossTerms, Plan, Sample, StepRates, StepState};

/// More than any instruction borrows.
const MAX_LOANS: usize = 16;

/// Runs `allocate` if the machine has `bytes` of memory. The system lends more than it has, and kills the
/// program that then uses it.
pub fn within_host<T>(bytes: usize, allocate: impl FnOnce() -> Option<T>) -> Result<T> {
    let mut system = System::new();
    system.refresh_memory();
    let installed = system.cgroup_limits().map_or(system.total_memory(), |limits| limits.total_memory);
    let (needed, host) = (HumanBytes(bytes as u64), HumanBytes(installed + system.total_swap()));
    // Zero means that the system does not tell.
    ensure!(
        needed.0 <= host.0 || installed == 0,
        "the job needs {needed} of memory, and this machine has {host}: use a smaller batch or input"
    );
    allocate().with_context(|| {
        format!("the job needs {needed} of memory, which the system refused: use a smaller batch or input")
    })
}

/// Floats that start on a page, so that no vector straddles two cache lines.
pub struct Aligned(MmapMut);

impl Aligned {
    pub fn zeroed(len: usize) -> Option<Self> {
        let pages = MmapMut::map_anon(len * size_of::<f32>()).ok()?;
        // A pass strides over more small pages than the processor can remember. Refusal only costs speed.
        #[cfg(target_os = "linux")]
        let _ = pages.advise(memmap2::Advice::HugePage);
        Some(Self(pages))
    }
}

impl Deref for Aligned {
    type Target = [f32];

    fn deref(&self) -> &[f32] {
        bytemuck::cast_slice(&self.0)
    }
}

impl DerefMut for Aligned {
    fn deref_mut(&mut self) -> &mut [f32] {
        bytemuck::cast_slice_mut(&mut self.0)
    }
}

pub struct Memory {
    plan: Arc<Plan>,
    allocations: Vec<MmapRaw>,
}

/// How far into its pages an allocation starts. The optimizer reads several in step, and at equal offsets
/// they would compete for one set of each cache.
fn stagger(allocation: usize) -> usize {
    allocation % 16 * (4096 + 3 * 64)
}

impl Memory {
    pub fn new(plan: Arc<Plan>) -> Option<Self> {
        let allocations = plan
            .allocations()
            .iter()
            .enumerate()
            .map(|(index, it)| Some(Aligned::zeroed((stagger(index) + it.bytes).div_ceil(4))?.0.into()));
        Some(Self { allocations: allocations.collect::<Option<_>>()?, plan })
    }

    pub fn frame(&mut self) -> Frame<'_> {
        let loans = Loans { allocations: &mut self.allocations, made: Default::default(), count: 0 };
        Frame { plan: &self.plan, loans: RefCell::new(loans) }
    }
}

#[derive(Default)]
struct Loan {
    addresses: Range<usize>,
    exclusive: bool,
}

struct Loans<'a> {
    allocations: &'a mut [MmapRaw],
    made: [Loan; MAX_LOANS],
    count: usize,
}

/// Lends buffers until it is dropped. It panics rather than lend a byte that is written a second time.
pub struct Frame<'a> {
    plan: &'a Plan,
    loans: RefCell<Loans<'a>>,
}

impl Frame<'_> {
    pub fn read<T: Pod>(&self, buffer: Buffer) -> &[T] {
        // SAFETY: the bytes are initialised, outlive the frame, and are in no exclusive loan.
        bytemuck::cast_slice(unsafe { &*self.lend(buffer, false) })
    }

    #[expect(clippy::mut_from_ref, reason = "loans are checked as they are made")]
    pub fn write<T: Pod>(&self, buffer: Buffer) -> &mut [T] {
        // SAFETY: the bytes are initialised, outlive the frame, and are in no other loan.
        bytemuck::cast_slice_mut(unsafe { &mut *self.lend(buffer, true) })
    }

    fn lend(&self, buffer: Buffer, exclusive: bool) -> *mut [u8] {
        let place = self.plan.place(buffer);
        let Loans { allocations, made, count } = &mut *self.loans.borrow_mut();
        let (allocation, offset) = (&allocations[place.allocation], stagger(place.allocation) + place.offset);
        assert!(offset + buffer.bytes() <= allocation.len(), "{buffer:?} is misplaced");
        let start = allocation.as_mut_ptr().wrapping_add(offset);
        let addresses = start.addr()..start.addr() + buffer.bytes();
        for other in made[..*count].iter().filter(|other| exclusive || other.exclusive) {
            assert!(
                addresses.start.max(other.addresses.start) >= addresses.end.min(other.addresses.end),
                "{buffer:?} overlaps another buffer of its instruction"
            );
        }
        made[*count] = Loan { addresses, exclusive };
        *count += 1;
        std::ptr::slice_from_raw_parts_mut(start, buffer.bytes())
    }

    pub fn job(&self) -> &Job {
        &self.plan.job
    }

    pub fn state(&self) -> &mut StepState {
        &mut self.write(self.plan.feed.state)[0]
    }

    pub fn samples(&self, state: StepState) -> &[Sample] {
        let batch = self.plan.job.batch;
        &self.read(self.plan.feed.samples)[state.slot as usize * batch..][..batch]
    }

    /// The position in the step of the current batch's first sample. It keys the random numbers.
    pub fn first_sample(&self, state: StepState) -> usize {
        let Job { share, batch, .. } = self.plan.job;
        share.batch(share.pass(state)) * batch
    }

    pub fn rates(&self, state: StepState) -> StepRates {
        self.read(self.plan.feed.rates)[state.slot as usize]
    }

    pub fn record(&self, state: StepState, terms: LossTerms) {
        self.write(self.plan.feed.losses)[state.slot as usize] = terms;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tape::{
        Objective, Optimizer, OptimizerKind, Placement, Precision, Shape, Share, Tape, Target,
    };

    #[test]
    #[should_panic(expected = "overlaps another buffer")]
    fn bytes_that_are_read_are_not_lent_for_writing() {
        let mut tape = Tape::new();
        let input = tape.variable(Shape::new(1, 1, 16));
        let output = tape.relu(input);
        let job = Job {
            batch: 1,
            precision: Precision::F32,
            objective: Objective::GivenGradient,
            optimizer: Optimizer::new(OptimizerKind::Sgd),
            images: None,
            seed: 0,
            placement: Placement::Arena,
            share: Share::WHOLE,
        };
        let plan = Plan::new(&tape.finish(output, output).unwrap(), &job, Target::Cpu).unwrap();
        let buffer = plan.tensors[&input].buffer;
        let mut memory = Memory::new(Arc::new(plan)).unwrap();
        let frame = memory.frame();
        frame.read::<f32>(buffer.slice(0..9));
        frame.write::<f32>(buffer.slice(8..16));
    }
}
