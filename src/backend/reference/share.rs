//! A step of several batches.

use ndarray::{Axis, concatenate};

use super::{Centres, Outcome, Reference, rows};
use crate::backend::Choices;
use crate::tape::{Loss, Objective, Sample};

/// What the batches of a step come to. Each meets the weights, statistics and centres of the step's start.
pub struct Combined {
    pub batches: Vec<Outcome>,
    /// The means over the batches of what [`Outcome`] has.
    pub gradients: Vec<Vec<f64>>,
    pub statistics: Vec<(usize, Vec<f64>)>,
    /// Moved once, by all the samples.
    pub centres: Centres,
}

impl Reference {
    /// Like [`Self::differentiate`], for all of a step's samples. `choices` has those of each batch, or none.
    pub fn differentiate_batches(&mut self, samples: &[Sample], choices: &[Choices]) -> Combined {
        let mut batches = Vec::new();
        for (batch, own) in samples.chunks(self.job.batch).enumerate() {
            self.first_sample = batch * self.job.batch;
            batches.push(self.differentiate(own, choices.get(batch)));
        }
        self.first_sample = 0;

        let mean = |of: &dyn Fn(&Outcome) -> &[f64]| {
            let sum = |element: usize| batches.iter().map(|batch| of(batch)[element]).sum::<f64>();
            (0..of(&batches[0]).len()).map(|element| sum(element) / batches.len() as f64).collect()
        };
        let gradients = (0..self.weights.len()).map(|at| mean(&|it| &it.gradients[at])).collect();
        let statistics = batches[0].statistics.iter().enumerate();
        let statistics = statistics.map(|(at, own)| (own.0, mean(&|it| &it.statistics[at].1))).collect();
        Combined { centres: self.moved_centres(&batches, samples), batches, gradients, statistics }
    }

    fn moved_centres(&self, batches: &[Outcome], samples: &[Sample]) -> Centres {
        let Objective::Loss(loss) = self.job.objective else { return self.centres.clone() };
        let each: Vec<_> = batches.iter().map(|it| rows(&it.values[&self.network.embedding()])).collect();
        let all = concatenate(Axis(0), &each).expect("the batches have one shape");
        let labels: Vec<usize> = samples.iter().map(|sample| sample.label as usize).collect();
        let distances = Loss { softmax_weight: 0.0, cosine_margin: None, ..loss };
        super::loss::evaluate(&distances, all.view(), all.view(), &labels, &self.centres, None).centres
    }
}
