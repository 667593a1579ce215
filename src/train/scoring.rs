//! Top-1 accuracy, and the nearest-class-mean rule for a loss that trains no classifier.

use anyhow::{Context, Result};
use ndarray::{Array1, Array2, ArrayView1, ArrayView2, ArrayViewMut1, Axis};

use crate::tape::{Loss, Network, ParameterId, Sample, Weights};

/// The share of samples whose label has the highest of their row of scores. A tie goes to the first class.
pub fn top_one(scores: &[f32], classes: usize, samples: &[Sample]) -> f64 {
    let is_right = |(row, sample): &(&[f32], &Sample)| {
        let (before, from) = row.split_at(sample.label as usize);
        before.iter().all(|&score| score < from[0]) && from.iter().all(|&score| score <= from[0])
    };
    scores.chunks_exact(classes).zip(samples).filter(is_right).count() as f64 / samples.len() as f64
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

fn scale_to_unit_length(mut vector: ArrayViewMut1<f32>) {
    let length = vector.dot(&vector).sqrt();
    vector /= length.max(Loss::SMALLEST_LENGTH as f32);
}

#[cfg(test)]
mod tests {
    use ndarray::array;

    use super::*;

    fn labelled(labels: &[usize]) -> Vec<Sample> {
        labels.iter().map(|&label| Sample::clean(0, label)).collect()
    }

    #[test]
    fn a_tie_goes_to_the_first_class_and_nan_is_never_right() {
        let scores = [[1.0, 2.0], [3.0, 3.0], [3.0, 3.0], [f32::NAN, 0.0]].concat();
        assert_eq!(top_one(&scores, 2, &labelled(&[1, 0, 1, 0])), 0.5);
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
        assert_eq!(top_one(&means.scores(&[5.9, 6.1]).unwrap(), 2, &labelled(&[0, 1])), 1.0);
    }
}
