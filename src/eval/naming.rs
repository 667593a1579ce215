//! Naming a face by the people that a model was trained on.

use anyhow::Result;
use ndarray::{ArrayView2, Axis};
use rayon::prelude::*;

use super::cosine;
use super::ranking::{FACES_AT_ONCE, highest};
use super::roc::allowed_accepts;
use crate::files::SavedModel;

/// The person who is most like a face, whether or not it is theirs.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Match<'a> {
    pub name: &'a str,
    pub similarity: f32,
}

/// For each raw embedding, the class with the highest score, and the cosine to that class's weights.
pub fn nearest_classes<'a>(model: &'a SavedModel, embeddings: ArrayView2<f32>) -> Result<Vec<Match<'a>>> {
    let classifier = model.classifier()?;
    let name = |faces: ArrayView2<f32>| -> Vec<Match> {
        let each = faces.rows().into_iter().zip(highest(&classifier, faces, |_, _, _| {})).map(
            |(face, (best, _))| Match {
                name: &model.classes[best],
                similarity: cosine(face, classifier.weight.row(best)),
            },
        );
        each.collect()
    };
    let parts: Vec<_> = embeddings.axis_chunks_iter(Axis(0), FACES_AT_ONCE).collect();
    Ok(parts.into_par_iter().flat_map_iter(name).collect())
}

/// The lowest similarity of [`nearest_classes`] that at most the share `far` of these strangers' faces reach.
pub fn class_threshold(model: &SavedModel, strangers: ArrayView2<f32>, far: f64) -> Option<f32> {
    let mut reached: Vec<f32> =
        nearest_classes(model, strangers).ok()?.iter().map(|it| it.similarity).collect();
    reached.sort_by(|a, b| b.total_cmp(a));
    reached.get(allowed_accepts(far, reached.len())).map(|first_refused| first_refused.next_up())
}
