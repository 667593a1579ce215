//! A classifier that compares directions, the margins that train one, and the scoring of any classifier.

use std::f64::consts::PI;

use bytemuck::{Pod, Zeroable};

use super::instruction::{Instruction, Tensor};
use super::plan::{Builder, WeightSet};
use super::{Buffer, Element, Op, ParameterId, Value};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MarginKind {
    /// cos(θ + m), and from θ = π − m on, where that would rise again, cos θ − m · sin m.
    ArcFace,
    /// cos θ − m.
    CosFace,
}

/// Lowers the logit of each sample's own class before the cross-entropy. The logits are `scale` · cos θ, as
/// [`super::Network::by_cosine`] makes them.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct CosineMargin {
    pub kind: MarginKind,
    pub size: f64,
    pub scale: f64,
}

impl CosineMargin {
    /// The floor under 1 − cos² θ. Without it the derivative of sin θ is infinite at θ = 0.
    pub const SMALLEST_SQUARED_SINE: f64 = 1e-12;

    /// Above this cosine the angle is widened.
    pub fn threshold(&self) -> f64 {
        match self.kind {
            MarginKind::ArcFace => (PI - self.size).cos(),
            MarginKind::CosFace => f64::INFINITY,
        }
    }

    /// What a cosine loses where the angle is not widened.
    pub fn shift(&self) -> f64 {
        match self.kind {
            MarginKind::ArcFace => self.size * self.size.sin(),
            MarginKind::CosFace => self.size,
        }
    }
}

/// Rows, and the length that they are brought to, as in [`Op::Rescale`].
#[derive(Clone, Copy, Debug)]
pub struct Rows {
    pub values: Buffer,
    pub width: usize,
    /// They are f32 filters in the order of [`super::ParameterLayout`], and not a tensor.
    pub are_filters: bool,
    pub length: f64,
}

#[derive(Clone, Copy, Debug)]
pub struct Rescale {
    pub input: Rows,
    /// In the job's precision.
    pub output: Buffer,
}

/// All its buffers have the input's type.
#[derive(Clone, Copy, Debug)]
pub struct RescaleGradient {
    pub input: Rows,
    /// `None` where `input_gradient` holds it at first.
    pub output_gradient: Option<Buffer>,
    pub input_gradient: Buffer,
}

/// How a classifier did on one sample, without any margin.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
pub struct Score {
    /// The class with the highest logit. A tie goes to the first.
    pub named: u32,
    /// Not finite if any logit is not.
    pub cross_entropy: f32,
}

/// Reduces each of the current slot's samples to a [`Score`].
#[derive(Clone, Copy, Debug)]
pub struct Scoring {
    pub logits: Tensor,
    /// The logits past this many are padding.
    pub classes: usize,
    pub scores: Buffer,
}

impl Builder<'_> {
    /// For a linear layer with unit rows: the instruction that makes its filters from `weights`.
    pub(super) fn unit_filters(&mut self, layer: Value, weights: WeightSet) -> Option<Rescale> {
        let Op::Linear { weight, unit_rows: true, .. } = self.network.op(layer) else { return None };
        let input = self.filter_rows(weights.exact, weight);
        let (storages, element) = (&mut self.storages, self.job.precision.element());
        let output =
            self.unit.entry(weight).or_insert_with(|| storages.persistent(element, input.values.len));
        Some(Rescale { input, output: *output })
    }

    fn filter_rows(&self, flat: Buffer, weight: ParameterId) -> Rows {
        let values = self.part(flat, weight);
        let width = values.len / self.layouts.of(weight).padded_filters();
        Rows { values, width, are_filters: true, length: 1.0 }
    }

    /// `None` where the logits are a map.
    pub(super) fn scoring(&mut self, logits: Tensor) -> Option<Buffer> {
        (logits.shape.pixels() == 1).then(|| {
            let scores = self.storages.persistent(Element::Byte, self.job.batch * size_of::<Score>());
            self.emit(Instruction::Scoring(Scoring { logits, classes: self.network.classes(), scores }));
            scores
        })
    }
}
