//! Running a session's network without training it.

use anyhow::Result;

use super::Session;
use crate::tape::{Phase, Sample};

/// One row of each for every sample.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Inferred {
    pub embeddings: Vec<f32>,
    pub logits: Vec<f32>,
}

impl Session {
    /// Runs any number of samples through the network as it would be saved now, with no dropout.
    pub fn infer(&mut self, samples: &[Sample]) -> Result<Inferred> {
        let widths = [self.network.embedding(), self.network.logits()].map(|value| self.network.shape(value));
        let mut outputs = [Vec::new(), Vec::new()];
        self.run(Phase::Settle)?;
        for part in samples.chunks(self.plan.job.batch) {
            let batch: Vec<Sample> = part.iter().cycle().take(self.plan.job.batch).copied().collect();
            self.send_samples(&batch)?;
            self.run(Phase::Infer)?;
            for ((output, tensor), shape) in outputs.iter_mut().zip(self.plan.inferred).zip(widths) {
                output.extend(&self.read_tensor(tensor, shape.channels)?[..part.len() * shape.elements()]);
            }
        }
        let [embeddings, logits] = outputs;
        Ok(Inferred { embeddings, logits })
    }
}
