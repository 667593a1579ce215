//! One product alone on the card, with operands so small that every sum is exact in any order.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use cudarc::driver::CudaGraph;
use half::bf16;

use crate::backend::cuda::code::Code;
use crate::backend::cuda::graph::{Stopwatch, capture};
use crate::backend::cuda::lower::Lowering;
use crate::backend::cuda::memory::Memory;
use crate::backend::cuda::product::{Choice, Pass, Product};
use crate::backend::cuda::{Gpu, Kernels};
use crate::random::{Purpose, Random};
use crate::tape::instruction::{Activation, Conv, ConvDataGradient, ConvWeightGradient, Feed, Instruction};
use crate::tape::{
    Buffer, Element, Job, MemoryMap, Objective, Optimizer, OptimizerKind, Placement, Precision, Share,
    StepState, Storages,
};

/// Runs back to back in one graph, so that launching it is a small part of the time.
const RUNS_A_LAP: u32 = 4;
const LAPS: u32 = 3;
/// With a lap to warm up.
pub const TIMED_RUNS: u32 = RUNS_A_LAP * (LAPS + 1);
/// The operands repeat after this many groups of four elements. It is prime, so no stride shares the period.
const PERIOD: usize = 65_521;

pub struct Fixture {
    /// Dropped before the memory that they point into.
    candidate: Option<(CudaGraph, Code)>,
    memory: Memory,
    map: MemoryMap,
    product: Product,
    instruction: Instruction,
    job: Job,
    feed: Feed,
    /// Each with the plain kernel's bytes.
    results: Vec<(Buffer, Vec<u8>)>,
    /// Room for the largest result.
    found: Vec<u8>,
}

impl Fixture {
    pub fn new(gpu: &Gpu, product: Product, precision: Precision) -> Result<Self> {
        let mut buffers = Buffers::default();
        let instruction = buffers.instruction(product, precision);
        let state = buffers.storages.persistent(Element::Byte, size_of::<StepState>());
        let nothing = state.slice(0..0);
        let map = buffers.storages.place(Placement::Separate);
        let mut memory = Memory::new(gpu, &gpu.context.new_stream()?, &map.allocations)?;
        for (index, &buffer) in buffers.operands.iter().enumerate() {
            let pattern = pattern(buffer, product.shape.activation, index);
            for start in (0..buffer.len).step_by(4 * PERIOD) {
                let part = buffer.slice(start..buffer.len.min(start + 4 * PERIOD));
                memory.write(map.place(part), &pattern[..part.bytes()])?;
            }
        }
        let job = Job {
            batch: product.batch,
            precision,
            objective: Objective::GivenGradient,
            optimizer: Optimizer::new(OptimizerKind::Sgd),
            images: None,
            seed: 0,
            placement: Placement::Separate,
            share: Share::WHOLE,
        };
        let feed = Feed { state, samples: nothing, rates: nothing, losses: nothing };
        let results: Vec<_> =
            buffers.results.iter().map(|&buffer| (buffer, vec![0; buffer.bytes()])).collect();
        let found = vec![1; buffers.results.iter().map(|buffer| buffer.bytes()).max().unwrap_or(0)];
        Ok(Self { candidate: None, memory, map, product, instruction, job, feed, results, found })
    }

    /// Keeps the plain kernel's result, and returns the time that the host waited for it.
    pub fn learn_result(&mut self, gpu: &Gpu) -> Result<Duration> {
        let plain =
            self.code(gpu, self.product.choose(gpu.card, self.job.precision, Some(Kernels::Plain)))?;
        let time = self.run_once(&plain)?;
        for (buffer, expected) in &mut self.results {
            self.memory.read(self.map.place(*buffer), expected)?;
        }
        Ok(time)
    }

    pub fn load(&mut self, gpu: &Gpu, choice: Choice) -> Result<()> {
        self.candidate = None;
        let (code, stream) = (self.code(gpu, choice)?, &self.memory.stream);
        let lap = capture(stream, || (0..RUNS_A_LAP).try_for_each(|_| code.launch(stream, 0)))?;
        self.candidate = Some((lap, code));
        Ok(())
    }

    /// Fails unless the candidate gives the plain kernel's result. Returns its time, or zero if not `timed`.
    pub fn check(&mut self, timed: bool) -> Result<Duration> {
        let (lap, code) = self.candidate.as_ref().context("no kernel is loaded")?;
        let time = if timed {
            lap.launch()?;
            // Only now, so that a kernel that works just once fails.
            self.spoil_results()?;
            let laps = Stopwatch::time(&self.memory.stream, LAPS as usize, |_| Ok(lap.launch()?))?;
            laps.into_iter().min().unwrap_or_default() / RUNS_A_LAP
        } else {
            self.run_once(code).map(|_| Duration::ZERO)?
        };
        for (buffer, expected) in &self.results {
            let found = &mut self.found[..expected.len()];
            self.memory.read(self.map.place(*buffer), found)?;
            if let Some(index) = first_difference(buffer.element, found, expected) {
                bail!(
                    "its result differs from the plain kernel's, first at element {index} of {}",
                    buffer.len
                );
            }
        }
        Ok(time)
    }

    fn code(&self, gpu: &Gpu, choice: Choice) -> Result<Code> {
        let choices = HashMap::from([(self.product, choice)]);
        let lowering = Lowering { job: self.job, feed: self.feed, card: gpu.card, choices };
        let address = |buffer| self.memory.address(self.map.place(buffer));
        Code::new(gpu, &self.memory.stream, &lowering, &[self.instruction], address)
    }

    fn run_once(&self, code: &Code) -> Result<Duration> {
        self.spoil_results()?;
        let (stream, started) = (&self.memory.stream, Instant::now());
        code.launch(stream, 0).and_then(|()| stream.synchronize()).context("the GPU failed")?;
        Ok(started.elapsed())
    }

    /// With NaN, so that an earlier kernel's result cannot pass for this one's.
    fn spoil_results(&self) -> Result<()> {
        self.results
            .iter()
            .try_for_each(|&(buffer, _)| self.memory.fill(self.map.place(buffer), buffer.bytes(), 0xFF))
    }
}

#[derive(Default)]
struct Buffers {
    storages: Storages,
    operands: Vec<Buffer>,
    results: Vec<Buffer>,
}

impl Buffers {
    /// It has every optional operand, since one choice serves all layers of this shape.
    fn instruction(&mut self, Product { pass, shape, batch }: Product, precision: Precision) -> Instruction {
        let floats = precision.element();
        let input = batch * shape.unfolding.map_or(shape.input, |it| it.image).elements();
        let output = batch * shape.output().elements();
        let (filters, biases) = (shape.sums.channels * shape.depth(), shape.sums.channels);
        let winners = Some(output / 8 * shape.activation.winner_bytes()).filter(|&bytes| bytes > 0);
        match pass {
            Pass::Forward => Instruction::Conv(Conv {
                normed: None,
                shape,
                input: self.operand(floats, input),
                filters: self.operand(floats, filters),
                gain: None,
                bias: Some(self.operand(Element::F32, biases)),
                residual: Some(self.operand(floats, output)),
                relu: false,
                output: self.result(floats, output),
                winners: winners.map(|bytes| self.result(Element::Byte, bytes)),
            }),
            Pass::DataGradient => Instruction::ConvDataGradient(ConvDataGradient {
                shape,
                output_gradient: self.operand(floats, output),
                winners: winners.map(|bytes| self.operand(Element::Byte, bytes)),
                filters: self.operand(floats, filters),
                addend: Some(self.operand(floats, input)),
                input_gradient: self.result(floats, input),
            }),
            Pass::WeightGradient => Instruction::ConvWeightGradient(ConvWeightGradient {
                normed: None,
                shape,
                input: self.operand(floats, input),
                output_gradient: self.operand(floats, output),
                winners: winners.map(|bytes| self.operand(Element::Byte, bytes)),
                filter_gradient: self.result(Element::F32, filters),
                bias_gradient: Some(self.result(Element::F32, biases)),
            }),
        }
    }

    fn operand(&mut self, element: Element, len: usize) -> Buffer {
        let buffer = self.storages.transient(element, len);
        self.operands.push(buffer);
        buffer
    }

    fn result(&mut self, element: Element, len: usize) -> Buffer {
        let buffer = self.storages.transient(element, len);
        self.results.push(buffer);
        buffer
    }
}

/// One period of the `index`th operand: random winners, or −1, 0 and 1, whose sums stay small.
fn pattern(buffer: Buffer, activation: Activation, index: usize) -> Vec<u8> {
    let mut random = Random::new(0, Purpose::Validation, index as u64);
    let mut bytes = Vec::new();
    for position in 0..buffer.len.min(4 * PERIOD) {
        let word = random.word();
        let number = [-1.0, 0.0, 0.0, 1.0_f32][word as usize % 4];
        match buffer.element {
            Element::F32 => bytes.extend(number.to_le_bytes()),
            Element::Bf16 => bytes.extend(bf16::from_f32(number).to_le_bytes()),
            Element::Byte if activation == Activation::MfmPool && position % 4 == 3 => bytes.push(0),
            Element::Byte => bytes.push(word as u8),
        }
    }
    bytes
}

/// A zero's sign depends on the order of a sum, and does not count.
fn first_difference(element: Element, found: &[u8], expected: &[u8]) -> Option<usize> {
    if found == expected {
        return None;
    }
    let is_zero = |number: &[u8]| match number {
        [low @ .., high] if element != Element::Byte => high & 0x7F == 0 && low.iter().all(|&byte| byte == 0),
        _ => false,
    };
    let mut pairs = found.chunks(element.bytes()).zip(expected.chunks(element.bytes()));
    pairs.position(|(found, expected)| found != expected && !(is_zero(found) && is_zero(expected)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_sign_of_a_zero_may_differ() {
        let differ = |found: [f32; 3], expected: [f32; 3]| {
            first_difference(Element::F32, bytemuck::cast_slice(&found), bytemuck::cast_slice(&expected))
        };
        assert_eq!(differ([-0.0, 1.0, 2.0], [0.0, 1.0, 2.0]), None);
        assert_eq!(differ([-0.0, -1.0, 2.0], [0.0, 1.0, 2.0]), Some(1));
        assert_eq!(differ([0.0, 1.0, 2.0], [0.0, 1.0, 0.0]), Some(2));
        assert_eq!(first_difference(Element::Byte, &[0x80], &[0]), Some(0));
    }
}
