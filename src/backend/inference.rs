//! Running a session's network as it would be saved now, with no dropout. Each call takes any number of samples.

use anyhow::{Context, Result};

use super::Session;
use crate::tape::{Phase, Sample, Score};

/// One row of each for every sample.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Inferred {
    pub embeddings: Vec<f32>,
    pub logits: Vec<f32>,
}

/// One row and one score for every sample.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Scored {
    pub embeddings: Vec<f32>,
    pub scores: Vec<Score>,
}

impl Session {
    /// The numbers in an embedding.
    pub fn embedding_width(&self) -> usize {
        self.network.shape(self.network.embedding()).elements()
    }

    /// Leaves out the classifier.
    pub fn embed(&mut self, samples: &[Sample]) -> Result<Vec<f32>> {
        self.in_batches(Phase::Embed, samples, |_, _| Ok(()))
    }

    pub fn infer(&mut self, samples: &[Sample]) -> Result<Inferred> {
        let (shape, mut logits) = (self.network.shape(self.network.logits()), Vec::new());
        let embeddings = self.in_batches(Phase::Infer, samples, |session, count| {
            let batch = session.read_tensor(session.plan.inferred[1], shape.channels)?;
            logits.extend(&batch[..count * shape.elements()]);
            Ok(())
        })?;
        Ok(Inferred { embeddings, logits })
    }

    /// Scores each sample against its label. The logits never leave the device, which holds one batch of them.
    pub fn score(&mut self, samples: &[Sample]) -> Result<Scored> {
        let buffer = self.plan.scores.context("the network's logits must be a vector")?;
        let mut scores = Vec::new();
        let embeddings = self.in_batches(Phase::Score, samples, |session, count| {
            scores.extend(&session.read::<Score>(buffer)?[..count]);
            Ok(())
        })?;
        Ok(Scored { embeddings, scores })
    }

    /// Returns the embeddings, and calls `collect` after each batch with the number of its real samples.
    fn in_batches(
        &mut self,
        phase: Phase,
        samples: &[Sample],
        mut collect: impl FnMut(&mut Self, usize) -> Result<()>,
    ) -> Result<Vec<f32>> {
        let shape = self.network.shape(self.network.embedding());
        let mut embeddings = Vec::with_capacity(samples.len() * shape.elements());
        self.run(Phase::Settle)?;
        for part in samples.chunks(self.plan.job.batch) {
            let batch: Vec<Sample> = part.iter().cycle().take(self.plan.job.batch).copied().collect();
            self.send_samples(&batch)?;
            self.run(phase)?;
            let batch = self.read_tensor(self.plan.inferred[0], shape.channels)?;
            embeddings.extend(&batch[..part.len() * shape.elements()]);
            collect(self, part.len())?;
        }
        Ok(embeddings)
    }
}
