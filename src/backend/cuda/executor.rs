//! A plan's memory and graphs on a card.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use cudarc::driver::CudaGraph;

use super::branches::Branches;
use super::code::Code;
use super::graph::{Stopwatch, TimedGraph};
use super::lower::Lowering;
use super::memory::Memory;
use super::product::{Choice, Product};
use super::{Card, Gpu};
use crate::backend::Executor;
use crate::tape::{Buffer, Phase, Plan};

pub struct CudaExecutor {
    plan: Arc<Plan>,
    /// Captured when a phase is first run.
    graphs: HashMap<Phase, CudaGraph>,
    timed_graphs: HashMap<Phase, TimedGraph>,
    code: Code,
    memory: Memory,
    branches: Branches,
}

impl CudaExecutor {
    /// The launches are cut to fit `card`.
    pub fn new(gpu: &Gpu, card: Card, plan: Arc<Plan>, choices: HashMap<Product, Choice>) -> Result<Self> {
        let (stream, branches) = (gpu.context.new_stream()?, Branches::new(gpu, &plan)?);
        let memory = Memory::new(gpu, &stream, plan.allocations())?;
        let lowering = Lowering { job: plan.job, feed: plan.feed, card, choices };
        let code = Code::new(gpu, &stream, &lowering, plan.instructions(), |buffer| {
            memory.address(plan.place(buffer))
        })?;
        branches.connect(&plan, &memory)?;
        Ok(Self { plan, graphs: HashMap::new(), timed_graphs: HashMap::new(), code, memory, branches })
    }

    /// `None` for a phase with nothing to do.
    fn graph(&mut self, phase: Phase) -> Result<Option<&CudaGraph>> {
        let Self { plan, graphs, code, memory, branches, .. } = self;
        Ok(match graphs.entry(phase) {
            Entry::Occupied(entry) => Some(entry.into_mut()),
            Entry::Vacant(_) if plan.span(phase).all(|instruction| code.does_nothing(instruction)) => None,
            Entry::Vacant(entry) => Some(entry.insert(branches.capture(plan, phase, code, memory)?)),
        })
    }
}

impl Executor for CudaExecutor {
    fn scratch_bytes(&self) -> usize {
        self.code.scratch_bytes()
    }

    fn write(&mut self, buffer: Buffer, bytes: &[u8]) -> Result<()> {
        self.memory.write(self.plan.place(buffer), bytes)
    }

    fn send(&mut self, buffer: Buffer, bytes: &[u8]) -> Result<()> {
        self.memory.send(self.plan.place(buffer), bytes)
    }

    fn read(&mut self, buffer: Buffer, bytes: &mut [u8]) -> Result<()> {
        self.memory.read(self.plan.place(buffer), bytes)
    }

    fn run(&mut self, phase: Phase) -> Result<()> {
        self.graph(phase)?.map_or(Ok(()), CudaGraph::launch).context("the GPU failed")
    }

    fn time(&mut self, phases: &[Phase]) -> Result<Vec<Duration>> {
        for &phase in phases {
            self.graph(phase)?;
        }
        let stream = Arc::clone(&self.memory.stream);
        Stopwatch::time(&stream, phases.len(), |lap| self.run(phases[lap]))
    }

    fn time_each(&mut self, phase: Phase) -> Result<Vec<Duration>> {
        let (stream, span) = (&self.memory.stream, self.plan.span(phase));
        let lap = |lap| self.code.launch(stream, span.start + lap);
        let timed = match self.timed_graphs.entry(phase) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => entry.insert(TimedGraph::capture(stream, span.len(), lap)?),
        };
        timed.run()
    }
}

impl Drop for CudaExecutor {
    /// Work may still be queued, and the kernels' modules must outlast it.
    fn drop(&mut self) {
        let stream = &self.memory.stream;
        stream.context().record_err(stream.synchronize());
    }
}
