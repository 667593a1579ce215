//! Scoring held-out images piece by piece, and the nearest-class-mean rule for a loss that trains no classifier.

use anyhow::{Context, Result};
use ndarray::{Array1, Array2, ArrayView1, ArrayView2, Axis, s};
use rayon::prelude::*;

use super::Misnamed;
pub use crate::backend::scale_to_unit_length;
use crate::backend::{PartialScore, Scored, Session};
use crate::tape::{Network, ParameterId, Sample, Score, Weights};

/// About so many samples make a good piece: the device is busy for long, and their embeddings take a few MB.
pub const PIECE: usize = 2048;
/// The most numbers that the held-out embeddings are kept with.
const MAX_KEPT: usize = 1 << 22;
/// The samples and the classes whose scores each thread holds at once.
const BLOCK: [usize; 2] = [512, 512];

/// Scores one piece of samples: by the class means where there are any, and else by the network's classifier.
pub fn score(session: &mut Session, means: Option<&ClassMeans>, samples: &[Sample]) -> Result<Scored> {
    let Some(means) = means else { return session.score(samples) };
    let embeddings = session.embed(samples)?;
    Ok(Scored { scores: means.scores(&embeddings, samples)?, embeddings })
}

/// How the held-out images have fared so far.
#[derive(Default)]
pub struct Marks {
    pub count: usize,
    /// The sum of their cross-entropies. It is not finite if any logit was not.
    pub entropy: f64,
    pub misnamed: Vec<Misnamed>,
    /// Empty once they would pass [`MAX_KEPT`].
    pub embeddings: Vec<f32>,
}

impl Marks {
    /// The `samples` name their images as the dataset does.
    pub fn add(&mut self, samples: &[Sample], Scored { embeddings, scores }: Scored) {
        let is_whole = self.count == 0 || !self.embeddings.is_empty();
        if is_whole && self.embeddings.len() + embeddings.len() <= MAX_KEPT {
            self.embeddings.extend(embeddings);
        } else {
            self.embeddings = Vec::new();
        }
        self.count += samples.len();
        for (sample, Score { named, cross_entropy }) in samples.iter().zip(scores) {
            self.entropy += f64::from(cross_entropy);
            if named != sample.label {
                self.misnamed.push(Misnamed { image: sample.image as usize, named: named as usize });
            }
        }
    }

    pub fn accuracy(&self) -> Option<f64> {
        self.mean((self.count - self.misnamed.len()) as f64)
    }

    pub fn cross_entropy(&self) -> Option<f64> {
        self.mean(self.entropy)
    }

    fn mean(&self, sum: f64) -> Option<f64> {
        (self.count > 0).then(|| sum / self.count as f64)
    }
}

/// The position of the highest score. A tie goes to the first.
pub fn best_class(scores: ArrayView1<f32>) -> usize {
    (1..scores.len()).fold(0, |best, class| if scores[class] > scores[best] { class } else { best })
}

/// The linear layer that turns a network's embedding into its logits.
#[derive(Clone, Copy, Debug)]
pub struct Classifier {
    weight: ParameterId,
    bias: Option<ParameterId>,
}

impl Classifier {
    /// Fails where [`ClassMeans`] could not be written into the network.
    pub fn find(network: &Network, raw_features: bool) -> Result<Self> {
        let (weight, bias) = network.classifier().filter(|(_, bias)| bias.is_some() || !raw_features).context(
            "a loss with no softmax term needs logits that are one linear layer, with a bias, on the embedding",
        )?;
        Ok(Self { weight, bias })
    }

    pub fn overwrite(self, weights: &mut Weights, means: ClassMeans) {
        weights[self.weight.index()] = means.weight.into_raw_vec_and_offset().0;
        if let Some(bias) = self.bias {
            weights[bias.index()] = means.bias.to_vec();
        }
    }
}

/// The embeddings of each class, added up.
pub struct ClassSums {
    pub sums: Array2<f32>,
    pub counts: Array1<f32>,
    raw_features: bool,
}

impl ClassSums {
    pub fn new(classes: usize, width: usize, raw_features: bool) -> Self {
        Self { sums: Array2::zeros((classes, width)), counts: Array1::zeros(classes), raw_features }
    }

    /// `embeddings` has a row for each sample.
    pub fn add(&mut self, samples: &[Sample], mut embeddings: Vec<f32>) {
        for (embedding, sample) in embeddings.chunks_exact_mut(self.sums.ncols()).zip(samples) {
            if !self.raw_features {
                scale_to_unit_length(embedding.into());
            }
            self.sums.row_mut(sample.label as usize).scaled_add(1.0, &ArrayView1::from(&*embedding));
            self.counts[sample.label as usize] += 1.0;
        }
    }

    pub fn into_means(self) -> ClassMeans {
        let mut weight = self.sums / self.counts.mapv(|count| count.max(1.0)).insert_axis(Axis(1));
        if self.raw_features {
            // −|e − m|² / 2 is e·m − |m|² / 2, less a term that is the same for every class.
            return ClassMeans { bias: weight.map_axis(Axis(1), |mean| -mean.dot(&mean) / 2.0), weight };
        }
        weight.rows_mut().into_iter().for_each(scale_to_unit_length);
        ClassMeans { bias: Array1::zeros(weight.nrows()), weight }
    }
}

/// A linear rule whose highest score goes to the class with the nearest mean embedding. It runs on the host, since
/// means can lie closer together than bf16 tells apart.
pub struct ClassMeans {
    weight: Array2<f32>,
    bias: Array1<f32>,
}

impl ClassMeans {
    fn scores(&self, embeddings: &[f32], samples: &[Sample]) -> Result<Vec<Score>> {
        let ((classes, width), [rows, columns]) = (self.weight.dim(), BLOCK);
        let embeddings = ArrayView2::from_shape((samples.len(), width), embeddings)?;
        let mut scores = Vec::new();
        for (embeddings, samples) in embeddings.axis_chunks_iter(Axis(0), rows).zip(samples.chunks(rows)) {
            let block = |first: usize| -> Vec<PartialScore> {
                let own = first..classes.min(first + columns);
                let logits =
                    embeddings.dot(&self.weight.slice(s![own.clone(), ..]).t()) + self.bias.slice(s![own]);
                let each = logits.rows().into_iter().zip(samples);
                each.map(|(row, sample)| PartialScore::new(&row.to_vec(), first, sample)).collect()
            };
            let blocks: Vec<_> = (0..classes).into_par_iter().step_by(columns).map(block).collect();
            let joined = |row: usize| blocks.iter().map(|block| block[row]).reduce(PartialScore::join);
            scores.extend((0..samples.len()).filter_map(joined).map(PartialScore::score));
        }
        Ok(scores)
    }
}

#[cfg(test)]
mod tests {
    use ndarray::array;

    use super::*;

    fn labelled(labels: &[usize]) -> Vec<Sample> {
        labels.iter().enumerate().map(|(image, &label)| Sample::clean(image, label)).collect()
    }

    fn means(embeddings: &[f32], labels: &[usize], raw_features: bool) -> ClassMeans {
        let width = embeddings.len() / labels.len();
        let mut sums = ClassSums::new(labels[labels.len() - 1] + 1, width, raw_features);
        for (sample, embedding) in labelled(labels).chunks(1).zip(embeddings.chunks(width)) {
            sums.add(sample, embedding.into());
        }
        sums.into_means()
    }

    fn marks(means: &ClassMeans, embeddings: &[f32], labels: &[usize]) -> Marks {
        let (mut marks, samples) = (Marks::default(), labelled(labels));
        let scores = means.scores(embeddings, &samples).unwrap();
        marks.add(&samples, Scored { embeddings: embeddings.into(), scores });
        marks
    }

    fn of_logits(logits: &[[f32; 2]], labels: &[usize]) -> Marks {
        marks(&ClassMeans { weight: Array2::eye(2), bias: Array1::zeros(2) }, logits.as_flattened(), labels)
    }

    #[test]
    fn a_tie_goes_to_the_first_class() {
        let marks = of_logits(&[[1.0, 2.0], [3.0, 3.0], [3.0, 3.0], [-1.0, 0.0]], &[1, 0, 1, 0]);
        assert_eq!(marks.accuracy(), Some(0.5));
        assert_eq!(marks.misnamed, [Misnamed { image: 2, named: 0 }, Misnamed { image: 3, named: 1 }]);
    }

    #[test]
    fn the_cross_entropy_stands_huge_logits() {
        let loss = of_logits(&[[5.0, 5.0], [1e4, -1e4]], &[1, 1]).cross_entropy().unwrap();
        assert_eq!(loss, (f64::from(std::f32::consts::LN_2) + 2e4) / 2.0);
    }

    #[test]
    fn unit_means_ignore_the_length_of_each_embedding() {
        let means = means(&[100.0, 0.0, 0.0, 2.0, -3.0, 4.0], &[0, 0, 1], false);
        let expected = array![[0.5_f32.sqrt(), 0.5_f32.sqrt()], [-0.6, 0.8]];
        assert!((&means.weight - expected).iter().all(|error| error.abs() < 1e-6), "{}", means.weight);
        assert_eq!(means.bias, array![0.0, 0.0]);
    }

    #[test]
    fn raw_means_choose_by_distance() {
        let means = means(&[1.0, 3.0, 10.0], &[0, 0, 1], true);
        assert_eq!((&means.weight, &means.bias), (&array![[2.0], [10.0]], &array![-2.0, -50.0]));
        assert_eq!(marks(&means, &[5.9, 6.1], &[0, 1]).accuracy(), Some(1.0));
    }

    /// Class c lies at c % 700, so each of the last 600 ties with one in an earlier block.
    #[test]
    fn blocks_of_classes_and_samples_give_the_score_of_the_whole() {
        let labels: Vec<usize> = (0..1300).collect();
        let places: Vec<f32> = labels.iter().map(|class| (class % 700) as f32).collect();
        let marks = marks(&means(&places, &labels, true), &places, &labels);
        assert!(
            marks.misnamed.into_iter().eq((700..1300).map(|image| Misnamed { image, named: image - 700 }))
        );
        let chances =
            |own: &f32| places.iter().map(|it| (-f64::from(it - own).powi(2) / 2.0).exp()).sum::<f64>();
        let expected: f64 = places.iter().map(|own| chances(own).ln()).sum();
        assert!((marks.entropy / expected - 1.0).abs() < 1e-6, "{}, not {expected}", marks.entropy);
    }

    #[test]
    fn embeddings_are_kept_whole_or_not_at_all() {
        let (mut marks, mut kept) = (Marks::default(), Vec::new());
        for len in [MAX_KEPT, 1, 1] {
            marks.add(&labelled(&[0]), Scored { embeddings: vec![0.0; len], scores: Vec::new() });
            kept.push(marks.embeddings.len());
        }
        assert_eq!(kept, [MAX_KEPT, 0, 0]);
    }
}
