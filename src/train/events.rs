//! What a run reports as it goes.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::data::Unreadable;
use crate::tape::LossTerms;

/// One step that was taken. Steps and epochs are counted from 1.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Step {
    pub step: usize,
    pub epoch: usize,
    /// The scheduled rate.
    pub rate: f64,
    pub terms: LossTerms,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Epoch {
    pub epoch: usize,
    /// The steps of the run so far.
    pub steps: usize,
    /// The mean over this epoch's steps.
    pub loss: f64,
    /// Top-1 on the held-out images, if there are any.
    pub accuracy: Option<f64>,
    /// Their mean cross-entropy, which compares with the softmax term. `None` too if the loss has no such term.
    pub holdout_loss: Option<f64>,
}

/// A held-out image that was taken for someone else.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Misnamed {
    /// Its position in the set.
    pub image: usize,
    /// The class that it was given.
    pub named: usize,
}

/// A closer look at an epoch. The steps and times leave out what came before the run was resumed.
#[derive(Clone, Copy, Debug)]
pub struct Review<'a> {
    pub misnamed: &'a [Misnamed],
    /// A raw row for each held-out image, in the order of the split. Empty if they would take over 16 MiB.
    pub embeddings: &'a [f32],
    pub steps: usize,
    /// The time that the device took for those steps.
    pub stepping: Duration,
    /// The time that it stood idle until their samples were ready.
    pub waiting: Duration,
}

/// The score on one file of pairs.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Verified {
    pub step: usize,
    pub set: String,
    /// The mean over the folds, and their deviation.
    pub accuracy: f64,
    pub deviation: f64,
    /// Those that had both their images.
    pub pairs: usize,
}

#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Event<'a> {
    /// The steps since the last event. How many come together depends on the device's speed.
    Steps(&'a [Step]),
    /// Comes just before each [`Event::Epoch`].
    Review(Review<'a>),
    /// The end of an epoch, or of the part of one that ends the run.
    Epoch(Epoch),
    /// Images of a streamed set that have turned out to be damaged, or copies of held-out ones.
    LeftOut(&'a [Unreadable]),
    Verified(&'a [Verified]),
}
