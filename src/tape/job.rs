//! Everything beside the network that a plan depends on.

use std::fmt;

use clap::ValueEnum;
use serde::{Deserialize, Serialize};

use super::{Element, Loss, Placement, Shape, Share};

/// The type of activations and of the weights that multiply them. Sums and master weights are always f32.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Precision {
    Bf16,
    F32,
}

impl Precision {
    pub fn element(self) -> Element {
        match self {
            Precision::Bf16 => Element::Bf16,
            Precision::F32 => Element::F32,
        }
    }
}

impl fmt::Display for Precision {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Precision::Bf16 => "bf16",
            Precision::F32 => "f32",
        })
    }
}

/// Where the backward pass starts.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Objective {
    Loss(Loss),
    /// The caller sets the gradient of the logits, which may then have any shape.
    GivenGradient,
    /// Nowhere: the plan only settles and infers, and holds no gradient and no optimizer.
    Inference,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum OptimizerKind {
    ImprovedAdam,
    Adam,
    Sgd,
}

/// What improved Adam's memory factor smooths.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum RateMemory {
    /// The one scheduled rate, which makes it a warm-up
    Shared,
    /// Each weight's own adaptive rate
    PerWeight,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Optimizer {
    pub kind: OptimizerKind,
    /// Of the mean gradient, the mean squared gradient and the rate memory. Adam takes the first two.
    pub decay_rates: [f64; 3],
    /// Added under improved Adam's root, and outside Adam's.
    pub delta: f64,
    /// Improved Adam's look-ahead, or SGD's momentum.
    pub momentum: f64,
    pub rate_memory: RateMemory,
    pub weight_decay: f64,
    /// A gradient with a larger L2 norm, over all weights and before their decay, is scaled down to this.
    pub clip: Option<f64>,
}

impl Optimizer {
    /// Added to the norm that [`Self::clip`] is divided by, as in PyTorch.
    pub const CLIP_EPSILON: f64 = 1e-6;

    pub fn new(kind: OptimizerKind) -> Self {
        Self {
            kind,
            decay_rates: [0.9, 0.999, 0.9],
            delta: 1e-8,
            momentum: if kind == OptimizerKind::Sgd { 0.9 } else { 0.5 },
            rate_memory: RateMemory::Shared,
            weight_decay: 0.0,
            clip: None,
        }
    }
}

/// The images that stay on the device, as bytes, and the strength of the noise that is put on them.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ImageSet {
    pub count: usize,
    /// At least as large as the network's input, which is cut from its centre.
    pub stored: Shape,
    pub noise_sigma: f64,
    pub noise_fraction: f64,
}

impl ImageSet {
    pub fn new(count: usize, stored: Shape) -> Self {
        Self { count, stored, noise_sigma: 0.05, noise_fraction: 0.02 }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Job {
    pub batch: usize,
    pub precision: Precision,
    pub objective: Objective,
    pub optimizer: Optimizer,
    /// `None` for a network that takes no image.
    pub images: Option<ImageSet>,
    pub seed: u64,
    pub placement: Placement,
    pub share: Share,
}

impl Job {
    pub fn trains(&self) -> bool {
        self.objective != Objective::Inference
    }
}
