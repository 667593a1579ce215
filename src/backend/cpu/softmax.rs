//! The cross-entropy of rows of logits, with its gradient or with the best class. Exponentials are taken in f64.

use std::f64::consts::LOG2_E;

use rayon::prelude::*;

use super::memory::Frame;
use super::vector::{LANES, Lanes, groups, lanewise, load, vectorised};
use crate::tape::instruction::{LossInput, Scoring};
use crate::tape::{CosineMargin, Loss, Sample, Score};

/// e^x for x ≤ 0, within a few roundings. Unlike the standard library's, it compiles to vector instructions.
#[inline(always)]
fn exp(x: f64) -> f64 {
    /// Adding it rounds to a whole number, which is left in the last bits.
    const ROUNDER: f64 = (3_u64 << 51) as f64;
    /// ln 2 in two parts, of which the first has exact multiples.
    const LN_2: [f64; 2] = [0.693_147_180_369_123_8, 1.908_214_929_270_587_7e-10];
    const TAYLOR: [f64; 13] = {
        let (mut terms, mut power) = ([1.0; _], 1);
        while power < terms.len() {
            (terms[power], power) = (terms[power - 1] / power as f64, power + 1);
        }
        terms
    };
    let x = if x < -700.0 { -700.0 } else { x };
    let rounded = x * LOG2_E + ROUNDER;
    let doublings = rounded - ROUNDER;
    let rest = x - doublings * LN_2[0] - doublings * LN_2[1];
    // Four terms at a time, which makes the chain of dependent operations short.
    let square = rest * rest;
    let mut sum = TAYLOR[12];
    for at in [8, 4, 0] {
        let four = TAYLOR[at] + TAYLOR[at + 1] * rest + (TAYLOR[at + 2] + TAYLOR[at + 3] * rest) * square;
        sum = four + sum * (square * square);
    }
    sum * f64::from_bits(rounded.to_bits().wrapping_add(1023) << 52)
}

/// All that the cross-entropy needs to know of some logits.
#[derive(Clone, Copy, Debug)]
pub struct Summary {
    largest: f32,
    /// Of exp(logit − largest). NaN if a logit is not finite.
    sum: f64,
}

impl Summary {
    pub fn of(logits: &[f32]) -> Self {
        let rest = &logits[logits.len() / LANES * LANES..];
        vectorised!({
            let mut tops = [f32::NEG_INFINITY; LANES];
            for at in groups(logits.len()) {
                let run: Lanes = load(logits, at);
                tops = lanewise(|lane| if run[lane] > tops[lane] { run[lane] } else { tops[lane] });
            }
            let largest = tops.iter().chain(rest).copied().fold(f32::NEG_INFINITY, f32::max);
            // A loop over fewer is not wholly vectorised.
            let mut sums = [0.0; 16 * LANES];
            for run in logits.chunks(sums.len()) {
                for (sum, &logit) in sums.iter_mut().zip(run) {
                    *sum += weight(logit, largest);
                }
            }
            Self { largest, sum: sums.iter().sum() }
        })
    }

    fn cross_entropy(self, logit: f32) -> f64 {
        self.sum.ln() - (f64::from(logit) - f64::from(self.largest))
    }
}

/// The product turns an infinity into NaN.
#[inline(always)]
fn weight(logit: f32, largest: f32) -> f64 {
    exp(f64::from(logit) - f64::from(largest)) + f64::from(logit * 0.0)
}

/// A sample's logits for a run of classes, on their way to a [`Score`].
#[derive(Clone, Copy, Debug)]
pub struct PartialScore {
    summary: Summary,
    best: usize,
    /// The logit of the sample's own class, if that is among them.
    own: Option<f32>,
}

impl PartialScore {
    /// The first of the `logits` is that of class `first`.
    pub fn new(logits: &[f32], first: usize, sample: &Sample) -> Self {
        let summary = Summary::of(logits);
        let best = first + logits.iter().position(|&logit| logit == summary.largest).unwrap_or(0);
        let own = (sample.label as usize).checked_sub(first).and_then(|at| logits.get(at).copied());
        Self { summary, best, own }
    }

    pub fn join(self, later: Self) -> Self {
        let Self { summary: Summary { largest, .. }, best, .. } =
            if later.summary.largest > self.summary.largest { later } else { self };
        let sum = [self, later].map(|it| it.summary.sum * weight(it.summary.largest, largest)).iter().sum();
        Self { summary: Summary { largest, sum }, best, own: self.own.or(later.own) }
    }

    pub fn score(self) -> Score {
        let cross_entropy = self.summary.cross_entropy(self.own.unwrap_or(f32::NAN)) as f32;
        Score { named: self.best as u32, cross_entropy }
    }
}

pub fn score(it: &Scoring, frame: &Frame) {
    let rows = frame.read::<f32>(it.logits.buffer).par_chunks(it.logits.shape.channels);
    let (samples, scores) = (frame.samples(*frame.state()), frame.write::<Score>(it.scores));
    (rows, samples, scores).into_par_iter().for_each(|(row, sample, score)| {
        *score = PartialScore::new(&row[..it.classes], 0, sample).score();
    });
}

/// Writes the gradient and returns the mean. `space` has room for a number a sample.
pub fn cross_entropy(
    loss: &Loss,
    logits: LossInput,
    classes: usize,
    samples: &[Sample],
    frame: &Frame,
    space: &mut [f64],
) -> f64 {
    let (width, batch) = (logits.values.shape.channels, samples.len() as f64);
    let rows = frame.read::<f32>(logits.values.buffer).par_chunks(width);
    let gradients = frame.write::<f32>(logits.gradient).par_chunks_mut(width);
    let (entropies, share) = (&mut space[..samples.len()], loss.softmax_weight / batch);
    (rows, gradients, samples, &mut *entropies).into_par_iter().for_each(
        |(row, gradient, sample, entropy)| {
            let (label, (values, padding)) = (sample.label as usize, gradient.split_at_mut(classes));
            let (target, slope) = loss.cosine_margin.map_or((row[label], 1.0), |it| lowered(it, row[label]));
            values.copy_from_slice(&row[..classes]);
            values[label] = target;
            padding.fill(0.0);
            let summary = Summary::of(values);
            let (largest, log_sum) = (f64::from(summary.largest), summary.sum.ln());
            vectorised!({
                for value in &mut *values {
                    let gradient = share * exp(f64::from(*value) - largest - log_sum);
                    // Subnormal numbers would slow the products that read them.
                    *value = if gradient.abs() < f32::MIN_POSITIVE.into() { 0.0 } else { gradient } as f32;
                }
            });
            *entropy = summary.cross_entropy(target);
            values[label] = (share * ((-*entropy).exp() - 1.0) * slope) as f32;
        },
    );
    entropies.iter().sum::<f64>() / batch
}

/// The logit after the margin, and its derivative by the logit before.
fn lowered(margin: CosineMargin, logit: f32) -> (f32, f64) {
    let own = f64::from(logit) / margin.scale;
    let (cosine, slope) = if own > margin.threshold() {
        let (sine, cosine) = margin.size.sin_cos();
        let (square, floor) = (1.0 - own * own, CosineMargin::SMALLEST_SQUARED_SINE);
        let root = square.max(floor).sqrt();
        (own * cosine - root * sine, if square > floor { cosine + sine * own / root } else { cosine })
    } else {
        (own - margin.shift(), 1.0)
    };
    ((margin.scale * cosine) as f32, slope)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_exponential_is_the_standard_one_within_rounding() {
        for x in (0..100_000).map(|step| f64::from(step) * -0.007) {
            assert!((exp(x) / x.exp() - 1.0).abs() < 4.0 * f64::EPSILON, "{x}");
        }
        assert!(exp(f64::NAN).is_nan() && exp(f64::NEG_INFINITY) < 1e-300);
    }

    #[test]
    fn a_logit_that_is_not_finite_spoils_the_score_wherever_it_lies() {
        for (class, spoilt) in [(3, f32::NAN), (20, f32::NEG_INFINITY), (39, f32::INFINITY)] {
            let (mut logits, sample) = ([1.0; 40], &Sample::clean(0, 0));
            logits[class] = spoilt;
            let [first, second] = [0, 20].map(|at| PartialScore::new(&logits[at..at + 20], at, sample));
            assert!(first.join(second).score().cross_entropy.is_nan(), "{spoilt}");
        }
    }
}
