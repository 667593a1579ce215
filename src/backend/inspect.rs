//! Looking inside a step. Tensors are NHWC without padding. All but variables need
//! [`crate::tape::Placement::Separate`] to be read afterwards.

use anyhow::{Context, Result, ensure};

use super::Session;
use crate::tape::instruction::{Distances, Tensor};
use crate::tape::{Role, Value, Weights};

pub(super) fn centre_tensor(distances: Distances) -> Tensor {
    Tensor { buffer: distances.centres, ..distances.embedding.values }
}

impl Session {
    /// A value of the last training pass, or `None` if it was fused away.
    pub fn value(&mut self, value: Value) -> Result<Option<Vec<f32>>> {
        self.read_value(self.plan.tensors.get(&value).copied(), value)
    }

    /// The gradient by a value, or `None` if it was fused away or has none.
    pub fn value_gradient(&mut self, value: Value) -> Result<Option<Vec<f32>>> {
        self.read_value(self.plan.tensor_gradients.get(&value).copied(), value)
    }

    /// Sets a variable, rounded to the job's precision.
    pub fn set_variable(&mut self, variable: Value, values: &[f32]) -> Result<()> {
        self.write_value(self.plan.tensors.get(&variable).copied(), variable, values)
    }

    /// Sets the gradient of the logits, for [`crate::tape::Objective::GivenGradient`].
    pub fn set_output_gradient(&mut self, values: &[f32]) -> Result<()> {
        let logits = self.network.logits();
        self.write_value(self.plan.tensor_gradients.get(&logits).copied(), logits, values)
    }

    /// The last step's gradients, summed over its batches, unclipped and without weight decay. A running
    /// statistic's is all zeros.
    pub fn gradients(&mut self) -> Result<Weights> {
        ensure!(self.plan.job.trains(), "a job for inference has no gradients");
        let mut gradients = self.read_parameters(self.plan.gradients)?;
        for (gradient, parameter) in gradients.iter_mut().zip(self.network.parameters()) {
            if parameter.role == Role::Statistic {
                gradient.fill(0.0);
            }
        }
        Ok(gradients)
    }

    /// The weights that the next gradient is taken at: for improved Adam, the look-ahead point.
    pub fn working_weights(&mut self) -> Result<Weights> {
        self.read_parameters(self.plan.weights.exact)
    }

    /// One row a class, if the loss has centres.
    pub fn centres(&mut self) -> Result<Option<Vec<f32>>> {
        self.read_value(self.plan.distances.map(centre_tensor), self.network.embedding())
    }

    fn read_value(&mut self, tensor: Option<Tensor>, value: Value) -> Result<Option<Vec<f32>>> {
        let channels = self.network.shape(value).channels;
        tensor.map(|tensor| self.read_tensor(tensor, channels)).transpose()
    }

    fn write_value(&mut self, tensor: Option<Tensor>, value: Value, values: &[f32]) -> Result<()> {
        let tensor = tensor.context("the objective does not depend on this value")?;
        let shape = self.network.shape(value);
        ensure!(
            values.len() == self.plan.job.batch * shape.elements(),
            "the values are not a batch of {shape}"
        );
        self.write_tensor(tensor, shape.channels, values)
    }
}
