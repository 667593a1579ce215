//! The loss: its settings, its instruction and its place in a plan.

use anyhow::{Result, ensure};

use super::backward::Gradients;
use super::forward::Forward;
use super::instruction::{Instruction, MoveCentres, Tensor};
use super::plan::Builder;
use super::{Buffer, CosineMargin, Element, MarginKind, Mined, Op};

/// A weighted sum of the terms in [`super::LossTerms`].
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Loss {
    pub softmax_weight: f64,
    pub center_weight: f64,
    pub triplet_weight: f64,
    pub penalty_weight: f64,
    pub margin: f64,
    pub center_rate: f64,
    /// Takes distances between the raw embeddings, not those scaled to unit length.
    pub raw_features: bool,
    /// Makes the softmax term ArcFace or CosFace.
    pub cosine_margin: Option<CosineMargin>,
}

impl Loss {
    /// An embedding is divided by its length or by this, whichever is larger.
    pub const SMALLEST_LENGTH: f64 = 1e-12;

    pub const JOINT: Self = Self {
        softmax_weight: 1.0,
        center_weight: 8.0,
        triplet_weight: 6.0,
        penalty_weight: 6.0,
        margin: 0.2,
        center_rate: 0.5,
        raw_features: false,
        cosine_margin: None,
    };
    pub const SOFTMAX: Self =
        Self { center_weight: 0.0, triplet_weight: 0.0, penalty_weight: 0.0, ..Self::JOINT };
    pub const CENTER: Self = Self { center_weight: 0.1, ..Self::SOFTMAX };
    pub const TRIPLET: Self = Self { softmax_weight: 0.0, triplet_weight: 1.0, ..Self::SOFTMAX };
    pub const ARCFACE: Self = Self::with_margin(MarginKind::ArcFace, 0.5, 64.0);
    pub const COSFACE: Self = Self::with_margin(MarginKind::CosFace, 0.4, 64.0);

    /// The softmax term alone, for a network that is [`super::Network::by_cosine`] at this scale.
    pub const fn with_margin(kind: MarginKind, size: f64, scale: f64) -> Self {
        Self { cosine_margin: Some(CosineMargin { kind, size, scale }), ..Self::SOFTMAX }
    }

    pub fn uses_logits(&self) -> bool {
        self.softmax_weight != 0.0
    }

    /// If so, all three distance terms are measured and the centres move, whatever each one's weight.
    pub fn uses_embedding(&self) -> bool {
        [self.center_weight, self.triplet_weight, self.penalty_weight] != [0.0; 3]
    }
}

/// One row a sample, and the buffer that receives the loss's gradient by it.
#[derive(Clone, Copy, Debug)]
pub struct LossInput {
    pub values: Tensor,
    pub gradient: Buffer,
}

/// The terms on distances between embeddings.
#[derive(Clone, Copy, Debug)]
pub struct Distances {
    pub embedding: LossInput,
    /// One f32 row a class, as wide as a row of the embedding. [`MoveCentres`] moves them after the loss.
    pub centres: Buffer,
    /// A byte a class: 1 once its centre has moved.
    pub moved: Buffer,
    /// Receives one [`super::Mined`] a sample.
    pub mined: Buffer,
    /// Receives one row a sample, as in [`MoveCentres::rows`].
    pub rows: Buffer,
}

/// Writes the slot's loss terms and the loss's gradients, and marks the step failed if the total is not finite.
#[derive(Clone, Copy, Debug)]
pub struct Losses {
    pub loss: Loss,
    /// The logits past this many are padding.
    pub classes: usize,
    pub logits: Option<LossInput>,
    pub distances: Option<Distances>,
}

impl Builder<'_> {
    pub(super) fn losses(
        &mut self,
        loss: Loss,
        forward: &Forward,
        gradients: &mut Gradients,
    ) -> Result<Option<Distances>> {
        let (embedding, logits, classes) =
            (self.network.embedding(), self.network.logits(), self.network.classes());
        for (name, output) in [("embedding", embedding), ("logits", logits)] {
            let shape = self.network.shape(output);
            ensure!(shape.pixels() == 1, "the network's {name} must be a vector, not a map of {shape}");
        }
        if let Some(CosineMargin { scale, .. }) = loss.cosine_margin {
            ensure!(
                self.network.cosine_scale() == Some(scale) || self.network.op(logits) == Op::Variable,
                "ArcFace and CosFace need logits that are scaled cosines, from Network::by_cosine({scale})"
            );
        }
        let mut input = |value| {
            let values = forward.tensors[&value];
            LossInput { values, gradient: self.tensor(values.shape).buffer }
        };
        let inputs =
            [loss.uses_logits().then(|| input(logits)), loss.uses_embedding().then(|| input(embedding))];
        let distances = inputs[1].map(|embedding| Distances {
            embedding,
            centres: self.storages.persistent(Element::F32, classes * embedding.values.shape.channels),
            moved: self.storages.persistent(Element::Byte, classes),
            mined: self.storages.transient(Element::Byte, self.job.batch * size_of::<Mined>()),
            rows: self.storages.transient(
                Element::F32,
                self.job.batch * (MoveCentres::HEADER + embedding.values.shape.channels),
            ),
        });
        self.emit(Instruction::Losses(Losses { loss, classes, logits: inputs[0], distances }));
        if let Some(distances) = distances {
            self.move_centres(distances, loss.center_rate);
        }
        for (value, input) in [logits, embedding].into_iter().zip(inputs) {
            if let Some(LossInput { values, gradient }) = input {
                self.accumulate(gradients, value, Tensor { buffer: gradient, ..values });
            }
        }
        Ok(distances)
    }
}
