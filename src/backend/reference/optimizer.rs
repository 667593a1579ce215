//! Improved Adam, Adam and SGD, a weight at a time.

use crate::tape::{Optimizer, OptimizerKind, Parameter, RateMemory, Role};

/// What the optimizers remember of one weight.
#[derive(Clone, Copy, Default)]
struct Memory {
    mean: f64,
    mean_square: f64,
    peak_square: f64,
    rate: f64,
    velocity: f64,
}

/// Empty until the first update.
#[derive(Clone, Default)]
pub struct OptimizerState {
    memories: Vec<Vec<Memory>>,
}

impl OptimizerState {
    /// Takes step `step`, counted from 1.
    pub fn update(
        &mut self,
        optimizer: &Optimizer,
        parameters: &[Parameter],
        weights: &mut [Vec<f64>],
        gradients: &[Vec<f64>],
        rate: f64,
        step: u32,
    ) {
        let corrections = optimizer.decay_rates.map(|decay| 1.0 - decay.powf(step.into()));
        let norm = gradients.iter().flatten().map(|gradient| gradient * gradient).sum::<f64>().sqrt();
        let kept = optimizer.clip.map_or(1.0, |limit| (limit / (norm + Optimizer::CLIP_EPSILON)).min(1.0));
        self.memories.resize(parameters.len(), Vec::new());
        for (index, parameter) in parameters.iter().enumerate() {
            let decay = match parameter.role {
                Role::Filter => optimizer.weight_decay,
                Role::Vector => 0.0,
                Role::Statistic => continue,
            };
            let memories = &mut self.memories[index];
            memories.resize(parameter.elements(), Memory::default());
            for ((weight, gradient), memory) in weights[index].iter_mut().zip(&gradients[index]).zip(memories)
            {
                *weight += memory.step(optimizer, kept * gradient + decay * *weight, rate, corrections);
            }
        }
    }

    pub fn settle(&self, optimizer: &Optimizer, weights: &[Vec<f64>]) -> Vec<Vec<f64>> {
        let mut settled = weights.to_vec();
        for (weights, memories) in settled.iter_mut().zip(&self.memories) {
            for (weight, memory) in weights.iter_mut().zip(memories) {
                *weight -= optimizer.momentum * memory.velocity;
            }
        }
        settled
    }
}

impl Memory {
    /// Returns the change of the working weight.
    fn step(&mut self, optimizer: &Optimizer, gradient: f64, rate: f64, corrections: [f64; 3]) -> f64 {
        let Optimizer { decay_rates: [c1, c2, c3], delta, momentum, .. } = *optimizer;
        if optimizer.kind == OptimizerKind::Sgd {
            self.mean = momentum * self.mean + gradient;
            return -rate * self.mean;
        }
        self.mean = c1 * self.mean + (1.0 - c1) * gradient;
        self.mean_square = c2 * self.mean_square + (1.0 - c2) * gradient * gradient;
        let mean = self.mean / corrections[0];
        if optimizer.kind == OptimizerKind::Adam {
            return -rate * mean / ((self.mean_square / corrections[1]).sqrt() + delta);
        }
        self.peak_square = self.peak_square.max(self.mean_square);
        let root = (self.peak_square + delta).sqrt();
        let mut remember = |rate: f64| {
            self.rate = c3 * self.rate + (1.0 - c3) * rate;
            rate.min(self.rate)
        };
        let update = match optimizer.rate_memory {
            RateMemory::Shared => -remember(rate) * mean / root,
            RateMemory::PerWeight => -remember(rate / root) * mean,
        };
        self.velocity = momentum * self.velocity + update;
        update + momentum * self.velocity
    }
}
