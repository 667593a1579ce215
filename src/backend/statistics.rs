//! Batch norm's running statistics, early in a run.

use anyhow::Result;

use super::Session;
use crate::tape::{NORM_MOMENTUM, Parameter, Role, Start};

/// The constant that a running statistic starts from.
fn blank(parameter: &Parameter) -> Option<f64> {
    match (parameter.role, parameter.start) {
        (Role::Statistic, Start::Constant(value)) => Some(value),
        _ => None,
    }
}

impl Session {
    /// Whether these weights have statistics that no batch has moved.
    pub(crate) fn are_statistics_blank(&self, weights: &[Vec<f32>]) -> bool {
        let mut each = self.network.parameters().iter().zip(weights);
        each.all(|(it, values)| blank(it).is_none_or(|blank| values.iter().all(|&it| f64::from(it) == blank)))
    }

    /// Takes the starting mean of 0 and variance of 1 out of statistics that have followed `steps` batches. They
    /// fade only by a tenth a step, and a first layer's true variance can be a thousandth.
    ///
    /// Up to ten steps it changes nothing and returns false, so that such a run can be checked against PyTorch.
    pub(crate) fn forget_blank_statistics(&mut self, steps: usize) -> Result<bool> {
        if steps as f64 * NORM_MOMENTUM <= 1.0 {
            return Ok(false);
        }
        let (left, buffer) = ((1.0 - NORM_MOMENTUM).powf(steps as f64), self.plan.statistics);
        let mut flat = self.read_floats(buffer)?;
        for (parameter, layout) in self.network.parameters().iter().zip(self.plan.layouts()) {
            let Some(blank) = blank(parameter) else { continue };
            // Rounding must not leave a negative variance.
            let least = if blank > 0.0 { 0.0 } else { f32::NEG_INFINITY };
            layout.for_each(|_, position| {
                let learnt = (f64::from(flat[position]) - left * blank) / (1.0 - left);
                flat[position] = (learnt as f32).clamp(least, f32::INFINITY);
            });
        }
        self.write_floats(buffer, &flat).map(|()| true)
    }
}
