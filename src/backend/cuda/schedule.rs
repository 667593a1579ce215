//! Puts the weight gradients on a second branch of a graph, beside the chain of data gradients.
//!
//! Each starts after all that comes before it on the main branch. The main branch waits for it only where
//! it would touch the same bytes, so the result is that of one instruction after another, in any placement.

use std::ops::Range;

use crate::tape::instruction::Instruction;
use crate::tape::{Buffer, Plan};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Branch {
    Main,
    Side,
}

impl Branch {
    pub fn of(instruction: &Instruction) -> Self {
        if matches!(instruction, Instruction::ConvWeightGradient(_)) { Self::Side } else { Self::Main }
    }
}

/// Each holds an instruction's position in the plan.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    Main(usize),
    /// Runs on the side branch, after everything so far on both.
    Fork(usize),
    /// The main branch waits for the side branch, up to and including this instruction.
    Join(usize),
}

/// It ends with the branches joined.
pub fn schedule(plan: &Plan, span: Range<usize>) -> Vec<Step> {
    let mut steps = Vec::new();
    let mut running: Vec<(usize, Vec<Access>)> = Vec::new();
    for (index, instruction) in span.clone().zip(&plan.instructions()[span]) {
        let own = accesses(plan, instruction);
        if Branch::of(instruction) == Branch::Side {
            steps.push(Step::Fork(index));
            running.push((index, own));
            continue;
        }
        let clashes = |theirs: &[Access]| theirs.iter().any(|it| own.iter().any(|own| own.clashes_with(it)));
        if let Some(last) = running.iter().rposition(|(_, theirs)| clashes(theirs)) {
            steps.push(Step::Join(running[last].0));
            running.drain(..=last);
        }
        steps.push(Step::Main(index));
    }
    steps.extend(running.last().map(|&(index, _)| Step::Join(index)));
    steps
}

struct Access {
    allocation: usize,
    bytes: Range<usize>,
    writes: bool,
}

impl Access {
    fn clashes_with(&self, other: &Self) -> bool {
        let overlap = self.bytes.start < other.bytes.end && other.bytes.start < self.bytes.end;
        (self.writes || other.writes) && self.allocation == other.allocation && overlap
    }
}

/// The feed is left out: a backward pass only marks the step failed there, which both branches do alike, and
/// the update that reads the mark waits for every gradient.
fn accesses(plan: &Plan, instruction: &Instruction) -> Vec<Access> {
    let only_read = only_read(instruction);
    let access = |buffer: Buffer| {
        let place = plan.place(buffer);
        let bytes = place.offset..place.offset + buffer.bytes();
        Access { allocation: place.allocation, bytes, writes: !only_read.contains(&Some(buffer)) }
    };
    instruction.buffers().into_iter().map(access).collect()
}

/// Any other buffer counts as written, so a gap in this list costs overlap and never a result.
fn only_read(instruction: &Instruction) -> Vec<Option<Buffer>> {
    match *instruction {
        Instruction::ConvWeightGradient(it) => vec![Some(it.input), Some(it.output_gradient), it.winners],
        Instruction::ConvDataGradient(it) => vec![Some(it.output_gradient), it.winners, it.addend],
        Instruction::NormGradient(it) => vec![Some(it.input.buffer), Some(it.output_gradient), it.gate],
        Instruction::MaxPoolGradient(it) => vec![Some(it.small.buffer)],
        Instruction::AveragePoolGradient(it) => vec![Some(it.small.buffer)],
        Instruction::Add(it) | Instruction::Gate(it) => vec![Some(it.left), Some(it.right)],
        Instruction::Dropout(it) => vec![Some(it.input.buffer)],
        _ => Vec::new(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tape::{
        Job, Layer, Objective, Optimizer, OptimizerKind, Phase, Placement, Precision, Shape, Tape, Window,
    };

    /// For each weight gradient of a chain of layers, how many instructions run beside it.
    fn overlaps(placement: Placement, phase: Phase) -> Vec<usize> {
        let mut tape = Tape::new();
        let mut x = tape.variable(Shape::new(8, 8, 16));
        for layer in 0..6 {
            x = tape.conv(x, Layer::new(format!("conv{layer}"), 32), Window::centred(3, 1));
            x = tape.mfm(x);
        }
        let job = Job {
            batch: 2,
            precision: Precision::Bf16,
            objective: Objective::GivenGradient,
            optimizer: Optimizer::new(OptimizerKind::Sgd),
            images: None,
            seed: 0,
            placement,
        };
        let plan = Plan::new(&tape.finish(x, x).unwrap(), &job, crate::tape::Target::Gpu).unwrap();
        let steps = schedule(&plan, plan.span(phase));
        let beside = |(position, step): (usize, &Step)| {
            let &Step::Fork(forked) = step else { return None };
            let join = steps.iter().position(|it| matches!(it, &Step::Join(joined) if joined >= forked));
            Some(steps[position..join.unwrap()].iter().filter(|it| matches!(it, Step::Main(_))).count())
        };
        steps.iter().enumerate().filter_map(beside).collect()
    }

    #[test]
    fn the_main_branch_waits_only_to_reuse_memory_or_to_update() {
        for phase in [Phase::Backward, Phase::Step] {
            assert_eq!(overlaps(Placement::Separate, phase), [6, 5, 4, 3, 2, 1]);
            let shared = overlaps(Placement::Arena, phase);
            assert!(shared[..5].iter().all(|&beside| beside >= 2) && shared[1] < 5, "{shared:?}");
        }
    }
}
