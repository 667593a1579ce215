//! Capturing a phase as a graph with branches.

use std::sync::Arc;

use anyhow::{Context, Result};
use cudarc::driver::{CudaGraph, CudaStream};

use super::code::Code;
use super::graph::capture;
use super::memory::Memory;
use super::schedule::schedule;
use super::{Gpu, Link};
use crate::tape::instruction::Instruction;
use crate::tape::{Phase, Plan};

/// The streams are only for capturing. All of a graph's work runs on the memory's stream.
pub struct Branches {
    side: Arc<CudaStream>,
    sums: Arc<CudaStream>,
    link: Option<Arc<Link>>,
}

impl Branches {
    pub fn new(gpu: &Gpu, plan: &Plan) -> Result<Self> {
        let joined = |rank| gpu.link.get().filter(|link| link.rank == rank).cloned();
        let link =
            plan.job.share.rank.map(|rank| joined(rank).context("the GPU has not joined as the job's rank"));
        Ok(Self { side: gpu.context.new_stream()?, sums: gpu.context.new_stream()?, link: link.transpose()? })
    }

    /// Runs each exchange once, so it has to come while the memory holds zeros, and on all ranks together.
    /// NCCL connects the ranks for a collective when it first meets it, which may fail during a capture.
    pub fn connect(&self, plan: &Plan, memory: &Memory) -> Result<()> {
        plan.span(Phase::Step).try_for_each(|index| self.exchange(plan, memory, &memory.stream, index))
    }

    fn exchange(&self, plan: &Plan, memory: &Memory, stream: &CudaStream, index: usize) -> Result<()> {
        let (Instruction::Exchange(it), Some(link)) = (plan.instructions()[index], &self.link) else {
            return Ok(());
        };
        // SAFETY: the buffer is the plan's, whose memory outlives its graphs and their work.
        unsafe { link.exchange(stream, it, memory.address(plan.place(it.buffer()))) }
    }

    pub fn capture(&self, plan: &Plan, phase: Phase, code: &Code, memory: &Memory) -> Result<CudaGraph> {
        let exchange = |stream: &CudaStream, index| self.exchange(plan, memory, stream, index);
        let main = &memory.stream;
        capture(main, || {
            code.launch_branches([main, &self.side, &self.sums], &schedule(plan, phase), exchange)
        })
    }
}
