//! Runs a tiny tape on a device, and compares each kernel with the reference on that kernel's own inputs.
//!
//! Every tensor that the executor stores is compared and then taken over, so no error is passed on.

use std::collections::HashMap;

use anyhow::Result;

use super::finding::Finding;
use super::inputs::{Inputs, Numbers, as_tensor, operands};
use super::rounding::Rounding;
use super::{Bench, Suite};
use crate::backend::reference::{Pass, Reference, Tensor, flat};
use crate::backend::{Choices, Inferred, Magnitudes, Session};
use crate::tape::{ImageSet, Job, Network, Objective, Op, Phase, Sample, Tape, Value};

pub struct Trial {
    pub network: Network,
    pub samples: Vec<Sample>,
    pub images: Option<ImageSet>,
    /// Steps to take first, at a rate of zero, so that the counters have moved.
    pub earlier_steps: usize,
}

impl Trial {
    /// `record` returns the tape's output. If the tape takes an image, each sample has a clean one.
    pub fn new(batch: usize, record: impl FnOnce(&mut Tape) -> Value) -> Result<Self> {
        Self::with_middle(batch, |tape| [record(tape); 2])
    }

    /// `record` also returns an earlier value, which inference then stores and has compared.
    pub fn with_middle(batch: usize, record: impl FnOnce(&mut Tape) -> [Value; 2]) -> Result<Self> {
        let mut tape = Tape::new();
        let [middle, output] = record(&mut tape);
        let network = tape.finish(middle, output)?;
        Ok(Self {
            samples: (0..batch).map(|image| Sample::clean(image, 0)).collect(),
            images: network.input().map(|shape| ImageSet::new(batch, shape)),
            network,
            earlier_steps: 0,
        })
    }

    /// Checks each pass against the bounds of rounding.
    pub fn check_rounded(&self, suite: &mut Suite, name: &str) -> Result<()> {
        suite.case(name, ["forward", "backward"], |bench| self.run(bench, Numbers::Reals))
    }

    /// Also checks that small integers come out exactly, with every tie going to the first candidate.
    pub fn check_rounded_and_exact(&self, suite: &mut Suite, name: &str) -> Result<()> {
        suite.case(name, ["exact"], |bench| self.exact(bench))?;
        self.check_rounded(suite, name)
    }

    pub fn exact(&self, bench: Bench) -> Result<[Finding; 1]> {
        let [forward, backward] =
            self.run(Bench { device: &bench.device.exact(), ..bench }, Numbers::Integers)?;
        Ok([forward.merge(backward)])
    }

    pub fn run(&self, bench: Bench, numbers: Numbers) -> Result<[Finding; 2]> {
        let job = Job { images: self.images, ..bench.job(self.samples.len(), Objective::GivenGradient) };
        let mut sides = Sides::new(bench, &self.network, &job, numbers)?;
        sides.start(&self.samples, self.earlier_steps)?;
        sides.compare(&self.samples)
    }
}

/// An executor and the reference, with the same weights and inputs.
pub struct Sides {
    pub session: Session,
    pub reference: Reference,
    pub inputs: Inputs,
    numbers: Numbers,
    winograd: HashMap<Value, [Magnitudes; 2]>,
}

impl Sides {
    pub fn new(bench: Bench, network: &Network, job: &Job, numbers: Numbers) -> Result<Self> {
        let mut inputs = Inputs::new(numbers, job.precision);
        let weights = inputs.weights(network);
        let images = inputs.images(job.images.map_or(0, |set| set.count * set.stored.elements()));
        let session = Session::new(bench.device, network, job, &weights, &images)?;
        let reference = Reference::new(network, job, &weights, &images);
        let winograd = bench.device.winograd(session.plan());
        let mut sides = Self { session, reference, inputs, numbers, winograd };
        for variable in network.values().filter(|&value| network.op(value) == Op::Variable) {
            // Channels differ in mean and size, as real activations do.
            let (mean, scale) = (|c| (c % 5) as f64 / 2.0 - 1.0, |c| 0.5 + (c % 3) as f64 / 2.0);
            let values = sides.inputs.tensor(job.batch, network.shape(variable), mean, scale);
            sides.set_variable(variable, &values)?;
        }
        if job.objective == Objective::GivenGradient {
            let gradient = sides.inputs.centred(job.batch, network.shape(network.logits()));
            sides.set_output_gradient(&gradient)?;
        }
        Ok(sides)
    }

    pub fn set_variable(&mut self, variable: Value, values: &[f32]) -> Result<()> {
        self.reference.variables.insert(variable, as_tensor(self.reference.network.shape(variable), values));
        let used = self.session.plan().tensors.contains_key(&variable);
        if used { self.session.set_variable(variable, values) } else { Ok(()) }
    }

    pub fn set_output_gradient(&mut self, values: &[f32]) -> Result<()> {
        let network = &self.reference.network;
        self.reference.output_gradient = Some(as_tensor(network.shape(network.logits()), values));
        self.session.set_output_gradient(values)
    }

    /// Takes the earlier steps on another batch, and leaves the executor just before the step on `samples`.
    pub fn start(&mut self, samples: &[Sample], earlier_steps: usize) -> Result<()> {
        let queued = [vec![Sample::default(); earlier_steps * samples.len()], samples.to_vec()].concat();
        self.session.queue(&queued, &vec![0.0; earlier_steps + 1])?;
        self.reference.step += earlier_steps as u32;
        (0..earlier_steps).try_for_each(|_| self.session.run(Phase::Step))
    }

    /// Runs the queued batch forward, backward and through inference. Inference counts as forward.
    pub fn compare(&mut self, samples: &[Sample]) -> Result<[Finding; 2]> {
        let Self { session, reference, numbers, winograd, .. } = self;
        let (network, job) = (&reference.network, &reference.job);
        let noise_sigma = job.images.map_or(0.0, |set| set.noise_sigma);
        let rounding =
            |weights: &[Vec<f64>]| Rounding::new(*numbers, job.precision, noise_sigma, weights, winograd);

        let working = operands(network, job.precision, &session.working_weights()?);
        session.run(Phase::Forward)?;
        session.run(Phase::Backward)?;
        let choices = session.choices()?;
        let mut training = Walk::new(reference.begin(samples, &working, true), rounding(&working));
        training.forward(Some(&choices), |value| session.value(value))?;
        let given = reference.output_gradient.clone().expect("a trial's gradient is given");
        let backward = training.backward(session, given)?;

        let settled = session.weights()?;
        training.statistics(&settled);
        let settled = operands(network, job.precision, &settled);
        let Inferred { embeddings, logits } = session.infer(samples)?;
        let mut outputs = HashMap::from([(network.embedding(), embeddings), (network.logits(), logits)]);
        let mut inference = Walk::new(reference.begin(samples, &settled, false), rounding(&settled));
        inference.forward(None, |value| Ok(outputs.remove(&value)))?;
        Ok([training.finding.merge(inference.finding), backward])
    }
}

/// The reference on its way through one pass.
struct Walk<'a> {
    pass: Pass<'a>,
    rounding: Rounding<'a>,
    finding: Finding,
}

impl<'a> Walk<'a> {
    fn new(pass: Pass<'a>, rounding: Rounding<'a>) -> Self {
        Self { pass, rounding, finding: Finding::default() }
    }

    fn forward(
        &mut self,
        choices: Option<&Choices>,
        mut stored: impl FnMut(Value) -> Result<Option<Vec<f32>>>,
    ) -> Result<()> {
        let network = self.pass.network;
        let mut bounds: HashMap<Value, Tensor> = HashMap::new();
        for value in network.values() {
            let overruled = self.pass.advance(value, choices);
            let mut bound = self.rounding.forward(&self.pass, value, |input| bounds[&input].clone());
            let name =
                format!("{}{}", if self.pass.training { "" } else { "inferred " }, label(network, value));
            let each = flat(&bound);
            self.finding.near_ties(&name, &overruled, |index| 2.0 * each[index]);
            if let Some(found) = stored(value)? {
                self.finding.tensor(&name, &found, &self.pass.values[&value], &bound);
                self.pass.values.insert(value, as_tensor(network.shape(value), &found));
                bound.fill(0.0);
            }
            bounds.insert(value, bound);
        }
        Ok(())
    }

    fn backward(&self, session: &mut Session, given: Tensor) -> Result<Finding> {
        let network = self.pass.network;
        let found_gradients = session.gradients()?;
        let mut finding = Finding::default();
        // Each value's gradient so far, and its bounds.
        let mut sums = HashMap::from([(network.logits(), (given.clone(), given * 0.0))]);
        for value in network.values().rev() {
            let Some((mut gradient, bound)) = sums.remove(&value) else { continue };
            if let Some(found) = session.value_gradient(value)? {
                finding.tensor(&format!("gradient by {}", label(network, value)), &found, &gradient, &bound);
                gradient = as_tensor(network.shape(value), &found);
            }
            let exact = self.pass.differentiate(value, &gradient);
            let bounds = self.rounding.backward(&self.pass, value, &gradient, &exact);
            for ((index, expected), (_, bounds)) in exact.parameters.iter().zip(bounds.parameters) {
                let parameter = &network.parameters()[*index];
                let name = format!("gradient by {}", parameter.name);
                finding.elements(&name, &parameter.dimensions, &found_gradients[*index], expected, bounds);
            }
            for ((input, mut partial), (_, mut bound)) in exact.inputs.into_iter().zip(bounds.inputs) {
                if let Some((earlier, earlier_bound)) = sums.remove(&input) {
                    // The executor may add the parts in another order, so a sum can be as large as they are.
                    bound = self.rounding.stored(&(partial.abs() + earlier.abs()), bound + earlier_bound);
                    partial += &earlier;
                }
                sums.insert(input, (partial, bound));
            }
        }
        Ok(finding)
    }

    fn statistics(&mut self, found: &[Vec<f32>]) {
        for value in self.pass.network.values() {
            let bounds = self.rounding.statistics(&self.pass, value);
            for ((index, expected), bounds) in self.pass.moved_statistics(value).into_iter().zip(bounds) {
                let parameter = &self.pass.network.parameters()[index];
                self.finding.elements(
                    &parameter.name,
                    &parameter.dimensions,
                    &found[index],
                    &expected,
                    bounds,
                );
            }
        }
    }
}

/// Names a value by its operation and its position on the tape, as in `MaxPool#3`.
pub fn label(network: &Network, value: Value) -> String {
    let operation = format!("{:?}", network.op(value));
    format!("{}#{}", operation.split(' ').next().unwrap_or_default(), value.index())
}
