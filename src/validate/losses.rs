//! Every loss with its mining and centres, over a few batches, so that centres are met unmoved and moved.

use anyhow::{Context, Result};
use ndarray::{Array2, Axis};

use super::finding::Finding;
use super::inputs::{Numbers, round};
use super::rounding::{ULP, store_error, sum_error};
use super::trial::Sides;
use super::{Bench, Suite};
use crate::backend::reference::{LossOutcome, Pull, Reference, Target, rows, widen};
use crate::tape::{Loss, LossTerms, MarginKind, Objective, Sample, Shape, Tape};

const STEPS: usize = 3;
/// To a sample's own class: at both ends, past them by rounding, and on both sides of ArcFace's π − m.
const OWN_COSINES: [f64; 11] = [1.0, -1.0, 0.0, 0.8, 1.01, -1.01, 0.95, -0.85, -0.96, 0.3, -0.4];
/// No margin here has a larger derivative at those.
const STEEPEST: f64 = 2.5;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Batch {
    /// Pairs of a class, of which some recur within the batch and some in the next.
    Pairs,
    NobodyTwice,
    OneClass,
    /// Pairs, with only three distinct embeddings, of which one is zero.
    Ties,
}

#[derive(Clone, Copy)]
struct Case {
    name: &'static str,
    loss: Loss,
    kind: Batch,
    batch: usize,
    classes: usize,
    width: usize,
}

const fn case(name: &'static str, loss: Loss, kind: Batch, [batch, classes, width]: [usize; 3]) -> Case {
    Case { name, loss, kind, batch, classes, width }
}

const RAW: Loss = Loss { raw_features: true, ..Loss::JOINT };
/// No two settings are alike, so none can stand in for another.
const UNEVEN: Loss = Loss {
    softmax_weight: 0.7,
    center_weight: 1.3,
    triplet_weight: 2.0,
    penalty_weight: 3.0,
    margin: 0.45,
    center_rate: 0.9,
    raw_features: false,
    cosine_margin: None,
};

const CASES: &[Case] = &[
    case("softmax", Loss::SOFTMAX, Batch::Pairs, [20, 40, 256]),
    case("softmax-two-classes", Loss::SOFTMAX, Batch::Pairs, [1, 2, 16]),
    case("softmax-many-classes", Loss::SOFTMAX, Batch::Pairs, [5, 10_575, 16]),
    case("softmax-two-parts", Loss::SOFTMAX, Batch::NobodyTwice, [3, 8193, 16]),
    case("arcface", Loss::ARCFACE, Batch::Pairs, [20, 40, 16]),
    case("arcface-uneven", Loss::with_margin(MarginKind::ArcFace, 0.35, 30.0), Batch::Pairs, [9, 5, 16]),
    case("arcface-many-classes", Loss::ARCFACE, Batch::Pairs, [4, 79_077, 16]),
    case("cosface", Loss::COSFACE, Batch::Pairs, [20, 40, 16]),
    case("cosface-uneven", Loss::with_margin(MarginKind::CosFace, 0.35, 30.0), Batch::Pairs, [9, 8200, 16]),
    case("center", Loss::CENTER, Batch::Pairs, [10, 7, 512]),
    case("triplet", Loss::TRIPLET, Batch::Pairs, [20, 40, 256]),
    case("joint", Loss::JOINT, Batch::Pairs, [20, 15, 512]),
    case("joint-uneven", UNEVEN, Batch::Pairs, [13, 5, 21]),
    case("joint-raw", RAW, Batch::Pairs, [16, 10, 2]),
    case("joint-large-batch", Loss::JOINT, Batch::Pairs, [70, 1001, 256]),
    case("joint-huge-batch", UNEVEN, Batch::Pairs, [301, 50, 16]),
    case("joint-batch-1", Loss::JOINT, Batch::Pairs, [1, 3, 256]),
    case("joint-nobody-twice", Loss::JOINT, Batch::NobodyTwice, [7, 9, 48]),
    case("joint-one-class", Loss::JOINT, Batch::OneClass, [6, 3, 48]),
    case("joint-ties", Loss::JOINT, Batch::Ties, [40, 4, 32]),
    case("joint-raw-ties", RAW, Batch::Ties, [12, 3, 5]),
];

pub fn check(suite: &mut Suite) -> Result<()> {
    for case in CASES {
        suite.case(&format!("loss/{}", case.name), ["forward", "backward"], |bench| run(bench, case))?;
    }
    Ok(())
}

fn run(bench: Bench, case: &Case) -> Result<[Finding; 2]> {
    let Case { loss, batch, classes, width, .. } = *case;
    let mut tape = Tape::new();
    let (embedding, logits) =
        (tape.variable(Shape::new(1, 1, width)), tape.variable(Shape::new(1, 1, classes)));
    let network = tape.finish(embedding, logits)?;
    let mut sides = Sides::new(bench, &network, &bench.job(batch, Objective::Loss(loss)), Numbers::Reals)?;
    let [mut forward, mut backward] = [Finding::default(), Finding::default()];
    for step in 0..STEPS {
        let labels = labels(case, step);
        let samples: Vec<Sample> = labels.iter().map(|&label| Sample::clean(0, label)).collect();
        if loss.uses_embedding() {
            let values = embeddings(&mut sides, case, &labels);
            sides.set_variable(embedding, &values)?;
        }
        if let Some(margin) = loss.cosine_margin {
            let mut values =
                sides.inputs.tensor(batch, network.shape(logits), |_| 0.0, |_| margin.scale / 2.0);
            for (sample, &label) in labels.iter().enumerate() {
                let cosine = OWN_COSINES[(step * batch + sample) % OWN_COSINES.len()];
                values[sample * classes + label] = round(bench.precision, (margin.scale * cosine) as f32);
            }
            sides.set_variable(logits, &values)?;
        } else if loss.uses_logits() {
            // The last step's logits overflow an exponential that is taken without subtracting the largest.
            let (mean, scale) = if step + 1 == STEPS { (100.0, 20.0) } else { (-5.0, 2.0) };
            let values = sides.inputs.tensor(batch, network.shape(logits), |_| mean, |_| scale);
            sides.set_variable(logits, &values)?;
        }
        let Sides { session, reference, .. } = &mut sides;
        let terms = session.train(&samples, &[0.0])?[0];
        let outcome = reference.differentiate(&samples, Some(&session.choices()?));
        let expected = outcome.loss.as_ref().context("the job has a loss")?;
        let bounds = Bounds { loss, reference, expected, labels: &labels };
        let name = |what: &str| format!("step {step}: {what}");

        bounds.compare_terms(&mut forward, &name(""), terms);
        // Equal rows give equal distances on any device, so these ties have to go to the first.
        let (ties, near): (Vec<_>, Vec<_>) =
            expected.overruled.iter().partition(|it| it.gap == 0.0 && case.kind == Batch::Ties);
        forward.near_ties(&name("the mining"), &ties, |_| 0.0);
        forward.near_ties(&name("the mining"), &near, |_| 4.0 * bounds.distance());
        for (value, what, bound) in
            [(logits, "logits", bounds.logits()), (embedding, "embedding", bounds.embedding())]
        {
            if let Some((found, bound)) = session.value_gradient(value)?.zip(bound) {
                let exact = rows(&outcome.value_gradients[&value]);
                let bound = (exact.abs() + &bound) * store_error(bench.precision) + bound;
                let exact = exact.flatten().to_vec();
                backward.elements(
                    &name(&format!("gradient by {what}")),
                    bound.shape(),
                    &found,
                    &exact,
                    &bound,
                );
            }
        }
        let centre_bounds = bounds.centres();
        reference.track(&outcome);
        if let Some(found) = session.centres()? {
            let centres = &mut reference.centres.rows;
            forward.elements(
                &name("centres"),
                &[classes, width],
                &found,
                &centres.flatten().to_vec(),
                centre_bounds,
            );
            *centres = Array2::from_shape_vec((classes, width), widen(&found))?;
        }
    }
    Ok([forward, backward])
}

/// Classes are counted down from the last, which lies next to the padding.
fn labels(case: &Case, step: usize) -> Vec<usize> {
    let class = |sample: usize| match case.kind {
        Batch::Pairs | Batch::Ties => (sample / 2 + step).pow(2) / 2,
        Batch::NobodyTwice => sample + step,
        Batch::OneClass => step / 2,
    };
    (0..case.batch).map(|sample| case.classes - 1 - class(sample) % case.classes).collect()
}

/// Some classes are tight and some are diffuse, so that hinges fall on both sides of zero.
fn embeddings(sides: &mut Sides, case: &Case, labels: &[usize]) -> Vec<f32> {
    let noise = sides.inputs.centred(case.batch, Shape::new(1, 1, case.width));
    let mut values = Vec::new();
    for (sample, &label) in labels.iter().enumerate() {
        let copied = sides.inputs.random.below(3);
        values.extend((0..case.width).map(|channel| {
            if case.kind == Batch::Ties {
                return if copied == 2 { 0.0 } else { noise[copied * case.width + channel] };
            }
            let centre = ((label + 1) as f32 * (channel * channel + 1) as f32).sin();
            let spread = [0.1, 0.7, 4.0][label % 3];
            round(sides.reference.job.precision, centre + spread * noise[sample * case.width + channel])
        }));
    }
    values
}

/// How far rounding in f32 may move what the loss computes, before its gradients are stored.
struct Bounds<'a> {
    loss: Loss,
    /// Before the centres have moved.
    reference: &'a Reference,
    expected: &'a LossOutcome,
    labels: &'a [usize],
}

impl Bounds<'_> {
    fn compare_terms(&self, finding: &mut Finding, prefix: &str, found: LossTerms) {
        let (loss, expected) = (self.loss, self.expected.terms);
        let mut total_bound = 0.0;
        for (name, found, expected, weight, inherited) in [
            ("softmax", found.softmax, expected.softmax, loss.softmax_weight, self.log_chance()),
            ("center", found.center, expected.center, loss.center_weight, 0.5 * self.distance()),
            ("triplet", found.triplet, expected.triplet, loss.triplet_weight, 2.0 * self.distance()),
            ("penalty", found.penalty, expected.penalty, loss.penalty_weight, 4.0 * self.distance()),
        ] {
            let bound = inherited + expected.abs() * sum_error(self.labels.len());
            finding.number(&format!("{prefix}{name}"), found.into(), expected, bound);
            total_bound += weight * (bound + expected.abs() * sum_error(4));
        }
        finding.number(&format!("{prefix}total"), found.total.into(), expected.total, total_bound);
        finding.number(&format!("{prefix}triplets"), found.triplets.into(), expected.triplets as f64, 0.0);
    }

    /// Of the logarithm of a softmax probability, and so the relative error of the probability.
    fn log_chance(&self) -> f64 {
        let network = &self.reference.network;
        let largest =
            self.reference.variables[&network.logits()].fold(0.0, |most: f64, it| most.max(it.abs()));
        let margin = self.loss.cosine_margin.map_or(0.0, |margin| STEEPEST * margin.scale);
        2.0 * sum_error(network.classes()) + 4.0 * ULP * (largest + margin)
    }

    fn logits(&self) -> Option<Array2<f64>> {
        let mut magnitudes = self.expected.logits_gradient.as_ref()?.abs();
        for (sample, &label) in self.labels.iter().enumerate() {
            let slope = self.loss.cosine_margin.map_or(1.0, |_| STEEPEST);
            magnitudes[[sample, label]] = slope * self.loss.softmax_weight / self.labels.len() as f64;
        }
        Some(magnitudes * self.log_chance() + f64::from(f32::MIN_POSITIVE))
    }

    /// The magnitudes of the features.
    fn features(&self) -> Array2<f64> {
        let embedding = rows(&self.reference.variables[&self.reference.network.embedding()]).abs();
        embedding / self.expected.lengths.view().insert_axis(Axis(1))
    }

    /// The relative error of one sum over an embedding, and of the length that it was divided by.
    fn share(&self) -> f64 {
        2.0 * sum_error(self.reference.centres.rows.ncols())
    }

    /// Of a squared distance, which is at most four times the longest feature's or centre's squared length.
    fn distance(&self) -> f64 {
        let longest =
            |rows: &Array2<f64>| rows.pow2().sum_axis(Axis(1)).fold(0.0, |most: f64, &it| most.max(it));
        4.0 * longest(&self.features()).max(longest(&self.reference.centres.rows)) * self.share()
    }

    fn embedding(&self) -> Option<Array2<f64>> {
        self.expected.embedding_gradient.as_ref()?;
        let (features, centres) = (self.features(), self.reference.centres.rows.abs());
        let mut magnitudes = Array2::zeros(features.dim());
        for &Pull { weight, sample, target } in &self.expected.pulls {
            let (far_end, other) = match target {
                Target::OwnCentre => (centres.row(self.labels[sample]), None),
                Target::Sample(other) => (features.row(other), Some(other)),
            };
            for end in [sample].into_iter().chain(other) {
                magnitudes.row_mut(end).scaled_add(2.0 * weight.abs(), &(&features.row(sample) + &far_end));
            }
        }
        if !self.loss.raw_features {
            magnitudes += &(&features * (&magnitudes * &features).sum_axis(Axis(1)).insert_axis(Axis(1)));
        }
        let share = self.share() + sum_error(self.labels.len());
        Some(magnitudes / self.expected.lengths.view().insert_axis(Axis(1)) * share)
    }

    /// The centre of an absent class must not change at all.
    fn centres(&self) -> Array2<f64> {
        let (features, centres) = (self.features(), self.reference.centres.rows.abs());
        let mut magnitudes = Array2::zeros(centres.dim());
        for (sample, &label) in self.labels.iter().enumerate() {
            let reach = &features.row(sample) + &centres.row(label);
            magnitudes.row_mut(label).zip_mut_with(&reach, |most: &mut f64, &it| *most = most.max(it));
        }
        magnitudes * (self.share() + sum_error(self.labels.len()))
    }
}
