//! The softmax, center, triplet and penalty terms, with their mining and centres.

use std::f64::consts::PI;

use ndarray::{Array1, Array2, ArrayView1, ArrayView2, Axis};

use super::rescale;
use super::select::{Overruled, pick};
use crate::tape::{CosineMargin, Loss, MarginKind, Mined};

#[derive(Clone, Debug, PartialEq)]
pub struct Centres {
    /// One row a class.
    pub rows: Array2<f64>,
    pub moved: Vec<bool>,
}

impl Centres {
    pub fn new(classes: usize, width: usize) -> Self {
        Self { rows: Array2::zeros((classes, width)), moved: vec![false; classes] }
    }
}

/// [`crate::tape::LossTerms`] in f64.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Terms {
    pub total: f64,
    pub softmax: f64,
    pub center: f64,
    pub triplet: f64,
    pub penalty: f64,
    pub triplets: usize,
}

#[derive(Clone, Copy, Debug)]
pub enum Target {
    OwnCentre,
    Sample(usize),
}

/// One squared distance in the total, times its weight. The distance terms are sums of these and a constant.
#[derive(Clone, Copy, Debug)]
pub struct Pull {
    pub weight: f64,
    pub sample: usize,
    pub target: Target,
}

pub struct LossOutcome {
    pub terms: Terms,
    pub logits_gradient: Option<Array2<f64>>,
    pub embedding_gradient: Option<Array2<f64>>,
    /// What each embedding was divided by.
    pub lengths: Array1<f64>,
    pub pulls: Vec<Pull>,
    /// As the batch leaves them.
    pub centres: Centres,
    /// Where the followed mining was not the reference's own. The gaps are between squared distances.
    pub overruled: Vec<Overruled>,
}

pub fn evaluate(
    loss: &Loss,
    embedding: ArrayView2<f64>,
    logits: ArrayView2<f64>,
    labels: &[usize],
    centres: &Centres,
    followed: Option<&[Mined]>,
) -> LossOutcome {
    let mut outcome = LossOutcome {
        terms: Terms::default(),
        logits_gradient: None,
        embedding_gradient: None,
        lengths: Array1::ones(labels.len()),
        pulls: Vec::new(),
        centres: centres.clone(),
        overruled: Vec::new(),
    };
    if loss.uses_logits() {
        let (mean, gradient) = cross_entropy(logits, labels, loss.cosine_margin);
        outcome.terms.softmax = mean;
        outcome.logits_gradient = Some(gradient * loss.softmax_weight);
    }
    if loss.uses_embedding() {
        if !loss.raw_features {
            outcome.lengths = rescale::lengths(embedding);
        }
        let lengths = outcome.lengths.clone().insert_axis(Axis(1));
        let batch = Batch { features: &embedding / &lengths, labels, centres, followed };
        batch.center(loss, &mut outcome);
        batch.triplet(loss, &mut outcome);
        batch.penalty(loss, &mut outcome);
        batch.move_centres(loss.center_rate, &mut outcome.centres);

        let gradient = batch.gradient(&outcome.pulls);
        outcome.embedding_gradient =
            Some(if loss.raw_features { gradient } else { rescale::backward(embedding, gradient.view()) });
    }
    let terms = &mut outcome.terms;
    terms.total = loss.softmax_weight * terms.softmax
        + loss.center_weight * terms.center
        + loss.triplet_weight * terms.triplet
        + loss.penalty_weight * terms.penalty;
    outcome
}

/// The mean and its gradient.
fn cross_entropy(
    logits: ArrayView2<f64>,
    labels: &[usize],
    margin: Option<CosineMargin>,
) -> (f64, Array2<f64>) {
    let mut gradient = Array2::zeros(logits.dim());
    let mut sum = 0.0;
    for (sample, &label) in labels.iter().enumerate() {
        let (mut row, mut slope) = (logits.row(sample).to_owned(), 1.0);
        if let Some(margin) = margin {
            (row[label], slope) = target_logit(margin, row[label]);
        }
        let shifted = &row - row.fold(f64::MIN, |largest, &logit| largest.max(logit));
        let log_chances = &shifted - shifted.exp().sum().ln();
        sum -= log_chances[label];
        gradient.row_mut(sample).assign(&log_chances.exp());
        gradient[[sample, label]] = (gradient[[sample, label]] - 1.0) * slope;
    }
    (sum / labels.len() as f64, gradient / labels.len() as f64)
}

/// What a margin makes of the logit of a sample's own class, and the derivative of that.
pub fn target_logit(CosineMargin { kind, size, scale }: CosineMargin, logit: f64) -> (f64, f64) {
    let cosine = logit / scale;
    match kind {
        MarginKind::CosFace => (scale * (cosine - size), 1.0),
        MarginKind::ArcFace if cosine <= (PI - size).cos() => (scale * (cosine - size * size.sin()), 1.0),
        MarginKind::ArcFace => {
            let (square, floor) = (1.0 - cosine.powi(2), CosineMargin::SMALLEST_SQUARED_SINE);
            let sine = square.max(floor).sqrt();
            let sine_slope = if square > floor { -cosine / sine } else { 0.0 };
            (scale * (cosine * size.cos() - sine * size.sin()), size.cos() - sine_slope * size.sin())
        }
    }
}

struct Batch<'a> {
    features: Array2<f64>,
    labels: &'a [usize],
    centres: &'a Centres,
    followed: Option<&'a [Mined]>,
}

impl Batch<'_> {
    fn center(&self, loss: &Loss, outcome: &mut LossOutcome) {
        let share = 0.5 / self.labels.len() as f64;
        for sample in self.samples() {
            outcome.terms.center += share * self.distance(sample, Target::OwnCentre);
            outcome.pulls.push(Pull {
                weight: share * loss.center_weight,
                sample,
                target: Target::OwnCentre,
            });
        }
    }

    fn triplet(&self, loss: &Loss, outcome: &mut LossOutcome) {
        let hinges: Vec<_> = (self.samples())
            .map(|sample| {
                let others = self.classmates(sample).filter(|&other| other != sample);
                let scored = others.map(|other| (other, self.distance(sample, Target::Sample(other))));
                let positive = self.mine(sample, scored, |mined| mined.positive, outcome);
                let (positive, negative) = positive.zip(self.nearest_negative(sample, outcome))?;
                let parts = [(1.0, positive), (-1.0, negative)];
                Some(parts.map(|(weight, other)| Pull { weight, sample, target: Target::Sample(other) }))
            })
            .collect();
        outcome.terms.triplets = hinges.iter().flatten().count();
        outcome.terms.triplet =
            self.mean_hinge(&hinges, loss.margin, loss.triplet_weight, |mined| mined.triplet_active, outcome);
    }

    /// Each class that counts has one hinge, which belongs to its anchor.
    fn penalty(&self, loss: &Loss, outcome: &mut LossOutcome) {
        let hinges: Vec<_> = (self.samples())
            .map(|sample| {
                if !self.centres.moved[self.labels[sample]] {
                    return None;
                }
                let spread = self.classmates(sample).map(|it| (it, self.distance(it, Target::OwnCentre)));
                let outermost = self.mine(sample, spread.clone(), |mined| mined.outermost, outcome)?;
                let closeness = spread.map(|(it, distance)| (it, -distance));
                let innermost = self.mine(sample, closeness, |mined| mined.innermost, outcome)?;
                let negative = self.nearest_negative(sample, outcome).filter(|_| sample == innermost)?;
                Some([
                    Pull { weight: 2.0, sample: outermost, target: Target::OwnCentre },
                    Pull { weight: -1.0, sample, target: Target::OwnCentre },
                    Pull { weight: -1.0, sample, target: Target::Sample(negative) },
                ])
            })
            .collect();
        outcome.terms.penalty =
            self.mean_hinge(&hinges, 0.0, loss.penalty_weight, |mined| mined.penalty_active, outcome);
    }

    /// The mean of max(0, pulls + margin) over the samples that have a hinge. Records the active pulls.
    fn mean_hinge<const N: usize>(
        &self,
        hinges: &[Option<[Pull; N]>],
        margin: f64,
        term_weight: f64,
        field: fn(&Mined) -> u32,
        outcome: &mut LossOutcome,
    ) -> f64 {
        let count = hinges.iter().flatten().count() as f64;
        let mut mean = 0.0;
        for (sample, hinge) in hinges.iter().enumerate() {
            let weighted = |pull: &Pull| pull.weight * self.distance(pull.sample, pull.target);
            let height = hinge.map(|pulls| pulls.iter().map(weighted).sum::<f64>() + margin);
            let candidates = [(0, 0.0)].into_iter().chain(height.map(|height| (1, height)));
            let active = self.mine(sample, candidates, field, outcome) == Some(1);
            if let Some((pulls, height)) = hinge.zip(height).filter(|_| active) {
                mean += height / count;
                outcome.pulls.extend(pulls.map(|it| Pull { weight: it.weight * term_weight / count, ..it }));
            }
        }
        mean
    }

    fn move_centres(&self, rate: f64, centres: &mut Centres) {
        for (sample, &class) in self.labels.iter().enumerate() {
            let share = rate / (self.classmates(sample).count() + 1) as f64;
            centres.rows.row_mut(class).scaled_add(share, &self.offset(sample, Target::OwnCentre));
            centres.moved[class] = true;
        }
    }

    /// By the features. Centres get none.
    fn gradient(&self, pulls: &[Pull]) -> Array2<f64> {
        let mut gradient = Array2::zeros(self.features.dim());
        for &Pull { weight, sample, target } in pulls {
            let offset = self.offset(sample, target);
            gradient.row_mut(sample).scaled_add(2.0 * weight, &offset);
            if let Target::Sample(other) = target {
                gradient.row_mut(other).scaled_add(-2.0 * weight, &offset);
            }
        }
        gradient
    }

    fn nearest_negative(&self, sample: usize, outcome: &mut LossOutcome) -> Option<usize> {
        let strangers = self.samples().filter(|&other| self.labels[other] != self.labels[sample]);
        let scored = strangers.map(|other| (other, -self.distance(sample, Target::Sample(other))));
        self.mine(sample, scored, |mined| mined.negative, outcome)
    }

    /// The candidate with the highest score, or the one in this field of the followed mining.
    fn mine(
        &self,
        sample: usize,
        candidates: impl Iterator<Item = (usize, f64)> + Clone,
        field: fn(&Mined) -> u32,
        outcome: &mut LossOutcome,
    ) -> Option<usize> {
        // Finding nobody is a choice too, which loses to every real one.
        let nobody = Mined::NONE as usize;
        let followed = self.followed.map(|mined| field(&mined[sample]) as usize);
        let overrule = |gap| outcome.overruled.push(Overruled { index: sample, gap });
        pick(candidates.chain([(nobody, f64::NEG_INFINITY)]), followed, overrule).filter(|&it| it != nobody)
    }

    fn samples(&self) -> std::ops::Range<usize> {
        0..self.labels.len()
    }

    /// The samples of its class, itself included.
    fn classmates(&self, sample: usize) -> impl Iterator<Item = usize> + Clone {
        self.samples().filter(move |&other| self.labels[other] == self.labels[sample])
    }

    fn offset(&self, sample: usize, target: Target) -> Array1<f64> {
        let target: ArrayView1<f64> = match target {
            Target::OwnCentre => self.centres.rows.row(self.labels[sample]),
            Target::Sample(other) => self.features.row(other),
        };
        &self.features.row(sample) - &target
    }

    fn distance(&self, sample: usize, target: Target) -> f64 {
        self.offset(sample, target).pow2().sum()
    }
}
