//! Puts the weight gradients on a second branch of a graph, beside the chain of data gradients, and adding
//! them up over batches and ranks on a third.
//!
//! Each starts after all that comes before it on the main branch. Another branch waits for it only where it
//! would touch the same bytes, so the result is that of one instruction after another, in any placement.

use std::ops::Range;

use crate::tape::instruction::{Combine, Exchange, Instruction};
use crate::tape::{Buffer, Phase, Plan};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Branch {
    Main,
    Side,
    /// It has every collective, which keeps them in one order on all ranks.
    Sums,
}

impl Branch {
    pub const ALL: [Self; 3] = [Self::Main, Self::Side, Self::Sums];

    pub fn of(instruction: &Instruction) -> Self {
        match instruction {
            Instruction::ConvWeightGradient(_) => Self::Side,
            Instruction::Combine(Combine::Add { .. }) | Instruction::Exchange(_) => Self::Sums,
            _ => Self::Main,
        }
    }
}

/// Each holds an instruction's position in the plan.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    /// Runs after everything so far on its own branch and on the main one.
    Run(Branch, usize),
    /// The branch waits for another, up to and including this instruction.
    Join(Branch, usize),
}

/// It ends with the branches joined.
pub fn schedule(plan: &Plan, phase: Phase) -> Vec<Step> {
    let mut steps = Vec::new();
    // For each branch, what the main one has not waited for.
    let mut running: [Vec<(usize, Vec<Access>)>; Branch::ALL.len()] = Default::default();
    for (index, instruction) in plan.work(phase) {
        let (branch, own) = (Branch::of(instruction), accesses(plan, instruction));
        let clashes = |theirs: &[Access]| {
            needs_the_counters(instruction)
                || theirs.iter().any(|it| own.iter().any(|own| own.clashes_with(it)))
        };
        for other in Branch::ALL.into_iter().filter(|&other| other != branch) {
            let theirs = &mut running[other as usize];
            let Some(last) = theirs.iter().rposition(|(_, theirs)| clashes(theirs)) else { continue };
            steps.push(Step::Join(branch, theirs[last].0));
            if branch == Branch::Main {
                theirs.drain(..=last);
            }
        }
        steps.push(Step::Run(branch, index));
        if branch != Branch::Main {
            running[branch as usize].push((index, own));
        }
    }
    steps.extend(running.iter().filter_map(|left| Some(Step::Join(Branch::Main, left.last()?.0))));
    steps
}

/// Every branch reads the counters and may mark the step failed. These move them, or read the mark.
fn needs_the_counters(instruction: &Instruction) -> bool {
    matches!(
        instruction,
        Instruction::Update(_)
            | Instruction::Combine(Combine::Next)
            | Instruction::Exchange(Exchange::Largest(_))
    )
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

/// The feed is left to [`needs_the_counters`].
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
        Job, Layer, Objective, Optimizer, OptimizerKind, Placement, Precision, Rank, Shape, Share, Tape,
        Window,
    };

    /// Of a chain of six layers.
    fn plan(channels: usize, placement: Placement, share: Share) -> Plan {
        let mut tape = Tape::new();
        let mut x = tape.variable(Shape::new(8, 8, channels));
        for layer in 0..6 {
            x = tape.conv(x, Layer::new(format!("conv{layer}"), 2 * channels), Window::centred(3, 1));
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
            share,
        };
        Plan::new(&tape.finish(x, x).unwrap(), &job, crate::tape::Target::Gpu).unwrap()
    }

    /// For each instruction on the branch, how many run on the main one before that waits for it.
    fn overlaps(plan: &Plan, phase: Phase, branch: Branch) -> Vec<usize> {
        let steps = schedule(plan, phase);
        let beside = |(position, step): (usize, &Step)| match *step {
            Step::Run(own, forked) if own == branch => {
                let covers =
                    |joined: usize| joined >= forked && Branch::of(&plan.instructions()[joined]) == branch;
                let before = steps[position..]
                    .iter()
                    .take_while(|it| !matches!(it, &&Step::Join(Branch::Main, it) if covers(it)));
                Some(before.filter(|it| matches!(it, Step::Run(Branch::Main, _))).count())
            }
            _ => None,
        };
        steps.iter().enumerate().filter_map(beside).collect()
    }

    #[test]
    fn the_main_branch_waits_only_to_reuse_memory_or_to_update() {
        let overlaps = |placement, phase| overlaps(&plan(16, placement, Share::WHOLE), phase, Branch::Side);
        for phase in [Phase::Backward, Phase::Step] {
            assert_eq!(overlaps(Placement::Separate, phase), [6, 5, 4, 3, 2, 1]);
            let shared = overlaps(Placement::Arena, phase);
            assert!(shared[..5].iter().all(|&beside| beside >= 2) && shared[1] < 5, "{shared:?}");
        }
    }

    #[test]
    fn buckets_are_sent_while_the_backward_pass_runs_and_only_in_the_last_pass() {
        // A layer has 2.7 MB of filters, so three buckets precede the biases' and the flag.
        let plan = plan(192, Placement::Arena, Share { batches: 2, rank: Some(Rank { index: 0, count: 2 }) });
        assert_eq!(overlaps(&plan, Phase::Step, Branch::Sums), [5, 3, 1, 1, 0]);
        assert_eq!(overlaps(&plan, Phase::Pass, Branch::Sums), [0; 0]);
    }
}
