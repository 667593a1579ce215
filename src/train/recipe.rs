//! How a network is trained, whatever the network.

use std::f64::consts::PI;

use anyhow::{Result, ensure};
use clap::ValueEnum;
use serde::Serialize;

use crate::data::{Augment, Dataset};
use crate::tape::{
    ImageSet, Job, Loss, MAX_BATCH, MAX_BATCHES, Objective, Optimizer, OptimizerKind, Placement, Precision,
    Shape, Share,
};

pub(super) const MAX_STEPS: usize = 1_000_000_000;
/// The device holds every setting as an f32. This is far inside that range, and far past real use.
const MAX_VALUE: f64 = 1e30;

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Schedule {
    /// Falls to zero along half a cosine
    Cosine,
    /// Stays as it is
    Constant,
    /// Falls tenfold halfway, and again at three quarters
    Step,
}

impl Schedule {
    /// The share of the full rate at `step`, counted from 0, of a run of `steps`.
    pub fn factor(self, step: usize, steps: usize) -> f64 {
        let done = step as f64 / steps as f64;
        match self {
            Self::Cosine => (1.0 + (PI * done).cos()) / 2.0,
            Self::Step if done >= 0.75 => 0.01,
            Self::Step if done >= 0.5 => 0.1,
            Self::Step | Self::Constant => 1.0,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Length {
    Epochs(usize),
    Steps(usize),
    /// The fewest whole epochs that reach both counts. A small set needs more epochs than a large one.
    AtLeast {
        epochs: usize,
        steps: usize,
    },
}

impl Length {
    pub fn steps(self, steps_per_epoch: usize) -> usize {
        match self {
            Self::Epochs(epochs) => epochs.saturating_mul(steps_per_epoch),
            Self::Steps(steps) => steps,
            Self::AtLeast { epochs, steps } => {
                epochs.max(steps.div_ceil(steps_per_epoch)).saturating_mul(steps_per_epoch)
            }
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Recipe {
    pub loss: Loss,
    pub optimizer: Optimizer,
    pub rate: f64,
    pub schedule: Schedule,
    /// The steps over which the rate rises to the scheduled one.
    pub warmup: usize,
    pub length: Length,
    pub batch: usize,
    /// In a step, over all ranks.
    pub batches: usize,
    pub augment: Augment,
    pub noise_sigma: f64,
    pub noise_fraction: f64,
    /// How many of each person's images are scored and not trained on.
    pub holdout: usize,
    pub seed: u64,
    /// `None` for the device's default.
    pub precision: Option<Precision>,
}

impl Default for Recipe {
    /// The recipe of the ResNets.
    fn default() -> Self {
        let ImageSet { noise_sigma, noise_fraction, .. } = ImageSet::new(0, Shape::new(0, 0, 0));
        Self {
            // At the paper's 8 and 6, the embeddings of a hard set fall into one point for hundreds of steps.
            loss: Loss { center_weight: 1.0, triplet_weight: 1.0, penalty_weight: 1.0, ..Loss::JOINT },
            optimizer: Optimizer::new(OptimizerKind::Adam),
            rate: 4e-4,
            schedule: Schedule::Cosine,
            warmup: 0,
            length: Length::AtLeast {
                epochs: Self::USUAL_EPOCHS as usize,
                steps: Self::USUAL_MIN_STEPS as usize,
            },
            batch: 20,
            batches: 1,
            augment: Augment { noise: false, crop: true, mirror: true },
            noise_sigma,
            noise_fraction,
            holdout: 1,
            seed: 0,
            precision: None,
        }
    }
}

/// The values that a real-valued setting may take.
#[derive(Clone, Copy)]
pub(super) enum Range {
    Positive,
    NotNegative,
    Fraction,
    BelowOne,
}

impl Range {
    pub fn check(self, flag: &str, value: f64) -> Result<()> {
        let (holds, words) = match self {
            Self::Positive => ((MAX_VALUE.recip()..=MAX_VALUE).contains(&value), "above 0 (1e-30 to 1e30)"),
            Self::NotNegative => ((0.0..=MAX_VALUE).contains(&value), "0 or more (up to 1e30)"),
            Self::Fraction => ((0.0..=1.0).contains(&value), "from 0 to 1"),
            Self::BelowOne => (value >= 0.0 && (value as f32) < 1.0, "at least 0 and below 1"),
        };
        ensure!(holds, "--{flag} must be {words}, not {value:?}");
        Ok(())
    }
}

impl Recipe {
    pub(super) const USUAL_EPOCHS: u32 = 20;
    pub(super) const USUAL_MIN_STEPS: u32 = 400;

    /// Names, by its flag, the first value that is out of range.
    pub fn check(&self) -> Result<()> {
        let Self { loss, optimizer, .. } = self;
        let values = [
            (Range::NotNegative, "lr", self.rate),
            (Range::NotNegative, "center-weight", loss.center_weight),
            (Range::NotNegative, "triplet-weight", loss.triplet_weight),
            (Range::NotNegative, "margin", loss.margin),
            (Range::Fraction, "center-rate", loss.center_rate),
            (Range::Positive, "delta", optimizer.delta),
            (Range::BelowOne, "momentum", optimizer.momentum),
            (Range::NotNegative, "weight-decay", optimizer.weight_decay),
            (Range::Positive, "clip", optimizer.clip.unwrap_or(1.0)),
            (Range::Fraction, "noise-sigma", self.noise_sigma),
            (Range::Fraction, "noise-fraction", self.noise_fraction),
        ];
        let decay_rates = optimizer.decay_rates.map(|rate| (Range::BelowOne, "decay-rates", rate));
        values
            .into_iter()
            .chain(decay_rates)
            .chain(loss.cosine_margin.map(|margin| (Range::Fraction, "margin", margin.size)))
            .try_for_each(|(range, flag, value)| range.check(flag, value))?;

        let batch = self.batch;
        ensure!((1..=MAX_BATCH).contains(&batch), "--batch-size must be from 1 to {MAX_BATCH}, not {batch}");
        ensure!(
            (1..=MAX_BATCHES).contains(&self.batches),
            "--accumulate times the number of GPUs must be from 1 to {MAX_BATCHES}, not {}",
            self.batches
        );
        let (flag, count) = match self.length {
            Length::Epochs(count) => ("epochs", count),
            Length::Steps(count) => ("steps", count),
            Length::AtLeast { epochs, steps } if epochs > steps => ("epochs", epochs),
            Length::AtLeast { steps, .. } => ("min-steps", steps),
        };
        ensure!(count <= MAX_STEPS, "--{flag} must be at most {MAX_STEPS}, not {count}");
        Ok(())
    }

    /// The rate at `step`, counted from 0, of a run of `steps`.
    pub fn rate_at(&self, step: usize, steps: usize) -> f64 {
        let warmth = if step < self.warmup { (step + 1) as f64 / self.warmup as f64 } else { 1.0 };
        self.rate * self.schedule.factor(step, steps) * warmth
    }

    pub(super) fn job(&self, data: &Dataset, batch: usize, precision: Precision) -> Job {
        Job {
            batch,
            precision,
            objective: Objective::Loss(self.loss),
            optimizer: self.optimizer,
            images: Some(self.image_set(data)),
            seed: self.seed,
            placement: Placement::Arena,
            share: Share::WHOLE,
        }
    }

    pub(super) fn image_set(&self, data: &Dataset) -> ImageSet {
        let Self { noise_sigma, noise_fraction, .. } = *self;
        ImageSet { count: data.labels.len(), stored: data.framing.stored, noise_sigma, noise_fraction }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_small_set_gets_more_whole_epochs() {
        let steps = [6, 40, 41, 107].map(|each| Length::AtLeast { epochs: 10, steps: 400 }.steps(each));
        assert_eq!(steps, [402, 400, 410, 1070]);
    }

    #[test]
    fn warming_up_multiplies_the_schedule() {
        let recipe = Recipe { rate: 8.0, schedule: Schedule::Step, warmup: 4, ..Recipe::default() };
        assert!((0..6).map(|step| recipe.rate_at(step, 6)).eq([2.0, 4.0, 6.0, 0.8, 0.8, 0.08]));
    }

    #[test]
    fn the_schedules_follow_their_formulas() {
        let factors = |schedule: Schedule, steps| (0..steps).map(move |step| schedule.factor(step, steps));
        assert!(factors(Schedule::Constant, 3).eq([1.0; 3]));
        assert!(factors(Schedule::Step, 8).eq([1.0, 1.0, 1.0, 1.0, 0.1, 0.1, 0.01, 0.01]));
        assert!(factors(Schedule::Step, 5).eq([1.0, 1.0, 1.0, 0.1, 0.01]));
        for (factor, expected) in factors(Schedule::Cosine, 3).zip([1.0, 0.75, 0.25]) {
            assert!((factor - expected).abs() < 1e-15, "{factor}");
        }
    }
}
