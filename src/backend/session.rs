//! A network in training on a device, as the host sees it.

use std::sync::Arc;
use std::time::Duration;
use std::{fmt, iter};

use anyhow::{Context, Result, ensure};
use bytemuck::Pod;
use half::bf16;
use half::slice::HalfFloatSliceExt;

use super::{Device, Executor, Team, Tuned};
use crate::tape::instruction::Tensor;
use crate::tape::{
    Buffer, Element, FEED_SLOTS, Job, LossTerms, Network, OptimizerKind, Phase, Plan, RateMemory, Sample,
    StepRates, StepState, Weights,
};

/// The error of a step whose loss or gradient was not finite. That step and later ones changed no weight.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct NonFinite {
    /// Counted from 1.
    pub step: usize,
}

impl NonFinite {
    /// The device checks losses and gradients, but an update or a running statistic can overflow too.
    pub(crate) fn check_weights(weights: &Weights, step: usize) -> Result<()> {
        let is_finite = |values: &Vec<f32>| values.iter().fold(true, |all, value| all & value.is_finite());
        if weights.iter().all(is_finite) {
            Ok(())
        } else {
            Err(Self { step }).context("the weights have overflowed")
        }
    }
}

impl fmt::Display for NonFinite {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "a value is not finite at step {}: lower the learning rate", self.step)
    }
}

impl std::error::Error for NonFinite {}

pub struct Session {
    pub(super) network: Network,
    pub(super) plan: Arc<Plan>,
    executor: Box<dyn Executor>,
    tuned: Option<Tuned>,
    team: Team,
    /// Improved Adam's shared rate memory. It depends on the rates alone, so the host keeps it.
    pub(super) remembered_rate: f64,
}

impl Session {
    /// `images` holds the job's image set, one image after another, each row by row, or is empty if they come later.
    pub fn new(
        device: &Device,
        network: &Network,
        job: &Job,
        weights: &[Vec<f32>],
        images: &[u8],
    ) -> Result<Self> {
        let plan = Arc::new(Plan::new(network, job, device.target())?);
        ensure!(
            images.is_empty() || images.len() == plan.images.len,
            "{} bytes of images were planned, not {}",
            plan.images.len,
            images.len()
        );
        let (executor, tuned) = device.load(Arc::clone(&plan))?;
        let team = Team::sharing(device.gpu(), job.share);
        let mut session = Self {
            network: network.clone(),
            plan: Arc::clone(&plan),
            executor,
            tuned,
            team,
            remembered_rate: 0.0,
        };
        if !weights.is_empty() {
            session.set_weights(weights)?;
        }
        session.write(plan.images, images)?;
        Ok(session)
    }

    /// Replaces the first of the job's images.
    pub fn set_images(&mut self, images: &[u8]) -> Result<()> {
        ensure!(images.len() <= self.plan.images.len, "there are more images than were planned");
        self.write(self.plan.images, images)
    }

    /// Replaces the job's images from number `first` on, while launched steps that use none of them go on.
    pub(crate) fn send_images(&mut self, first: usize, images: &[u8]) -> Result<()> {
        let start = first * self.plan.job.images.map_or(0, |set| set.stored.elements());
        ensure!(start + images.len() <= self.plan.images.len, "there are more images than were planned");
        self.executor.send(self.plan.images.slice(start..start + images.len()), images)
    }

    pub fn plan(&self) -> &Plan {
        &self.plan
    }

    /// The kernels that it runs on, if the device tunes them.
    pub fn tuned(&self) -> Option<&Tuned> {
        self.tuned.as_ref()
    }

    /// All that it holds on the device, from start to end: the plan's allocations and the executor's own.
    pub fn memory_bytes(&self) -> usize {
        self.plan.allocations().iter().map(|it| it.bytes).sum::<usize>() + self.executor.scratch_bytes()
    }

    /// The ranks that share its steps. They have to make and drive their sessions alike.
    pub fn team(&self) -> &Team {
        &self.team
    }

    /// Takes one step for each scheduled rate, and waits only at the end. `samples` has a batch for each of this
    /// rank's passes. At most [`FEED_SLOTS`] passes, or one step, fit in a call. Fails with [`NonFinite`] if a step did.
    pub fn train(&mut self, samples: &[Sample], rates: &[f64]) -> Result<Vec<LossTerms>> {
        self.launch(samples, rates)?;
        self.finish(rates.len())
    }

    /// The first half of [`Self::train`]. On a GPU it returns while the steps run.
    pub fn launch(&mut self, samples: &[Sample], rates: &[f64]) -> Result<()> {
        self.queue(samples, rates)?;
        let step = iter::repeat_n(Phase::Pass, self.plan.job.share.passes() - 1).chain([Phase::Step]);
        rates.iter().flat_map(|_| step.clone()).try_for_each(|phase| self.run(phase))
    }

    /// Waits for the `steps` that were launched.
    pub fn finish(&mut self, steps: usize) -> Result<Vec<LossTerms>> {
        match self.state()?.failed {
            0 => self.losses(steps),
            step => Err(NonFinite { step: step as usize }.into()),
        }
    }

    /// Sends the samples and rates of the next steps, for a caller that runs or times the phases itself.
    pub fn queue(&mut self, samples: &[Sample], rates: &[f64]) -> Result<()> {
        ensure!(self.plan.job.trains(), "a job for inference takes no steps");
        let (most, passes) = (self.plan.job.share.steps_a_queue(), self.plan.job.share.passes());
        ensure!(rates.len() <= most, "at most {most} steps can be queued");
        ensure!(
            samples.len() == rates.len() * passes * self.plan.job.batch,
            "each pass needs one whole batch"
        );
        let taken = self.send_samples(samples)?.step;
        let rates: Vec<_> = (taken + 1..)
            .zip(rates)
            .flat_map(|(step, &rate)| iter::repeat_n(self.step_rates(step, rate), passes))
            .collect();
        self.write(self.plan.feed.rates, &rates)
    }

    pub fn run(&mut self, phase: Phase) -> Result<()> {
        self.executor.run(phase)
    }

    /// Runs the phases back to back, and returns the time that the device spent on each.
    pub fn time(&mut self, phases: &[Phase]) -> Result<Vec<Duration>> {
        self.check_slots(phases)?;
        self.executor.time(phases)
    }

    /// Runs the phase once, and returns the time that the device spent on each instruction of its
    /// [`Plan::span`]. No two overlap, so their sum can exceed the time of the phase.
    pub fn time_each(&mut self, phase: Phase) -> Result<Vec<Duration>> {
        self.check_slots(&[phase])?;
        self.executor.time_each(phase)
    }

    fn check_slots(&mut self, phases: &[Phase]) -> Result<()> {
        let steps =
            phases.iter().filter(|phase| matches!(phase, Phase::Update | Phase::Step | Phase::Pass)).count();
        ensure!(
            self.state()?.slot as usize + steps <= FEED_SLOTS,
            "at most {FEED_SLOTS} steps follow one queue"
        );
        Ok(())
    }

    /// The losses of the first `steps` queued steps, over the batches of all ranks.
    pub fn losses(&mut self, steps: usize) -> Result<Vec<LossTerms>> {
        let (batches, passes) = (self.plan.job.share.batches, self.plan.job.share.passes());
        let own = self.read(self.plan.feed.losses.slice(0..steps * passes * size_of::<LossTerms>()))?;
        let all: Vec<LossTerms> = self.team.gather(&own)?;
        let mean = |step: usize| {
            let of_batch = |batch: usize| all[batch / passes * own.len() + step * passes + batch % passes];
            LossTerms::mean(&(0..batches).map(of_batch).collect::<Vec<_>>())
        };
        Ok((0..steps).map(mean).collect())
    }

    pub fn state(&mut self) -> Result<StepState> {
        Ok(self.read(self.plan.feed.state)?[0])
    }

    /// Returns the device's counters, with the slot back at the first of the samples.
    pub(super) fn send_samples(&mut self, samples: &[Sample]) -> Result<StepState> {
        let (images, classes) =
            (self.plan.job.images.map_or(usize::MAX, |set| set.count), self.network.classes());
        for sample in samples {
            ensure!((sample.image as usize) < images, "a sample names image {} of {images}", sample.image);
            ensure!((sample.label as usize) < classes, "a sample names class {} of {classes}", sample.label);
        }
        let state = StepState { slot: 0, ..self.state()? };
        self.write(self.plan.feed.state, &[state])?;
        self.write(self.plan.feed.samples, samples)?;
        Ok(state)
    }

    fn step_rates(&mut self, step: u32, mut rate: f64) -> StepRates {
        let optimizer = self.plan.job.optimizer;
        let [first, second, memory] = optimizer.decay_rates;
        if optimizer.kind == OptimizerKind::ImprovedAdam && optimizer.rate_memory == RateMemory::Shared {
            self.remembered_rate = memory * self.remembered_rate + (1.0 - memory) * rate;
            rate = rate.min(self.remembered_rate);
        }
        let correction = |decay: f64| (1.0 - decay.powf(step.into())).recip() as f32;
        StepRates {
            rate: rate as f32,
            first_correction: correction(first),
            second_correction: correction(second),
        }
    }

    /// Reads the first `channels` of each pixel, which leaves out the padding.
    pub(super) fn read_tensor(&mut self, tensor: Tensor, channels: usize) -> Result<Vec<f32>> {
        let values = self.read_floats(tensor.buffer)?;
        Ok(values.chunks(tensor.shape.channels).flat_map(|pixel| &pixel[..channels]).copied().collect())
    }

    /// Writes `channels` to each pixel, and zeros to its padding.
    pub(super) fn write_tensor(&mut self, tensor: Tensor, channels: usize, values: &[f32]) -> Result<()> {
        let mut padded = vec![0.0; tensor.buffer.len];
        for (pixel, values) in padded.chunks_mut(tensor.shape.channels).zip(values.chunks(channels)) {
            pixel[..channels].copy_from_slice(values);
        }
        self.write_floats(tensor.buffer, &padded)
    }

    pub(super) fn read_floats(&mut self, buffer: Buffer) -> Result<Vec<f32>> {
        match buffer.element {
            Element::Bf16 => Ok(self.read::<bf16>(buffer)?.to_f32_vec()),
            _ => self.read(buffer),
        }
    }

    pub(super) fn write_floats(&mut self, buffer: Buffer, values: &[f32]) -> Result<()> {
        match buffer.element {
            Element::Bf16 => {
                self.write(buffer, &values.iter().map(|&value| bf16::from_f32(value)).collect::<Vec<_>>())
            }
            _ => self.write(buffer, values),
        }
    }

    pub(super) fn read<T: Pod>(&mut self, buffer: Buffer) -> Result<Vec<T>> {
        let mut values = bytemuck::zeroed_vec(buffer.bytes() / size_of::<T>());
        if !values.is_empty() {
            self.executor.read(buffer, bytemuck::cast_slice_mut(&mut values))?;
        }
        Ok(values)
    }

    /// Writes to the start of the buffer.
    pub(super) fn write<T: Pod>(&mut self, buffer: Buffer, values: &[T]) -> Result<()> {
        if values.is_empty() {
            return Ok(());
        }
        let covered = buffer.slice(0..size_of_val(values) / buffer.element.bytes());
        self.executor.write(covered, bytemuck::cast_slice(values))
    }
}
