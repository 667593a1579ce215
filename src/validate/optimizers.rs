//! Each optimizer over several steps, and the flag that blocks updates.

use anyhow::Result;

use super::finding::Finding;
use super::inputs::Numbers;
use super::rounding::{ULP, sum_error};
use super::trial::Sides;
use super::{Bench, Suite};
use crate::backend::reference::{Reference, widen};
use crate::backend::{NonFinite, Session};
use crate::tape::{
    Job, Layer, Loss, Network, Objective, Optimizer, OptimizerKind, RateMemory, Role, Sample, Shape, Tape,
};

const BATCH: usize = 4;
const INPUT: Shape = Shape::new(1, 1, 203);
const OUTPUT: Shape = Shape::new(1, 1, 37);
/// Each step's rate and the size of its gradient. Both rise and fall, so that the rate memory and the peak
/// of the squared gradient each bind at some steps and not at others.
const STEPS: [(f64, f64); 6] =
    [(0.02, 1.0), (0.05, 4.0), (0.001, 0.01), (0.03, 0.0), (0.002, 8.0), (0.01, 1.0)];

pub fn check(suite: &mut Suite) -> Result<()> {
    let improved = Optimizer::new(OptimizerKind::ImprovedAdam);
    for (name, optimizer) in [
        ("improved-adam", improved),
        ("improved-adam-per-weight", Optimizer { rate_memory: RateMemory::PerWeight, ..improved }),
        ("adam", Optimizer::new(OptimizerKind::Adam)),
        ("sgd", Optimizer::new(OptimizerKind::Sgd)),
    ] {
        let tuned = Optimizer {
            decay_rates: [0.8, 0.9, 0.6],
            delta: 1e-5,
            momentum: 0.7,
            weight_decay: 0.03,
            ..optimizer
        };
        for (settings, optimizer) in [("", optimizer), ("-tuned", tuned)] {
            let name = format!("optimizer/{name}{settings}");
            suite.case(&name, ["weights", "next-pass"], |bench| steps(bench, optimizer))?;
        }
    }
    // The limit binds at the steps with the larger gradients.
    let clipped = Optimizer { clip: Some(100.0), weight_decay: 0.03, ..Optimizer::new(OptimizerKind::Sgd) };
    suite.case("optimizer/clipped", ["weights", "next-pass"], |bench| steps(bench, clipped))?;
    suite.case("optimizer/infinite-norm", ["blocked"], |bench| bad_gradient(bench, clipped, 1e30))?;
    for (name, fault) in [("infinite", f32::INFINITY), ("nan", f32::NAN)] {
        suite.case(&format!("optimizer/{name}-gradient"), ["blocked"], |bench| {
            bad_gradient(bench, improved, fault)
        })?;
    }
    suite.case("optimizer/nan-loss", ["blocked"], bad_loss)
}

fn linear_layer() -> Result<Network> {
    let mut tape = Tape::new();
    let input = tape.variable(INPUT);
    let output = tape.linear(input, Layer::new("layer", OUTPUT.channels));
    tape.finish(output, output)
}

/// The pass after the last step shows that the rounded copies of the weights have kept up.
fn steps(bench: Bench, optimizer: Optimizer) -> Result<[Finding; 2]> {
    let network = linear_layer()?;
    let job = Job { optimizer, ..bench.job(BATCH, Objective::GivenGradient) };
    let mut sides = Sides::new(bench, &network, &job, Numbers::Reals)?;
    let samples = [Sample::default(); BATCH];
    let mut updates = Updates::default();
    for (rate, size) in STEPS {
        // Some gradients are small enough for delta to matter.
        let gradient = sides.inputs.tensor(BATCH, OUTPUT, |_| 0.0, |c| size * 0.1_f64.powi(c as i32 % 9));
        sides.set_output_gradient(&gradient)?;
        updates.step(&mut sides.session, &mut sides.reference, &samples, rate)?;
    }
    sides.start(&samples, 0)?;
    let [forward, backward] = sides.compare(&samples)?;
    Ok([updates.finding, forward.merge(backward)])
}

/// Compares the trained weights after each step. The reference steps on the executor's own gradients.
#[derive(Default)]
pub struct Updates {
    pub finding: Finding,
    /// For each weight, what the steps so far may have added up to.
    bounds: Vec<Vec<f64>>,
}

impl Updates {
    pub fn step(
        &mut self,
        session: &mut Session,
        reference: &mut Reference,
        samples: &[Sample],
        rate: f64,
    ) -> Result<()> {
        session.train(samples, &[rate])?;
        self.follow(session, reference, rate)
    }

    /// For a step that the executor has just taken.
    pub fn follow(&mut self, session: &mut Session, reference: &mut Reference, rate: f64) -> Result<()> {
        let (before, batches) = (reference.weights.clone(), reference.job.share.batches as f64);
        let mean = |sums: &Vec<f32>| sums.iter().map(|&sum| f64::from(sum) / batches).collect();
        reference.update(&session.gradients()?.iter().map(mean).collect::<Vec<_>>(), rate);

        // f32 holds a decay rate C to half an ULP, which is a far larger share of 1 − C.
        let optimizer = reference.job.optimizer;
        let slowest = if optimizer.kind == OptimizerKind::Sgd { 0.0 } else { optimizer.decay_rates[1] };
        let share = 4.0 * sum_error(STEPS.len()) + ULP / 2.0 / (1.0 - slowest);
        self.bounds.resize(before.len(), Vec::new());
        for ((bounds, before), after) in self.bounds.iter_mut().zip(before).zip(&reference.weights) {
            let longest = before.iter().zip(after).map(|(old, new)| (new - old).abs()).fold(0.0, f64::max);
            bounds.resize(after.len(), 0.0);
            for (bound, weight) in bounds.iter_mut().zip(after) {
                *bound += 2.0 * ULP * weight.abs() + share * longest;
            }
        }
        for (kind, found, expected) in [
            ("working", session.working_weights()?, &reference.weights),
            ("settled", session.weights()?, &reference.settled_weights()),
        ] {
            let parameters = reference.network.parameters().iter().enumerate();
            for (at, parameter) in parameters.filter(|(_, it)| it.role != Role::Statistic) {
                let name = format!("step {}: {kind} {}", reference.step, parameter.name);
                self.finding.elements(
                    &name,
                    &parameter.dimensions,
                    &found[at],
                    &expected[at],
                    &self.bounds[at],
                );
            }
        }
        Ok(())
    }
}

fn bad_gradient(bench: Bench, optimizer: Optimizer, fault: f32) -> Result<[Finding; 1]> {
    let job = Job { optimizer, ..bench.job(BATCH, Objective::GivenGradient) };
    let sides = Sides::new(bench, &linear_layer()?, &job, Numbers::Reals)?;
    blocked(sides, OUTPUT, fault, Sides::set_output_gradient)
}

/// The logits depend on no weight, so every weight's gradient stays finite and only the loss can tell.
fn bad_loss(bench: Bench) -> Result<[Finding; 1]> {
    let mut tape = Tape::new();
    let (input, logits) = (tape.variable(INPUT), tape.variable(OUTPUT));
    let embedding = tape.linear(input, Layer::new("layer", 16));
    let job = bench.job(BATCH, Objective::Loss(Loss::JOINT));
    let sides = Sides::new(bench, &tape.finish(embedding, logits)?, &job, Numbers::Reals)?;
    blocked(sides, OUTPUT, f32::NAN, |sides, values| sides.set_variable(logits, values))
}

/// Takes a good step, one in which `set` plants the fault, and another good one. Only the first may count.
fn blocked(
    mut sides: Sides,
    shape: Shape,
    fault: f32,
    set: impl Fn(&mut Sides, &[f32]) -> Result<()>,
) -> Result<[Finding; 1]> {
    let good = sides.inputs.centred(BATCH, shape);
    let bad = [&good[1..], &[fault]].concat();
    let mut finding = Finding::default();
    let mut after_first = None;
    for (step, (values, expected)) in [(&good, 0), (&bad, 2), (&good, 2)].into_iter().enumerate() {
        set(&mut sides, values)?;
        let failed = match sides.session.train(&[Sample::default(); BATCH], &[0.01]) {
            Ok(_) => 0,
            Err(error) => error.downcast::<NonFinite>()?.step,
        };
        finding.number(&format!("step {step}: the failed step"), failed as f64, expected.into(), 0.0);
        let weights = [sides.session.working_weights()?, sides.session.weights()?];
        let kept = after_first.get_or_insert_with(|| weights.clone());
        for (found, kept) in weights.iter().zip(kept) {
            for (index, parameter) in sides.reference.network.parameters().iter().enumerate() {
                let (name, kept) = (format!("step {step}: {}", parameter.name), widen(&kept[index]));
                finding.elements(&name, &parameter.dimensions, &found[index], &kept, std::iter::repeat(0.0));
            }
        }
    }
    Ok([finding])
}
