//! Executes a plan on the CPU, in f32.
//!
//! The order of every sum depends on the shapes and the width of the vectors alone, so the number of threads
//! never changes a result.

mod ahead;
mod augment;
mod centres;
mod combine;
mod conv;
mod loss;
mod matrix;
mod memory;
mod norm;
mod optimizer;
mod parallel;
mod pointwise;
mod pool;
mod registers;
mod rescale;
mod scratch;
mod softmax;
#[cfg(test)]
mod tests;
mod vector;

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use super::Executor;
use crate::tape::instruction::Instruction;
use crate::tape::{Buffer, Phase, Plan, StepState};
pub use conv::{Algorithm, Magnitudes};
use memory::{Frame, Memory};
use scratch::{Needs, Scratch};
pub use softmax::PartialScore;

/// The elements in one task of a pass that is bound by memory.
const TASK_ELEMENTS: usize = 16 * 1024;

/// Makes the first failure stick.
fn fail(state: &mut StepState) {
    if state.failed == 0 {
        state.failed = state.step + 1;
    }
}

pub struct CpuExecutor {
    plan: Arc<Plan>,
    memory: Memory,
    scratch: Scratch,
    scratch_bytes: usize,
    setting: conv::Setting,
}

impl CpuExecutor {
    /// Convolutions take the cheapest algorithm, or the one that is `held`: direct where that does not apply.
    pub fn new(plan: Arc<Plan>, held: Option<Algorithm>) -> Result<Self> {
        crate::dispatch::check_cap()?;
        let setting = conv::Setting { batch: plan.job.batch, threads: rayon::current_num_threads(), held };
        let each = plan.instructions().iter().map(|instruction| needs(instruction, setting));
        let needs = each.fold(Needs::default(), Needs::max);
        let scratch_bytes = needs.bytes();
        let bytes = scratch_bytes + plan.allocations().iter().map(|it| it.bytes).sum::<usize>();
        let (memory, scratch) =
            memory::within_host(bytes, || Some((Memory::new(Arc::clone(&plan))?, Scratch::new(needs)?)))?;
        Ok(Self { plan, memory, scratch, scratch_bytes, setting })
    }

    fn run_reporting(&mut self, phase: Phase, mut after_each: impl FnMut() + Send) -> Result<()> {
        let Self { plan, memory, scratch, setting, .. } = self;
        let slots = plan.job.share.slots();
        ensure!(
            (memory.frame().state().slot as usize) < slots || matches!(phase, Phase::Settle),
            "at most {slots} steps follow one queue"
        );
        // Entering the pool once spares each instruction a sleep and a wake-up.
        rayon::scope(|_| {
            for instruction in &plan.instructions()[plan.span(phase)] {
                execute(instruction, &memory.frame(), scratch, *setting);
                after_each();
            }
        });
        Ok(())
    }
}

impl Executor for CpuExecutor {
    fn scratch_bytes(&self) -> usize {
        self.scratch_bytes
    }

    fn write(&mut self, buffer: Buffer, bytes: &[u8]) -> Result<()> {
        self.memory.frame().write(buffer).copy_from_slice(bytes);
        Ok(())
    }

    fn read(&mut self, buffer: Buffer, bytes: &mut [u8]) -> Result<()> {
        bytes.copy_from_slice(self.memory.frame().read(buffer));
        Ok(())
    }

    fn run(&mut self, phase: Phase) -> Result<()> {
        self.run_reporting(phase, || {})
    }

    fn time(&mut self, phases: &[Phase]) -> Result<Vec<Duration>> {
        let timed = |&phase| {
            let start = Instant::now();
            self.run(phase).map(|()| start.elapsed())
        };
        phases.iter().map(timed).collect()
    }

    fn time_each(&mut self, phase: Phase) -> Result<Vec<Duration>> {
        let mut marks = vec![Instant::now()];
        self.run_reporting(phase, || marks.push(Instant::now()))?;
        Ok(marks.windows(2).map(|pair| pair[1] - pair[0]).collect())
    }
}

fn needs(instruction: &Instruction, setting: conv::Setting) -> Needs {
    match instruction {
        Instruction::Conv(it) => conv::forward_needs(&it.shape, setting),
        Instruction::ConvDataGradient(it) => conv::data_gradient_needs(&it.shape, setting),
        Instruction::ConvWeightGradient(it) => conv::weight_gradient_needs(&it.shape, setting),
        Instruction::Norm(it) => norm::needs(it.input),
        Instruction::NormGradient(it) => norm::needs(it.input),
        Instruction::Losses(it) => loss::needs(it, setting.batch),
        Instruction::MoveCentres(it) => centres::needs(it),
        _ => Needs::default(),
    }
}

fn execute(instruction: &Instruction, frame: &Frame, scratch: &mut Scratch, setting: conv::Setting) {
    match instruction {
        Instruction::Gather(it) => augment::gather(it, frame),
        Instruction::Conv(it) => conv::forward(it, frame, scratch, setting),
        Instruction::ConvDataGradient(it) => conv::data_gradient(it, frame, scratch, setting),
        Instruction::ConvWeightGradient(it) => conv::weight_gradient(it, frame, scratch, setting),
        Instruction::Norm(it) => norm::forward(it, frame, scratch),
        Instruction::NormGradient(it) => norm::gradient(it, frame, scratch),
        Instruction::MaxPool(it) => pool::max(it, frame),
        Instruction::MaxPoolGradient(it) => pool::max_gradient(it, frame),
        Instruction::AveragePool(it) => pool::average(it, frame),
        Instruction::AveragePoolGradient(it) => pool::average_gradient(it, frame),
        Instruction::Add(it) => pointwise::add(it, frame),
        Instruction::Gate(it) => pointwise::gate(it, frame),
        Instruction::Dropout(it) => pointwise::dropout(it, frame),
        Instruction::Rescale(it) => rescale::forward(it, frame),
        Instruction::RescaleGradient(it) => rescale::gradient(it, frame),
        Instruction::Scoring(it) => softmax::score(it, frame),
        Instruction::Losses(it) => loss::run(it, frame, scratch),
        Instruction::MoveCentres(it) => centres::run(it, frame, scratch),
        Instruction::Combine(it) => combine::run(it, frame),
        Instruction::Exchange(_) => unreachable!("a plan for the CPU has one rank"),
        Instruction::Update(it) => optimizer::update(it, frame),
        Instruction::Settle(it) => optimizer::settle(it, frame),
        Instruction::Fold(it) => norm::fold(it, frame),
    }
}
