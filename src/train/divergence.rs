//! Knowing a run that has blown up. Batch norm can keep every value of one finite.

use std::fmt;

use crate::backend::NonFinite;
use crate::tape::LossTerms;

/// Guessing costs ln(classes), which is below 15. This takes logits that are a million apart.
const MAX_SOFTMAX: f32 = 1e6;

/// The error of a step whose loss is finite, but beyond any that a network learns from.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Diverged {
    /// Counted from 1.
    pub step: usize,
    pub softmax: f32,
}

impl Diverged {
    /// The first among the losses of the steps after `taken`.
    pub(super) fn find(losses: &[LossTerms], taken: usize) -> Option<Self> {
        let mut each =
            losses.iter().zip(taken + 1..).map(|(terms, step)| Self { step, softmax: terms.softmax });
        each.find(|it| it.softmax > MAX_SOFTMAX)
    }

    /// Whether an error is this or [`NonFinite`].
    pub fn explains(error: &anyhow::Error) -> bool {
        error.is::<Self>() || error.is::<NonFinite>()
    }
}

impl fmt::Display for Diverged {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { step, softmax } = self;
        write!(f, "the softmax loss has diverged to {softmax:.1e} at step {step}: lower the learning rate")
    }
}

impl std::error::Error for Diverged {}
