//! A network's named tensors and their starting values.

use rayon::prelude::*;

use crate::random::{Purpose, Random, normal_pair};

/// A parameter's position in [`super::Network::parameters`] and in [`Weights`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ParameterId(pub(crate) usize);

impl ParameterId {
    pub const fn index(self) -> usize {
        self.0
    }
}

/// The values of each parameter of a network, in order, in PyTorch's layouts.
pub type Weights = Vec<Vec<f32>>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// A convolution or linear weight: trained, with weight decay.
    Filter,
    /// A bias, or batch norm's scale or shift: trained, without weight decay.
    Vector,
    /// A running statistic of batch norm: it has no gradient.
    Statistic,
}

/// The distribution of a parameter's starting values.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Start {
    Constant(f64),
    Uniform { bound: f64 },
    Normal { deviation: f64 },
}

#[derive(Clone, Debug, PartialEq)]
pub struct Parameter {
    /// Its key in PyTorch's `state_dict`.
    pub name: String,
    pub dimensions: Vec<usize>,
    pub role: Role,
    pub start: Start,
}

impl Parameter {
    pub fn elements(&self) -> usize {
        self.dimensions.iter().product()
    }

    /// The values depend on the name and not on the position, so layers that two models share start alike.
    pub fn starting_values(&self, seed: u64) -> Vec<f32> {
        const CHUNK: usize = 1 << 14;
        let name_hash = self.name.bytes().fold(0x811C_9DC5_u32, |hash, byte| {
            (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193) // FNV-1a
        });
        let mut values = vec![0.0; self.elements()];
        values.par_chunks_mut(CHUNK).enumerate().for_each(|(index, chunk)| {
            let mut random = Random::new(seed, Purpose::Weights, u64::from(name_hash) << 32 | index as u64);
            for pair in chunk.chunks_mut(2) {
                let drawn = match self.start {
                    Start::Constant(value) => [value; 2],
                    Start::Uniform { bound } => [(); 2].map(|()| (2.0 * random.uniform() - 1.0) * bound),
                    Start::Normal { deviation } => {
                        normal_pair(random.word(), random.word()).map(|z| z * deviation)
                    }
                };
                pair.iter_mut().zip(drawn).for_each(|(value, drawn)| *value = drawn as f32);
            }
        });
        values
    }
}
