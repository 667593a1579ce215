//! The training loop.

mod marking;
mod together;

use std::collections::HashSet;
use std::mem;
use std::num::NonZeroUsize;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use super::recipe::MAX_STEPS;
use super::scoring::{ClassMeans, Classifier, Marks};
use super::supply::{Conveyor, Supply};
use super::{Diverged, Epoch, Event, Recipe, Review, Step, Verified};
use crate::backend::{Device, LiveTensors, NamedTensors, NonFinite, Session, Snapshot, Team, Tensors, Tuned};
use crate::data::{Dataset, Loader, Sampler, Split, Unreadable};
use crate::files::tensor_file;
use crate::tape::{Job, LossTerms, Network, Sample, Share, Weights};
pub use together::check_ranks_agree;
use together::{own_samples, sampler};

/// How long the device works between two reports. Waiting for it this seldom costs next to nothing.
const REPORT_PERIOD: Duration = Duration::from_millis(100);
/// Before the last epoch, a class's mean is taken from this many images, which keeps scoring cheap.
const IMAGES_FOR_A_QUICK_MEAN: usize = 2;

#[derive(Clone, Debug, PartialEq)]
pub struct Outcome {
    /// All finite.
    pub weights: Weights,
    pub steps: usize,
    /// The mean over the last epoch's steps, if any step was taken.
    pub loss: Option<f64>,
    /// Top-1 on the held-out images, if there are any.
    pub accuracy: Option<f64>,
    /// The steps whose batch gave the loss's triplet term nothing to work on.
    pub steps_without_triplets: usize,
    /// The last scores of [`Trainer::verify_with`].
    pub verified: Vec<Verified>,
}

/// Scores the weights after a step.
type Verify<'a> = Box<dyn FnMut(&Weights, usize) -> Result<Vec<Verified>> + 'a>;

/// What a run adds up as it goes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Tally {
    /// Over the steps of the epoch that is under way.
    loss_sum: f64,
    steps_without_triplets: usize,
    /// Whether batch norm's statistics still hold a share of their starting constants.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    blank_statistics: bool,
}

/// Where the time of the epoch that is under way has gone. No checkpoint keeps it.
#[derive(Clone, Copy, Default)]
struct Spent {
    steps: usize,
    stepping: Duration,
    waiting: Duration,
}

/// All that it takes to go on with a run. The order of samples follows from the step.
#[derive(Clone, Debug, PartialEq)]
pub struct TrainingState<T = NamedTensors> {
    pub session: Snapshot<T>,
    pub(super) tally: Tally,
}

impl<T: Tensors> TrainingState<T> {
    /// The same, with every tensor in memory.
    pub fn copied(&self) -> Result<TrainingState> {
        Ok(TrainingState { session: self.session.copied()?, tally: self.tally })
    }
}

/// A run that has its data and its memory on the device.
pub struct Trainer<'a> {
    data: &'a Dataset,
    recipe: Recipe,
    split: Split,
    sampler: Sampler,
    session: Session,
    /// The starting weights are drawn only if nothing has taken their place by the time they are needed.
    has_weights: bool,
    steps: usize,
    /// The layer that gets the class means, where the loss does not train it.
    untrained: Option<Classifier>,
    /// How many steps the device takes in about [`REPORT_PERIOD`]. No result depends on it.
    stride: usize,
    taken: usize,
    tally: Tally,
    spent: Spent,
    /// For a streamed set.
    conveyor: Option<Conveyor>,
    /// The rest of the epoch that is under way, once its samples are drawn.
    supply: Option<Supply>,
    /// The damaged images that have been reported, which several ranks may meet.
    left_out: HashSet<Unreadable>,
    verify: Option<Verify<'a>>,
    verify_every: Option<NonZeroUsize>,
    verified: Vec<Verified>,
    /// How the last epoch ended, and the class means that scored it.
    ended: Option<(Epoch, Option<ClassMeans>)>,
}

impl<'a> Trainer<'a> {
    /// Splits the data and loads the job. Whatever can refuse a run does so here. If the device has joined other
    /// ranks, they share the steps and the scoring out, and each has to drive its trainer alike.
    pub fn new(device: &Device, network: &Network, data: &'a Dataset, recipe: &Recipe) -> Result<Self> {
        recipe.check()?;
        let classes = data.classes.len();
        ensure!(
            classes >= 2,
            "training needs at least two people, one subfolder each, and found only {:?}",
            data.classes
        );
        ensure!(
            network.classes() == classes,
            "the network has {} classes for {classes} people",
            network.classes()
        );
        tensor_file::check_room_for(&data.classes)?;
        let input = data.framing.input;
        ensure!(network.input() == Some(input), "the network does not take images of {input}");

        let mut split = Split::new(data, recipe.holdout, recipe.seed);
        let (share, sampler) = (device.team().share(recipe.batches), sampler(data, &split, recipe)?);
        let batch = sampler.batch() / share.batches;
        let steps = recipe.length.steps(sampler.steps_per_epoch());
        ensure!(steps <= MAX_STEPS, "a run has at most {MAX_STEPS} steps, not {steps}");
        let needs_means = !recipe.loss.uses_logits() && steps > 0;
        let untrained =
            needs_means.then(|| Classifier::find(network, recipe.loss.raw_features)).transpose()?;

        let conveyor = Loader::new(data, &mut split)?
            .map(|it| Conveyor::new(it, data.framing.stored, share.passes() * batch));
        let mut job = Job { share, ..recipe.job(data, batch, device.precision(recipe.precision)?) };
        if let Some((set, conveyor)) = job.images.as_mut().zip(conveyor.as_ref()) {
            set.count = conveyor.images_on_device();
        }
        let session = Session::new(device, network, &job, &[], &data.pixels)?;
        Ok(Self {
            data,
            recipe: *recipe,
            split,
            sampler,
            session,
            has_weights: false,
            steps,
            untrained,
            stride: 1,
            taken: 0,
            tally: Tally { blank_statistics: true, ..Tally::default() },
            spent: Spent::default(),
            conveyor,
            supply: None,
            left_out: HashSet::new(),
            verify: None,
            verify_every: None,
            verified: Vec::new(),
            ended: None,
        })
    }

    /// Replaces the starting weights.
    pub fn start_from(&mut self, weights: &Weights) -> Result<()> {
        ensure!(self.taken == 0, "the run has already started");
        self.tally.blank_statistics = self.session.are_statistics_blank(weights);
        self.session.set_weights(weights).map(|()| self.has_weights = true)
    }

    /// Hands `verify` the weights and the step after each epoch, and after each multiple of `every` steps. It changes
    /// no result.
    pub fn verify_with(
        &mut self,
        every: Option<NonZeroUsize>,
        verify: impl FnMut(&Weights, usize) -> Result<Vec<Verified>> + 'a,
    ) {
        self.verify = Some(Box::new(verify));
        self.verify_every = every;
    }

    /// Fails with [`NonFinite`] if the weights have overflowed.
    pub fn state(&mut self) -> Result<TrainingState> {
        self.lend()?.copied()
    }

    pub(super) fn lend(&mut self) -> Result<TrainingState<LiveTensors<'_>>> {
        self.draw_weights()?;
        Ok(TrainingState { session: self.session.lend()?, tally: self.tally })
    }

    fn draw_weights(&mut self) -> Result<()> {
        if mem::replace(&mut self.has_weights, true) {
            Ok(())
        } else {
            self.session.draw_weights(self.recipe.seed)
        }
    }

    /// Goes on from a state of the same network, data and recipe, which any device may have left.
    pub fn restore(&mut self, TrainingState { session, tally }: TrainingState<impl Tensors>) -> Result<()> {
        let taken = session.step as usize;
        ensure!(taken < self.steps, "it has taken {taken} steps, and the run has only {}", self.steps);
        ensure!(tally.steps_without_triplets <= taken, "it counts more steps than it has taken");
        self.session.restore(session)?;
        self.has_weights = true;
        (self.taken, self.tally, self.supply, self.ended) = (taken, tally, None, None);
        Ok(())
    }

    /// The kernels that it will run on, if the device tunes them.
    pub fn tuned(&self) -> Option<&Tuned> {
        self.session.tuned()
    }

    pub fn split(&self) -> &Split {
        &self.split
    }

    pub fn team(&self) -> &Team {
        self.session.team()
    }

    /// The recipe's batch size, or less for a set that is smaller than a step.
    pub fn batch(&self) -> usize {
        self.session.plan().job.batch
    }

    /// The images in a step, over all its batches.
    pub fn step_images(&self) -> usize {
        self.sampler.batch()
    }

    fn share(&self) -> Share {
        self.session.plan().job.share
    }

    pub fn steps(&self) -> usize {
        self.steps
    }

    pub fn taken(&self) -> usize {
        self.taken
    }

    pub fn epochs(&self) -> usize {
        self.steps.div_ceil(self.sampler.steps_per_epoch())
    }

    /// Trains to the end. A step that is not finite fails with [`NonFinite`], after those before it are reported.
    /// So does one that leaves weights or scores that are not finite. A loss that explodes fails with [`Diverged`].
    pub fn run(mut self, mut report: impl FnMut(Event) -> Result<()>) -> Result<Outcome> {
        self.draw_weights()?;
        self.run_to(self.steps, &mut report)?;
        let (loss, accuracy, means) = match self.ended.take() {
            Some((epoch, means)) => (Some(epoch.loss), epoch.accuracy, means),
            None => {
                self.verify(&mut report)?;
                (None, self.mark(None)?.accuracy(), None)
            }
        };
        if self.split.holdout.is_empty() && self.steps > 0 {
            // Nothing else has run the network since its last update.
            let images = self.split.train.iter().take(self.batch());
            let samples: Vec<Sample> = images.map(|&index| self.data.sample(index)).collect();
            self.score(samples, means.as_ref())?;
        }
        self.report_left_out(&mut report)?;
        let mut weights = self.session.weights()?;
        if let Some((classifier, means)) = self.untrained.zip(means) {
            classifier.overwrite(&mut weights, means);
        }
        NonFinite::check_weights(&weights, self.steps)?;
        let steps_without_triplets = self.tally.steps_without_triplets;
        Ok(Outcome {
            weights,
            steps: self.steps,
            loss,
            accuracy,
            steps_without_triplets,
            verified: self.verified,
        })
    }

    /// Like [`Self::run`], but only up to `step`.
    pub fn run_to(&mut self, step: usize, mut report: impl FnMut(Event) -> Result<()>) -> Result<()> {
        while self.taken < self.steps.min(step) {
            self.advance(step, &mut report)?;
        }
        Ok(())
    }

    /// Takes the steps of one report, but none past step `limit`, and scores the epoch if they end it.
    pub(super) fn advance(
        &mut self,
        limit: usize,
        report: &mut impl FnMut(Event) -> Result<()>,
    ) -> Result<()> {
        self.draw_weights()?;
        let (taken, epoch_steps) = (self.taken, self.sampler.steps_per_epoch());
        let own_images = self.share().passes() * self.batch();
        if taken == self.steps {
            return Ok(());
        }
        let (epoch, within) = (taken / epoch_steps + 1, taken % epoch_steps);
        let epoch_end = self.steps.min(epoch * epoch_steps);
        let due = self.verify_every.map_or(usize::MAX, |every| (taken + 1).next_multiple_of(every.get()));
        let asked = Instant::now();
        let mut supply = match self.supply.take() {
            Some(supply) => supply,
            None => {
                let mut samples = self.sampler.epoch(epoch - 1);
                samples.truncate((within + epoch_end - taken) * self.step_images());
                samples.drain(..within * self.step_images());
                Supply::new(own_samples(samples, self.share(), self.batch()), self.conveyor.as_ref())?
            }
        };
        let most = self.team().least((epoch_end.min(limit).min(due) - taken).min(self.stride))?;
        let samples = supply.take(&mut self.session, most * own_images)?.placed;
        self.spent.waiting += asked.elapsed();
        self.report_left_out(report)?;
        let rates: Vec<f64> = (taken..taken + samples.len() / own_images)
            .map(|step| self.recipe.rate_at(step, self.steps))
            .collect();
        let (losses, verdict) = self.take_steps(&mut supply, &samples, &rates)?;

        let step = |((step, rate), terms)| Step { step, epoch, rate, terms };
        let steps: Vec<Step> = (taken + 1..).zip(rates).zip(losses).map(step).collect();
        for Step { terms, .. } in &steps {
            self.taken += 1;
            self.tally.loss_sum += f64::from(terms.total);
            self.tally.steps_without_triplets +=
                usize::from(self.recipe.loss.triplet_weight > 0.0 && terms.triplets == 0);
        }
        report(Event::Steps(&steps))?;
        verdict?;
        if self.taken < epoch_end {
            self.supply = Some(supply);
            return if self.taken == due { self.verify(report) } else { Ok(()) };
        }
        drop(supply);
        self.end_epoch(epoch, within + steps.len(), report)?;
        self.verify(report)
    }

    fn verify(&mut self, report: &mut impl FnMut(Event) -> Result<()>) -> Result<()> {
        let Some(verify) = &mut self.verify else { return Ok(()) };
        self.verified = verify(&self.session.weights()?, self.taken)?;
        report(Event::Verified(&self.verified))
    }

    fn end_epoch(
        &mut self,
        epoch: usize,
        its_steps: usize,
        report: &mut impl FnMut(Event) -> Result<()>,
    ) -> Result<()> {
        let loss = mem::take(&mut self.tally.loss_sum) / its_steps as f64;
        if self.tally.blank_statistics {
            self.tally.blank_statistics = !self.session.forget_blank_statistics(self.taken)?;
        }
        let means =
            self.class_means(if epoch == self.epochs() { usize::MAX } else { IMAGES_FOR_A_QUICK_MEAN })?;
        let marks @ Marks { misnamed, embeddings, .. } = &self.mark(means.as_ref())?;
        let holdout_loss = marks.cross_entropy().filter(|_| self.recipe.loss.uses_logits());
        let ended = Epoch { epoch, steps: self.taken, loss, accuracy: marks.accuracy(), holdout_loss };
        self.ended = Some((ended, means));
        let Spent { steps, stepping, waiting } = mem::take(&mut self.spent);
        report(Event::Review(Review { misnamed, embeddings, steps, stepping, waiting }))?;
        report(Event::Epoch(ended))
    }

    /// Returns the losses of the sound steps, and the error of the step after them, if it has one.
    fn take_steps(
        &mut self,
        supply: &mut Supply,
        samples: &[Sample],
        rates: &[f64],
    ) -> Result<(Vec<LossTerms>, Result<()>)> {
        let started = Instant::now();
        self.session.launch(samples, rates)?;
        supply.send_ahead(&mut self.session)?;
        let (mut losses, mut verdict) = match self.session.finish(rates.len()) {
            Ok(losses) => (losses, Ok(())),
            Err(error) => {
                let failure: NonFinite = error.downcast()?;
                (self.session.losses(failure.step - 1 - self.taken)?, Err(failure.into()))
            }
        };
        let elapsed = started.elapsed();
        self.spent.steps += rates.len();
        self.spent.stepping += elapsed;
        let fitting = REPORT_PERIOD.div_duration_f64(elapsed) * rates.len() as f64;
        self.stride = (fitting.round() as usize).clamp(1, self.share().steps_a_queue());
        if let Some(diverged) = Diverged::find(&losses, self.taken) {
            losses.truncate(diverged.step - 1 - self.taken);
            verdict = Err(diverged.into());
        }
        Ok((losses, verdict))
    }
}
