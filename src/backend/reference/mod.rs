//! The oracle: plain f64 loops over the unfused tape. It shares only its random draws with the executors.
//!
//! Activations are NHWC without padding, and parameters have PyTorch's layouts.

mod conv;
mod gather;
mod loss;
mod mean;
mod norm;
mod optimizer;
mod pass;
pub(crate) mod rescale;
mod select;
mod share;

use std::collections::HashMap;

use ndarray::{Array2, Array4, ArrayView2};

use super::Choices;
use crate::tape::{Job, Loss, Network, Normalisation, Objective, Op, Sample, Value, Weights};
pub use gather::gather;
pub use loss::{Centres, LossOutcome, Pull, Target, Terms, target_logit};
pub use norm::Moments;
use optimizer::OptimizerState;
pub use pass::{Partials, Pass};
pub use select::Overruled;
pub use share::Combined;

/// A batch of activations or of their gradients: sample, row, column, channel.
pub type Tensor = Array4<f64>;

/// A network in training. Of its job, the precision and the placement are ignored.
#[derive(Clone)]
pub struct Reference {
    pub network: Network,
    pub job: Job,
    /// The weights that the next gradient is taken at: for improved Adam, the look-ahead point.
    pub weights: Vec<Vec<f64>>,
    pub variables: HashMap<Value, Tensor>,
    /// The gradient of the logits, for [`Objective::GivenGradient`].
    pub output_gradient: Option<Tensor>,
    pub centres: Centres,
    /// The steps taken so far. It keys the random numbers.
    pub step: u32,
    /// The position in the step of the batch's first sample, which keys them too.
    first_sample: usize,
    images: Vec<u8>,
    optimizer: OptimizerState,
}

/// What a forward and a backward pass found.
pub struct Outcome {
    pub values: HashMap<Value, Tensor>,
    pub loss: Option<LossOutcome>,
    /// The gradient by each value that the objective depends on.
    pub value_gradients: HashMap<Value, Tensor>,
    /// One for each parameter, without weight decay. A running statistic's is all zeros.
    pub gradients: Vec<Vec<f64>>,
    /// The running statistics after this batch, each with its parameter's index.
    pub statistics: Vec<(usize, Vec<f64>)>,
    /// For each MFM, pool and ReLU, where a followed choice was not the reference's own.
    pub overruled: Vec<(Value, Vec<Overruled>)>,
}

impl Reference {
    pub fn new(network: &Network, job: &Job, weights: &Weights, images: &[u8]) -> Self {
        Self {
            network: network.clone(),
            job: *job,
            weights: weights.iter().map(|values| widen(values)).collect(),
            variables: HashMap::new(),
            output_gradient: None,
            centres: Centres::new(network.classes(), network.shape(network.embedding()).channels),
            step: 0,
            first_sample: 0,
            images: images.to_vec(),
            optimizer: OptimizerState::default(),
        }
    }

    /// A pass that holds the batch's inputs and has computed nothing yet.
    pub fn begin<'a>(&'a self, samples: &[Sample], weights: &'a [Vec<f64>], training: bool) -> Pass<'a> {
        let &Self { ref network, ref job, step, first_sample, .. } = self;
        let mut values = self.variables.clone();
        if let Some(image) = network.values().find(|&value| network.op(value) == Op::Image) {
            let set = job.images.expect("a network that takes images has a job with images");
            let shape = network.shape(image);
            let mut pixels = gather(&self.images, &set, shape, samples, job.seed, step, first_sample);
            let Normalisation { mean, deviation } = network.normalisation();
            pixels.indexed_iter_mut().for_each(|((.., c), pixel)| *pixel = (*pixel - mean[c]) / deviation[c]);
            values.insert(image, pixels);
        }
        Pass {
            network,
            weights,
            training,
            seed: job.seed,
            step,
            first_sample,
            values,
            routes: HashMap::new(),
        }
    }

    /// Takes the objective and its gradients, and changes nothing. A caller that passes an executor's
    /// `choices` has to check that whatever they overruled was a near-tie.
    pub fn differentiate(&self, samples: &[Sample], choices: Option<&Choices>) -> Outcome {
        let network = &self.network;
        let mut pass = self.begin(samples, &self.weights, true);
        let overruled = network.values().map(|value| (value, pass.advance(value, choices))).collect();

        let mut value_gradients = HashMap::new();
        let mut loss = None;
        match self.job.objective {
            Objective::Inference => {}
            Objective::GivenGradient => {
                let given = self.output_gradient.clone().expect("the output gradient has been set");
                value_gradients.insert(network.logits(), given);
            }
            Objective::Loss(settings) => {
                let found = loss.insert(self.loss(&settings, &pass, samples, choices));
                let gradients = [&found.embedding_gradient, &found.logits_gradient];
                for (value, rows) in [network.embedding(), network.logits()].into_iter().zip(gradients) {
                    if let Some(rows) = rows {
                        accumulate(&mut value_gradients, value, from_rows(rows.clone()));
                    }
                }
            }
        }

        let mut gradients: Vec<_> = self.weights.iter().map(|values| vec![0.0; values.len()]).collect();
        let mut statistics = Vec::new();
        for value in network.values().rev() {
            let Some(gradient) = value_gradients.get(&value) else { continue };
            let partials = pass.differentiate(value, gradient);
            for (input, partial) in partials.inputs {
                accumulate(&mut value_gradients, input, partial);
            }
            for (parameter, partial) in partials.parameters {
                gradients[parameter] = partial;
            }
            statistics.extend(pass.moved_statistics(value));
        }
        Outcome { values: pass.values, loss, value_gradients, gradients, statistics, overruled }
    }

    /// One whole training step at this scheduled rate.
    pub fn train(&mut self, samples: &[Sample], rate: f64) -> Outcome {
        let outcome = self.differentiate(samples, None);
        self.track(&outcome);
        self.update(&outcome.gradients, rate);
        outcome
    }

    /// Takes over the running statistics and the centres that a batch left.
    pub fn track(&mut self, outcome: &Outcome) {
        for (parameter, values) in &outcome.statistics {
            self.weights[*parameter].clone_from(values);
        }
        if let Some(loss) = &outcome.loss {
            self.centres = loss.centres.clone();
        }
    }

    pub fn update(&mut self, gradients: &[Vec<f64>], rate: f64) {
        self.step += 1;
        let Self { network, job, weights, optimizer, step, .. } = self;
        optimizer.update(&job.optimizer, network.parameters(), weights, gradients, rate, *step);
    }

    /// The weights to save: without improved Adam's look-ahead.
    pub fn settled_weights(&self) -> Vec<Vec<f64>> {
        self.optimizer.settle(&self.job.optimizer, &self.weights)
    }

    /// Every value of the network as it would be saved now, with no dropout.
    pub fn infer(&self, samples: &[Sample]) -> HashMap<Value, Tensor> {
        let weights = self.settled_weights();
        let mut pass = self.begin(samples, &weights, false);
        for value in self.network.values() {
            pass.advance(value, None);
        }
        pass.values
    }

    fn loss(&self, loss: &Loss, pass: &Pass, samples: &[Sample], choices: Option<&Choices>) -> LossOutcome {
        let [embedding, logits] =
            [self.network.embedding(), self.network.logits()].map(|value| rows(&pass.values[&value]));
        let labels: Vec<usize> = samples.iter().map(|sample| sample.label as usize).collect();
        loss::evaluate(loss, embedding, logits, &labels, &self.centres, choices.map(|it| &it.mined[..]))
    }
}

pub fn widen(values: &[f32]) -> Vec<f64> {
    values.iter().map(|&value| value.into()).collect()
}

/// A tensor's elements in order.
pub fn flat(tensor: &Tensor) -> &[f64] {
    tensor.as_slice().expect("tensors are contiguous")
}

/// One row a pixel.
pub fn rows(tensor: &Tensor) -> ArrayView2<'_, f64> {
    let channels = tensor.dim().3;
    ArrayView2::from_shape((tensor.len() / channels, channels), flat(tensor)).expect("the sizes agree")
}

/// One sample a row.
fn from_rows(rows: Array2<f64>) -> Tensor {
    Tensor::from_shape_fn((rows.nrows(), 1, 1, rows.ncols()), |(n, _, _, c)| rows[[n, c]])
}

/// Adds to a value's entry, which starts at zero.
pub fn accumulate(sums: &mut HashMap<Value, Tensor>, value: Value, addend: Tensor) {
    sums.entry(value).and_modify(|sum| *sum += &addend).or_insert(addend);
}
