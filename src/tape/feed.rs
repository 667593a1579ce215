//! The records that the host and a device exchange. `kernels/feed.cuh` declares the same layouts.

use bytemuck::{Pod, Zeroable};

/// How many batches the host can queue before it has to wait for the device.
pub const FEED_SLOTS: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Noise {
    Clean,
    Gaussian,
    SaltAndPepper,
}

/// One image of a batch, and how to augment it.
///
/// Input pixel (y, x) is stored pixel (top + `shift_y` + y, left + `shift_x` + x'), clamped to the stored
/// image. Top and left centre the input, rounding down. x' is x, or counts from the right when mirrored.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct Sample {
    pub image: u32,
    pub label: u32,
    pub shift_y: i16,
    pub shift_x: i16,
    /// A [`Noise`], as a number.
    pub noise: u16,
    /// 0 or 1.
    pub mirror: u16,
}

impl Sample {
    pub fn clean(image: usize, label: usize) -> Self {
        Self { image: image as u32, label: label as u32, ..Self::default() }
    }

    pub fn noise(&self) -> Noise {
        match self.noise {
            1 => Noise::Gaussian,
            2 => Noise::SaltAndPepper,
            _ => Noise::Clean,
        }
    }
}

/// The counters on the device. The update ends by adding one to `step` and to `slot`.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct StepState {
    /// The steps taken so far. It keys the random numbers.
    pub step: u32,
    /// The current batch's position among the queued samples, rates and losses.
    pub slot: u32,
    /// Zero, or one more than the first `step` with a non-finite loss or gradient. It blocks updates.
    pub failed: u32,
}

/// The optimizer's scalars for one step t, counted from 1.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
pub struct StepRates {
    /// The scheduled rate, after improved Adam's shared rate memory.
    pub rate: f32,
    /// 1 / (1 − C1^t).
    pub first_correction: f32,
    /// 1 / (1 − C2^t).
    pub second_correction: f32,
}

/// One step's loss: its weighted total, and each term before its weight.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Pod, Zeroable)]
pub struct LossTerms {
    pub total: f32,
    pub softmax: f32,
    pub center: f32,
    pub triplet: f32,
    pub penalty: f32,
    /// The samples that had both a positive and a negative in the batch.
    pub triplets: u32,
}

impl LossTerms {
    /// A step's, from those of its batches.
    pub fn mean(batches: &[Self]) -> Self {
        let mean = |term: fn(&Self) -> f32| {
            (batches.iter().map(|it| f64::from(term(it))).sum::<f64>() / batches.len() as f64) as f32
        };
        Self {
            total: mean(|it| it.total),
            softmax: mean(|it| it.softmax),
            center: mean(|it| it.center),
            triplet: mean(|it| it.triplet),
            penalty: mean(|it| it.penalty),
            triplets: batches.iter().map(|it| it.triplets).sum(),
        }
    }
}

/// What the distance terms chose for one sample: positions in the batch, or [`Mined::NONE`].
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Mined {
    /// The farthest other sample of its class.
    pub positive: u32,
    /// The nearest sample of another class.
    pub negative: u32,
    /// The sample of its class that lies farthest from the class's centre.
    pub outermost: u32,
    /// The sample of its class that lies nearest to the centre: the penalty's anchor.
    pub innermost: u32,
    /// 1 if its triplet's hinge is above zero, else 0.
    pub triplet_active: u32,
    /// 1 if it is the anchor of a class that the penalty counts, with a hinge above zero, else 0.
    pub penalty_active: u32,
}

impl Mined {
    pub const NONE: u32 = u32::MAX;
}
