//! The classifier by cosine, and the scores of any classifier.

use anyhow::Result;

use super::finding::Finding;
use super::inputs::Numbers;
use super::rounding::{ULP, sum_error};
use super::trial::{Sides, Trial};
use super::{Bench, Suite};
use crate::backend::reference::widen;
use crate::tape::{Layer, Objective, Sample, Shape, Tape};

pub fn check(suite: &mut Suite) -> Result<()> {
    for [batch, width, classes] in [[1, 2, 2], [9, 21, 19], [20, 512, 40], [5, 272, 1001]] {
        let mut trial = Trial::with_middle(batch, |tape| {
            let embedding = tape.variable(Shape::new(1, 1, width));
            [embedding, tape.linear(embedding, Layer::new("classifier", classes).without_bias())]
        })?;
        trial.network = trial.network.by_cosine(30.0)?;
        trial.check_rounded(suite, &format!("head/cosines-{batch}x{width}-to-{classes}"))?;
    }
    for [batch, classes] in [[1, 2], [20, 40], [5, 8193], [3, 79_077]] {
        for (aspect, numbers) in [("reals", Numbers::Reals), ("ties", Numbers::Integers)] {
            let name = format!("head/scores-{batch}x{classes}");
            suite.case(&name, [aspect], |bench| scores(bench, batch, classes, numbers))?;
        }
    }
    Ok(())
}

fn scores(bench: Bench, batch: usize, classes: usize, numbers: Numbers) -> Result<[Finding; 1]> {
    let (mut tape, shape) = (Tape::new(), Shape::new(1, 1, classes));
    let (embedding, logits) = (tape.variable(Shape::new(1, 1, 1)), tape.variable(shape));
    let network = tape.finish(embedding, logits)?;
    let mut sides = Sides::new(bench, &network, &bench.job(batch, Objective::Inference), numbers)?;
    // All are below the padding's zeros. The first sample's best class is the last.
    let mut values: Vec<f32> = sides.inputs.tensor(batch, shape, |_| -40.0, |_| 20.0);
    values.iter_mut().filter(|_| numbers == Numbers::Integers).for_each(|value| *value -= 3.0);
    values[classes - 1] = -1.0;
    sides.set_variable(logits, &values)?;
    let samples: Vec<Sample> =
        (0..batch).map(|_| Sample::clean(0, sides.inputs.random.below(classes))).collect();

    let (found, mut finding) = (sides.session.score(&samples)?.scores, Finding::default());
    for (index, row) in widen(&values).chunks(classes).enumerate() {
        let best = (0..classes).fold(0, |best, class| if row[class] > row[best] { class } else { best });
        let sum: f64 = row.iter().map(|logit| (logit - row[best]).exp()).sum();
        let expected = sum.ln() + row[best] - row[samples[index].label as usize];
        let bound = 2.0 * sum_error(classes) + 4.0 * ULP * expected;
        finding.number(&format!("sample {index}: the class"), found[index].named.into(), best as f64, 0.0);
        let name = format!("sample {index}: the cross-entropy");
        finding.number(&name, found[index].cross_entropy.into(), expected, bound);
    }
    Ok([finding])
}
