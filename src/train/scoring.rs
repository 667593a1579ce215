//! Scoring held-out images, and the nearest-class-mean rule for a loss that trains no classifier.

use anyhow::{Context, Result};
use ndarray::{Array1, Array2, ArrayView1, ArrayView2, ArrayViewMut1, Axis};

use super::Misnamed;
use crate::backend::Inferred;
use crate::tape::{Loss, Network, ParameterId, Sample, Weights};

/// How the held-out images fared. The default stands for none.
#[derive(Default)]
pub struct Marks {
    pub accuracy: Option<f64>,
    pub cross_entropy: Option<f64>,
    pub misnamed: Vec<Misnamed>,
    pub embeddings: Vec<f32>,
}

impl Marks {
    /// Each sample is named by the highest of its logits, which are finite. A tie goes to the first class.
    pub fn new(Inferred { embeddings, logits }: Inferred, samples: &[Sample]) -> Self {
        let (mut entropy, mut misnamed) = (0.0, Vec::new());
        for (row, sample) in logits.chunks_exact(logits.len() / samples.len()).zip(samples) {
            let named = best_class(row.into());
            let below_top = |logit: f32| f64::from(logit) - f64::from(row[named]);
            let sum: f64 = row.iter().map(|&logit| below_top(logit).exp()).sum();
            entropy += sum.ln() - below_top(row[sample.label as usize]);
            if named != sample.label as usize {
                misnamed.push(Misnamed { image: sample.image as usize, named });
            }
        }
        let count = samples.len() as f64;
        let accuracy = Some((count - misnamed.len() as f64) / count);
        Self { accuracy, cross_entropy: Some(entropy / count), misnamed, embeddings }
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

    pub fn overwrite(self, weights: &mut Weights, means: &ClassMeans) {
        weights[self.weight.index()] = means.weight.iter().copied().collect();
        if let Some(bias) = self.bias {
            weights[bias.index()] = means.bias.to_vec();
        }
    }
}

/// A linear rule whose highest score goes to the class with the nearest mean embedding.
pub struct ClassMeans {
    weight: Array2<f32>,
    bias: Array1<f32>,
}

impl ClassMeans {
    /// `embeddings` has a row for each sample.
    pub fn new(embeddings: &[f32], samples: &[Sample], classes: usize, raw_features: bool) -> Self {
        let width = embeddings.len() / samples.len();
        let mut weight = Array2::<f32>::zeros((classes, width));
        let mut counts = Array1::<f32>::zeros(classes);
        for (embedding, sample) in embeddings.chunks_exact(width).zip(samples) {
            let mut embedding = ArrayView1::from(embedding).to_owned();
            if !raw_features {
                scale_to_unit_length(embedding.view_mut());
            }
            weight.row_mut(sample.label as usize).scaled_add(1.0, &embedding);
            counts[sample.label as usize] += 1.0;
        }
        weight /= &counts.mapv(|count| count.max(1.0)).insert_axis(Axis(1));
        if raw_features {
            // −|e − m|² / 2 is e·m − |m|² / 2, less a term that is the same for every class.
            return Self { bias: weight.map_axis(Axis(1), |mean| -mean.dot(&mean) / 2.0), weight };
        }
        weight.rows_mut().into_iter().for_each(scale_to_unit_length);
        Self { weight, bias: Array1::zeros(classes) }
    }

    pub fn scores(&self, embeddings: &[f32]) -> Result<Vec<f32>> {
        let width = self.weight.ncols();
        let embeddings = ArrayView2::from_shape((embeddings.len() / width, width), embeddings)?;
        Ok((embeddings.dot(&self.weight.t()) + &self.bias).iter().copied().collect())
    }
}

/// A vector of zeros stays as it is.
pub fn scale_to_unit_length(mut vector: ArrayViewMut1<f32>) {
    let length = vector.dot(&vector).sqrt();
    vector /= length.max(Loss::SMALLEST_LENGTH as f32);
}

#[cfg(test)]
mod tests {
    use ndarray::array;

    use super::*;

    fn labelled(labels: &[usize]) -> Vec<Sample> {
        labels.iter().enumerate().map(|(image, &label)| Sample::clean(image, label)).collect()
    }

    fn marks(logits: Vec<f32>, labels: &[usize]) -> Marks {
        Marks::new(Inferred { logits, embeddings: Vec::new() }, &labelled(labels))
    }

    #[test]
    fn a_tie_goes_to_the_first_class() {
        let marks = marks([[1.0, 2.0], [3.0, 3.0], [3.0, 3.0], [-1.0, 0.0]].concat(), &[1, 0, 1, 0]);
        assert_eq!(marks.accuracy, Some(0.5));
        assert_eq!(marks.misnamed, [Misnamed { image: 2, named: 0 }, Misnamed { image: 3, named: 1 }]);
    }

    #[test]
    fn the_cross_entropy_stands_huge_logits() {
        let loss = marks([[5.0, 5.0], [1e4, -1e4]].concat(), &[1, 1]).cross_entropy.unwrap();
        assert!((loss - (2.0_f64.ln() + 2e4) / 2.0).abs() < 1e-9, "{loss}");
    }

    #[test]
    fn unit_means_ignore_the_length_of_each_embedding() {
        let means = ClassMeans::new(&[100.0, 0.0, 0.0, 2.0, -3.0, 4.0], &labelled(&[0, 0, 1]), 2, false);
        let expected = array![[0.5_f32.sqrt(), 0.5_f32.sqrt()], [-0.6, 0.8]];
        assert!((&means.weight - expected).iter().all(|error| error.abs() < 1e-6), "{}", means.weight);
        assert_eq!(means.bias, array![0.0, 0.0]);
    }

    #[test]
    fn raw_means_choose_by_distance() {
        let means = ClassMeans::new(&[1.0, 3.0, 10.0], &labelled(&[0, 0, 1]), 2, true);
        assert_eq!((&means.weight, &means.bias), (&array![[2.0], [10.0]], &array![-2.0, -50.0]));
        assert_eq!(marks(means.scores(&[5.9, 6.1]).unwrap(), &[0, 1]).accuracy, Some(1.0));
    }
}
