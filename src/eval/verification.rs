//! Same person or not: InsightFace's ten-fold protocol.

use anyhow::{Result, ensure};
use ndarray::ArrayView1;

use super::Roc;

const FOLDS: usize = 10;
/// The squared distances 0, 0.01 … 3.99.
const THRESHOLDS: usize = 400;
const THRESHOLD_STEP: f64 = 0.01;

/// A pair whose images could be read.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Scored {
    /// Squared, between embeddings of unit length.
    pub distance: f64,
    pub same: bool,
}

impl Scored {
    /// From raw embeddings. In f64 as the protocol has it, since a rounding may cross a threshold.
    pub fn new(a: ArrayView1<f32>, b: ArrayView1<f32>, same: bool) -> Self {
        let [a, b] = [a.mapv(f64::from), b.mapv(f64::from)].map(|vector| {
            let length = vector.dot(&vector).sqrt();
            if length > 0.0 { vector / length } else { vector }
        });
        let difference = a - b;
        Self { distance: difference.dot(&difference), same }
    }

    pub fn similarity(&self) -> f64 {
        cosine_at(self.distance)
    }

    fn is_right_at(&self, threshold: f64) -> bool {
        (self.distance < threshold) == self.same
    }
}

fn cosine_at(distance: f64) -> f64 {
    1.0 - distance / 2.0
}

#[derive(Clone, Debug, PartialEq)]
pub struct Fold {
    /// From 1.
    pub number: usize,
    pub pairs: usize,
    /// The cosine above which a pair is accepted, as chosen on the other folds.
    pub threshold: f64,
    pub accuracy: f64,
    /// The positions of the pairs that it got wrong.
    pub mistakes: Vec<usize>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Verification {
    /// In the order of their file. `None` for one that could not be scored.
    pub pairs: Vec<Option<Scored>>,
    /// Those that have any scored pair.
    pub folds: Vec<Fold>,
    /// `None` if the pairs are all of one kind.
    pub roc: Option<Roc>,
}

impl Verification {
    /// The false-accept rates at which true accepts are reported.
    pub const RATES: [f64; 4] = [1e-1, 1e-2, 1e-3, 1e-4];

    /// A pair that is `None` keeps its place, so every other stays in its fold.
    pub fn new(pairs: Vec<Option<Scored>>) -> Result<Self> {
        let threshold = |step: usize| step as f64 * THRESHOLD_STEP;
        // As in scikit-learn's KFold, the first folds take the remainder.
        let start = |fold: usize| fold * (pairs.len() / FOLDS) + fold.min(pairs.len() % FOLDS);
        let members = |fold: usize| (start(fold)..start(fold + 1)).filter_map(|at| Some((at, pairs[at]?)));
        let right_in = |fold: usize| -> [usize; THRESHOLDS] {
            let [same, different] = [true, false].map(|kind| {
                let of_kind = members(fold).filter(|(_, it)| it.same == kind);
                let mut distances: Vec<f64> = of_kind.map(|(_, it)| it.distance).collect();
                distances.sort_by(f64::total_cmp);
                distances
            });
            std::array::from_fn(|step| {
                let accepted = |distances: &[f64]| distances.partition_point(|&it| it < threshold(step));
                accepted(&same) + different.len() - accepted(&different)
            })
        };
        let right: Vec<_> = (0..FOLDS).map(right_in).collect();
        let score = |fold: usize| {
            let elsewhere =
                |step: usize| right.iter().map(|counts| counts[step]).sum::<usize>() - right[fold][step];
            // Of equals, `max_by_key` takes the last, and the protocol the first.
            let best = (0..THRESHOLDS).rev().max_by_key(|&step| elsewhere(step))?;
            let count = Some(members(fold).count()).filter(|&count| count > 0)?;
            let wrong = members(fold).filter(|(_, pair)| !pair.is_right_at(threshold(best)));
            Some(Fold {
                number: fold + 1,
                pairs: count,
                threshold: cosine_at(threshold(best)),
                accuracy: right[fold][best] as f64 / count as f64,
                mistakes: wrong.map(|(at, _)| at).collect(),
            })
        };
        let folds: Vec<Fold> = (0..FOLDS).filter_map(score).collect();
        ensure!(
            folds.len() > 1,
            "it takes pairs in two folds or more, to choose a threshold on one for the other"
        );
        let roc = Roc::new(pairs.iter().flatten().map(|pair| (-pair.distance, pair.same)));
        Ok(Self { pairs, folds, roc })
    }

    /// The mean over the folds.
    pub fn accuracy(&self) -> f64 {
        self.mean(|fold| fold.accuracy)
    }

    /// The population standard deviation of the folds' accuracies.
    pub fn deviation(&self) -> f64 {
        let mean = self.accuracy();
        self.mean(|fold| (fold.accuracy - mean).powi(2)).sqrt()
    }

    /// The mean of the folds' cosines.
    pub fn threshold(&self) -> f64 {
        self.mean(|fold| fold.threshold)
    }

    fn mean(&self, value: impl Fn(&Fold) -> f64) -> f64 {
        self.folds.iter().map(value).sum::<f64>() / self.folds.len() as f64
    }

    pub fn scored(&self) -> impl Iterator<Item = &Scored> {
        self.pairs.iter().flatten()
    }

    /// Each of [`Self::RATES`], with its true accepts unless it is too small to measure.
    pub fn true_accepts(&self) -> [(f64, Option<f64>); 4] {
        Self::RATES.map(|far| (far, self.roc.as_ref().and_then(|roc| roc.true_accepts_at(far))))
    }

    /// What a reader has to know to judge the figures.
    pub fn warnings(&self) -> Vec<String> {
        let (all, scored, folds) = (self.pairs.len(), self.scored().count(), self.folds.len());
        let different = || self.scored().filter(|pair| !pair.same);
        let is_crowded =
            2 * different().filter(|pair| pair.distance < THRESHOLD_STEP).count() > different().count();
        let warnings = [
            is_crowded.then(|| {
                "most pairs of different people have a cosine above 0.995, where the protocol tries no threshold: \
                 the equal error rate says more than the accuracy".into()
            }),
            (scored < all).then(|| {
                format!(
                    "{} of the {all} pairs name an image that is missing or damaged: they are left out, and the \
                     others keep their folds",
                    all - scored
                )
            }),
            (folds < FOLDS).then(|| format!("only {folds} of the {FOLDS} folds have any pair")),
            self.roc.is_none().then(|| "the pairs are all of one kind, so the accuracy says nothing".into()),
        ];
        warnings.into_iter().flatten().collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn alternating(count: usize, distance: impl Fn(usize, bool) -> f64) -> Vec<Option<Scored>> {
        (0..count).map(|at| Some(Scored { distance: distance(at, at % 2 == 0), same: at % 2 == 0 })).collect()
    }

    #[test]
    fn equal_scores_give_half_and_separated_ones_all() {
        let equal = Verification::new(alternating(200, |_, _| 0.7)).unwrap();
        let roc = equal.roc.as_ref().unwrap();
        assert_eq!(
            [equal.accuracy(), equal.deviation(), roc.equal_error_rate(), roc.area()],
            [0.5, 0.0, 0.5, 0.5]
        );
        assert_eq!(equal.true_accepts().map(|(_, rate)| rate), [Some(0.0), Some(0.0), None, None]);

        let apart = Verification::new(alternating(200, |_, same| if same { 0.5 } else { 1.5 })).unwrap();
        let roc = apart.roc.as_ref().unwrap();
        assert_eq!(
            [apart.accuracy(), apart.deviation(), roc.equal_error_rate(), roc.area()],
            [1.0, 0.0, 0.0, 1.0]
        );
        assert_eq!(apart.true_accepts().map(|(_, rate)| rate), [Some(1.0), Some(1.0), None, None]);
        // The first best threshold is 0.51, since a distance has to be strictly below it.
        assert!(apart.folds.iter().all(|fold| fold.threshold == 1.0 - 0.51 / 2.0));
    }

    #[test]
    fn a_missing_pair_moves_no_other_to_another_fold() {
        let mut pairs = alternating(43, |at, same| if same != (at == 15) { 0.5 } else { 1.5 });
        pairs[1..4].fill(None);
        let folds = Verification::new(pairs).unwrap().folds;
        assert_eq!(folds.iter().map(|fold| fold.pairs).collect::<Vec<_>>(), [2, 5, 5, 4, 4, 4, 4, 4, 4, 4]);
        assert_eq!((folds[3].accuracy, &folds[3].mistakes[..]), (0.75, &[15][..]));
    }
}
