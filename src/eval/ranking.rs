//! Where each face's classes come, without holding all of their scores.

use ndarray::{ArrayView1, ArrayView2, Axis, s};

use crate::files::LinearClassifier;
use crate::train::scoring::best_class;

/// The faces to rank in one call. Fewer would spend their time reading the classifier.
pub const FACES_AT_ONCE: usize = 256;
/// With those, a megabyte of scores.
const CLASSES_AT_ONCE: usize = 1024;

/// A tie goes to the earlier class.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Ranking {
    pub best: usize,
    /// The place of the face's own class, from 1.
    pub rank: usize,
    /// By how much the highest score is above its own class's.
    pub deficit: f32,
}

/// `own` has a class for each face.
pub fn rank(classifier: &LinearClassifier, faces: ArrayView2<f32>, own: &[usize]) -> Vec<Ranking> {
    // A product rounds a score in the same way wherever it lies, so ties stay ties.
    let (weight, bias) =
        (classifier.weight.select(Axis(0), own), classifier.bias.map(|it| it.select(Axis(0), own)));
    let own_scores =
        LinearClassifier { weight: weight.view(), bias: bias.as_ref().map(|it| it.view()) }.scores(faces);
    let own_scores = own_scores.diag();
    let mut ranks = vec![1; own.len()];
    let highest = highest(classifier, faces, |face, first, scores| {
        let (before, after) = scores.split_at(Axis(0), own[face].saturating_sub(first).min(scores.len()));
        let least = own_scores[face];
        ranks[face] += before.fold(0, |count, &score| count + usize::from(score >= least))
            + after.fold(0, |count, &score| count + usize::from(score > least));
    });
    let each = highest.into_iter().zip(ranks).zip(own_scores);
    each.map(|(((best, score), rank), own)| Ranking { best, rank, deficit: score - own }).collect()
}

/// Each face's best class and its score. `visit` gets a face, a class, and its scores for some from that one on.
pub fn highest(
    classifier: &LinearClassifier,
    faces: ArrayView2<f32>,
    mut visit: impl FnMut(usize, usize, ArrayView1<f32>),
) -> Vec<(usize, f32)> {
    let mut highest = vec![(0, f32::NEG_INFINITY); faces.nrows()];
    let parts = classifier.weight.axis_chunks_iter(Axis(0), CLASSES_AT_ONCE);
    for (first, weight) in (0..).step_by(CLASSES_AT_ONCE).zip(parts) {
        let bias = classifier.bias.as_ref().map(|bias| bias.slice(s![first..first + weight.nrows()]));
        let scores = LinearClassifier { weight, bias }.scores(faces);
        for (face, scores) in scores.rows().into_iter().enumerate() {
            visit(face, first, scores);
            if scores.fold(false, |any, &score| any | (score > highest[face].1)) {
                let best = best_class(scores);
                highest[face] = (first + best, scores[best]);
            }
        }
    }
    highest
}

#[test]
fn the_pieces_rank_as_all_scores_would_and_ties_go_to_the_earlier_class() {
    use ndarray::{Array1, Array2};
    // Every class has twins, in its own piece and in others.
    let (classes, distinct) = (2 * CLASSES_AT_ONCE + 77, 701);
    let value = |row: usize, column: usize| ((row * 300 + column) as f32 * 0.37).sin();
    let weight = Array2::from_shape_fn((classes, 300), |(class, at)| value(class % distinct, at));
    let bias = Array1::from_shape_fn(classes, |class| value(class % distinct, 0));
    let faces = Array2::from_shape_fn((21, 300), |(face, at)| value(face + 5000, 2 * at));
    let own: Vec<usize> = (0..21).map(|face| face * (classes - 1) / 20).collect();
    let classifier = LinearClassifier { weight: weight.view(), bias: Some(bias.view()) };

    let (rankings, scores) = (rank(&classifier, faces.view(), &own), classifier.scores(faces.view()));
    for ((found, scores), own) in rankings.into_iter().zip(scores.rows()).zip(own) {
        let mut order: Vec<usize> = (0..classes).collect();
        order.sort_by(|&a, &b| scores[b].total_cmp(&scores[a]));
        let (best, rank) = (order[0], 1 + order.iter().position(|&class| class == own).unwrap());
        assert_eq!(found, Ranking { best, rank, deficit: scores[best] - scores[own] });
    }
}
