//! A session's weights, between PyTorch's layouts and the device's.

use anyhow::{Result, ensure};
use rayon::prelude::*;

use super::Session;
use crate::tape::{Buffer, Phase, Role, Weights};

impl Session {
    /// Replaces the weights that training works on, and the running statistics.
    pub fn set_weights(&mut self, weights: &[Vec<f32>]) -> Result<()> {
        let sizes = self.network.parameters().iter().map(|parameter| parameter.elements());
        ensure!(weights.iter().map(Vec::len).eq(sizes), "the weights do not fit the network");
        let (set, statistics) = (self.plan.weights, self.plan.statistics);
        let trained = self.flatten(weights, set.exact, |role| role != Role::Statistic);
        for buffer in [set.exact].into_iter().chain(set.rounded) {
            self.write_floats(buffer, &trained)?;
        }
        self.write_floats(statistics, &self.flatten(weights, statistics, |role| role == Role::Statistic))
    }

    /// The weights to save: without improved Adam's look-ahead, and with the running statistics.
    pub fn weights(&mut self) -> Result<Weights> {
        self.run(Phase::Settle)?;
        self.read_parameters(self.plan.settled)
    }

    /// Lays the parameters that `buffer` holds out as the device does.
    pub(super) fn flatten(&self, weights: &[Vec<f32>], buffer: Buffer, holds: fn(Role) -> bool) -> Vec<f32> {
        let mut flat = vec![0.0; buffer.len];
        for ((parameter, layout), values) in
            self.network.parameters().iter().zip(self.plan.layouts()).zip(weights)
        {
            if holds(parameter.role) {
                layout.for_each(|index, position| flat[position] = values[index]);
            }
        }
        flat
    }

    /// Splits a flat buffer into PyTorch's layouts, and fills in the running statistics.
    pub(super) fn read_parameters(&mut self, trained: Buffer) -> Result<Weights> {
        let (trained, statistics) = (self.read_floats(trained)?, self.read_floats(self.plan.statistics)?);
        let parameters = self.network.parameters().par_iter().zip(self.plan.layouts());
        Ok(parameters
            .map(|(parameter, layout)| {
                let flat = if parameter.role == Role::Statistic { &statistics } else { &trained };
                let mut values = vec![0.0; parameter.elements()];
                layout.for_each(|index, position| values[index] = flat[position]);
                values
            })
            .collect())
    }
}
