//! A session's weights, between PyTorch's layouts and the device's. They move piece by piece.

use anyhow::{Result, ensure};
use ndarray::ArrayViewMut1;

use super::Session;
use crate::tape::{Buffer, Loss, Network, Phase, Role, Weights};

impl Session {
    /// Replaces the weights that training works on, and the running statistics.
    pub fn set_weights(&mut self, weights: &[Vec<f32>]) -> Result<()> {
        let sizes = self.network.parameters().iter().map(|parameter| parameter.elements());
        ensure!(weights.iter().map(Vec::len).eq(sizes), "the weights do not fit the network");
        weights.iter().enumerate().try_for_each(|(index, values)| self.set_parameter(index, values))
    }

    /// Sets [`Network::starting_weights`], one parameter at a time.
    pub fn draw_weights(&mut self, seed: u64) -> Result<()> {
        (0..self.plan.layouts().len()).try_for_each(|index| {
            self.set_parameter(index, &self.network.parameters()[index].starting_values(seed))
        })
    }

    /// The weights to save: without improved Adam's look-ahead, with the running statistics, and with unit rows in
    /// a classifier by cosine.
    pub fn weights(&mut self) -> Result<Weights> {
        self.run(Phase::Settle)?;
        let mut weights = self.read_parameters(self.plan.settled)?;
        if self.network.cosine_scale().is_some() {
            unit_classifier(&self.network, &mut weights);
        }
        Ok(weights)
    }

    pub(super) fn set_parameter(&mut self, index: usize, values: &[f32]) -> Result<()> {
        let set = self.plan.weights;
        let buffers = match self.network.parameters()[index].role {
            Role::Statistic => vec![self.plan.statistics],
            _ => [set.exact].into_iter().chain(set.rounded).collect(),
        };
        self.write_parameter(index, &buffers, values)
    }

    /// Writes its share of each of these flat buffers.
    pub(super) fn write_parameter(&mut self, index: usize, buffers: &[Buffer], values: &[f32]) -> Result<()> {
        for piece in self.plan.layouts()[index].pieces() {
            let mut flat = vec![0.0; piece.range().len()];
            piece.for_each(|index, position| flat[position] = values[index]);
            buffers.iter().try_for_each(|buffer| self.write_floats(buffer.slice(piece.range()), &flat))?;
        }
        Ok(())
    }

    /// Its share of the flat buffer `trained`, or of the running statistics.
    pub(super) fn read_parameter(&mut self, index: usize, trained: Buffer) -> Result<Vec<f32>> {
        let parameter = &self.network.parameters()[index];
        let buffer = if parameter.role == Role::Statistic { self.plan.statistics } else { trained };
        let mut values = vec![0.0; parameter.elements()];
        for piece in self.plan.layouts()[index].pieces() {
            let flat = self.read_floats(buffer.slice(piece.range()))?;
            piece.for_each(|index, position| values[index] = flat[position]);
        }
        Ok(values)
    }

    pub(super) fn read_parameters(&mut self, trained: Buffer) -> Result<Weights> {
        (0..self.plan.layouts().len()).map(|index| self.read_parameter(index, trained)).collect()
    }
}

/// Scales each row of the classifier to unit length, so that as a plain linear layer it ranks the classes by cosine.
pub(crate) fn unit_classifier(network: &Network, weights: &mut Weights) {
    let Some((weight, _)) = network.classifier() else { return };
    let values = &mut weights[weight.index()];
    let width = values.len() / network.classes();
    values.chunks_mut(width).for_each(|row| scale_to_unit_length(row.into()));
}

/// A vector of zeros stays as it is.
pub fn scale_to_unit_length(mut vector: ArrayViewMut1<f32>) {
    let length = vector.dot(&vector).sqrt();
    vector /= length.max(Loss::SMALLEST_LENGTH as f32);
}
