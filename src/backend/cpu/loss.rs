//! The distance terms, their gradients and the total. They are a sliver of a step, so they are taken in f64.

use rayon::prelude::*;

use super::memory::Frame;
use super::scratch::{Needs, Scratch};
use super::softmax::cross_entropy;
use super::{centres, fail};
use crate::tape::instruction::{Distances, Losses, MoveCentres};
use crate::tape::{Loss, LossTerms, Mined, Sample};

pub fn needs(it: &Losses, batch: usize) -> Needs {
    let features = it.distances.map_or(0, |distances| distances.embedding.values.buffer.len);
    Needs { wide: 2 * (features + batch), ..Needs::default() }
}

pub fn run(it: &Losses, frame: &Frame, scratch: &mut Scratch) {
    let (state, loss) = (frame.state(), &it.loss);
    let samples = frame.samples(*state);
    let softmax = it
        .logits
        .map_or(0.0, |logits| cross_entropy(loss, logits, it.classes, samples, frame, &mut scratch.wide));
    let DistanceTerms { center, triplet, penalty, triplets } = it
        .distances
        .map(|distances| distance_terms(loss, distances, samples, frame, &mut scratch.wide))
        .unwrap_or_default();
    let total = loss.softmax_weight * softmax
        + loss.center_weight * center
        + loss.triplet_weight * triplet
        + loss.penalty_weight * penalty;
    let [total, softmax, center, triplet, penalty] =
        [total, softmax, center, triplet, penalty].map(|it| it as f32);
    frame.record(*state, LossTerms { total, softmax, center, triplet, penalty, triplets: triplets as u32 });
    if !total.is_finite() {
        fail(state);
    }
}

#[derive(Default)]
struct DistanceTerms {
    center: f64,
    triplet: f64,
    penalty: f64,
    triplets: usize,
}

fn distance_terms(
    loss: &Loss,
    it: Distances,
    samples: &[Sample],
    frame: &Frame,
    space: &mut [f64],
) -> DistanceTerms {
    let (embeddings, width) =
        (frame.read::<f32>(it.embedding.values.buffer), it.embedding.values.shape.channels);
    let (features, space) = space.split_at_mut(embeddings.len());
    let (gradients, space) = space.split_at_mut(embeddings.len());
    let (lengths, space) = space.split_at_mut(samples.len());
    let to_centre = &mut space[..samples.len()];
    let (centres, moved) = (frame.read::<f32>(it.centres), frame.read::<u8>(it.moved));
    let mined = frame.write::<Mined>(it.mined);

    for (index, (feature, embedding)) in features.chunks_mut(width).zip(embeddings.chunks(width)).enumerate()
    {
        let length = embedding.iter().map(|&x| f64::from(x).powi(2)).sum::<f64>().sqrt();
        lengths[index] = if loss.raw_features { 1.0 } else { length.max(Loss::SMALLEST_LENGTH) };
        feature.iter_mut().zip(embedding).for_each(|(feature, &x)| *feature = f64::from(x) / lengths[index]);
        to_centre[index] = distance(feature, &centres[samples[index].label as usize * width..]);
    }
    let batch = Batch { samples, features, to_centre, width };
    mined.par_iter_mut().enumerate().for_each(|(sample, mined)| *mined = batch.mine(sample));
    gradients.fill(0.0);
    let terms = batch.measure(loss, mined, centres, moved, gradients);

    for (index, result) in frame.write::<f32>(it.embedding.gradient).chunks_mut(width).enumerate() {
        let pairs = gradients[index * width..].iter().zip(batch.feature(index));
        // A unit vector cannot move along itself.
        let unit = !loss.raw_features && lengths[index] > Loss::SMALLEST_LENGTH;
        let along =
            if unit { pairs.clone().map(|(gradient, feature)| gradient * feature).sum() } else { 0.0 };
        for (result, (gradient, feature)) in result.iter_mut().zip(pairs) {
            *result = ((gradient - along * feature) / lengths[index]) as f32;
        }
    }
    let rows = frame.write::<f32>(it.rows).chunks_mut(MoveCentres::HEADER + width);
    for (index, (row, embedding)) in rows.zip(embeddings.chunks(width)).enumerate() {
        centres::write_row(row, samples[index].label, lengths[index], embedding);
    }
    terms
}

fn distance<T: Copy + Into<f64>>(feature: &[f64], other: &[T]) -> f64 {
    feature.iter().zip(other).map(|(one, &other)| (one - other.into()).powi(2)).sum()
}

/// The first candidate with the largest score.
fn best(candidates: impl Iterator<Item = usize>, score: impl Fn(usize) -> f64) -> u32 {
    let scored = candidates.map(|candidate| (candidate as u32, score(candidate)));
    scored.reduce(|best, next| if next.1 > best.1 { next } else { best }).map_or(Mined::NONE, |best| best.0)
}

/// max(0, excess), which stays NaN.
fn hinge(excess: f64) -> f64 {
    if excess <= 0.0 { 0.0 } else { excess }
}

struct Batch<'a> {
    samples: &'a [Sample],
    features: &'a [f64],
    to_centre: &'a [f64],
    width: usize,
}

impl Batch<'_> {
    fn feature(&self, sample: usize) -> &[f64] {
        &self.features[sample * self.width..][..self.width]
    }

    fn between(&self, one: usize, other: usize) -> f64 {
        distance(self.feature(one), self.feature(other))
    }

    fn class(&self, sample: usize) -> usize {
        self.samples[sample].label as usize
    }

    /// The samples that are in the class of `sample`, or those that are not.
    fn peers(&self, sample: usize, same: bool) -> impl Iterator<Item = usize> + Clone {
        (0..self.samples.len()).filter(move |&other| (self.class(other) == self.class(sample)) == same)
    }

    fn mine(&self, sample: usize) -> Mined {
        let class = self.peers(sample, true);
        Mined {
            positive: best(class.clone().filter(|&other| other != sample), |other| {
                self.between(sample, other)
            }),
            negative: best(self.peers(sample, false), |other| -self.between(sample, other)),
            outermost: best(class.clone(), |other| self.to_centre[other]),
            innermost: best(class, |other| -self.to_centre[other]),
            triplet_active: 0,
            penalty_active: 0,
        }
    }

    /// Adds to a sample's gradient that of `weight` times its distance from a fixed point.
    fn pull<T: Copy + Into<f64>>(&self, gradients: &mut [f64], sample: usize, point: &[T], weight: f64) {
        let differences =
            self.feature(sample).iter().zip(point).map(|(feature, &point)| feature - point.into());
        for (gradient, difference) in gradients[sample * self.width..].iter_mut().zip(differences) {
            *gradient += 2.0 * weight * difference;
        }
    }

    fn pull_together(&self, gradients: &mut [f64], one: usize, other: usize, weight: f64) {
        self.pull(gradients, one, self.feature(other), weight);
        self.pull(gradients, other, self.feature(one), weight);
    }

    /// Takes the terms, marks the active hinges, and adds the weighted gradients by the features.
    fn measure(
        &self,
        loss: &Loss,
        mined: &mut [Mined],
        centres: &[f32],
        moved: &[u8],
        gradients: &mut [f64],
    ) -> DistanceTerms {
        let has_triplet = |it: &Mined| it.positive != Mined::NONE && it.negative != Mined::NONE;
        let is_anchor = |sample: usize, it: &Mined| {
            it.innermost as usize == sample && it.negative != Mined::NONE && moved[self.class(sample)] != 0
        };
        let triplets = mined.iter().filter(|it| has_triplet(it)).count();
        let anchors = mined.iter().enumerate().filter(|(sample, it)| is_anchor(*sample, it)).count();
        let mut terms = DistanceTerms { triplets, ..DistanceTerms::default() };
        let (batch, triplets, anchors) = (mined.len() as f64, triplets as f64, anchors as f64);
        for (sample, it) in mined.iter_mut().enumerate() {
            let centre = &centres[self.class(sample) * self.width..];
            let [positive, negative, outermost] =
                [it.positive, it.negative, it.outermost].map(|it| it as usize);
            terms.center += self.to_centre[sample] / (2.0 * batch);
            self.pull(gradients, sample, centre, loss.center_weight / (2.0 * batch));
            if has_triplet(it) {
                let excess = self.between(sample, positive) - self.between(sample, negative) + loss.margin;
                terms.triplet += hinge(excess) / triplets;
                if excess > 0.0 {
                    it.triplet_active = 1;
                    self.pull_together(gradients, sample, positive, loss.triplet_weight / triplets);
                    self.pull_together(gradients, sample, negative, -loss.triplet_weight / triplets);
                }
            }
            if is_anchor(sample, it) {
                let excess =
                    2.0 * self.to_centre[outermost] - self.to_centre[sample] - self.between(sample, negative);
                terms.penalty += hinge(excess) / anchors;
                if excess > 0.0 {
                    it.penalty_active = 1;
                    let weight = loss.penalty_weight / anchors;
                    self.pull(gradients, outermost, centre, 2.0 * weight);
                    self.pull(gradients, sample, centre, -weight);
                    self.pull_together(gradients, sample, negative, -weight);
                }
            }
        }
        terms
    }
}
