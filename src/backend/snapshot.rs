//! All that a session carries from one step to the next, in a form that no device's layout shapes.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};

use super::inspect::centre_tensor;
use super::{NonFinite, Session};
use crate::tape::instruction::Instruction;
use crate::tape::{Buffer, Role, StepState};

const WEIGHTS: &str = "weights.";
const CENTRES: &str = "centres";
const MOVED: &str = "centres_moved";

/// Values in PyTorch's layout.
#[derive(Clone, Debug, PartialEq)]
pub struct HostTensor {
    pub dimensions: Vec<usize>,
    pub values: Vec<f32>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct NamedTensors(pub BTreeMap<String, HostTensor>);

impl NamedTensors {
    pub fn insert(&mut self, name: String, dimensions: &[usize], values: Vec<f32>) {
        self.0.insert(name, HostTensor { dimensions: dimensions.into(), values });
    }

    /// Removes a tensor, which has to be there with these dimensions.
    pub fn take(&mut self, name: &str, dimensions: &[usize]) -> Result<Vec<f32>> {
        let found = self.0.remove(name).with_context(|| format!("it has no tensor {name:?}"))?;
        ensure!(
            found.dimensions == dimensions && found.values.len() == dimensions.iter().product::<usize>(),
            "its tensor {name:?} is {:?}, where the network needs {dimensions:?}",
            found.dimensions
        );
        Ok(found.values)
    }

    /// Like [`Self::take`], for weights.
    pub fn take_finite(&mut self, name: &str, dimensions: &[usize]) -> Result<Vec<f32>> {
        let values = self.take(name, dimensions)?;
        ensure!(
            values.iter().fold(true, |all, value| all & value.is_finite()),
            "its tensor {name:?} is not finite"
        );
        Ok(values)
    }

    /// Fails if any is left.
    pub fn finish(self) -> Result<()> {
        let Some(name) = self.0.keys().next() else { return Ok(()) };
        bail!("the network has no use for its tensor {name:?}")
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Snapshot {
    /// The steps taken, which also key the random numbers.
    pub step: u32,
    /// Improved Adam's shared rate memory.
    pub remembered_rate: f64,
    /// Each parameter as `weights.NAME`, the optimizer's state as `first.NAME` and so on, and the centres.
    pub tensors: NamedTensors,
}

impl Snapshot {
    /// The network's parameters under their own names. For improved Adam they are the look-ahead point.
    pub fn into_weights(self) -> NamedTensors {
        let weight = |(name, tensor): (String, _)| Some((name.strip_prefix(WEIGHTS)?.into(), tensor));
        NamedTensors(self.tensors.0.into_iter().filter_map(weight).collect())
    }
}

impl Session {
    /// Fails with [`NonFinite`] where there is nothing sound to go on from.
    pub fn snapshot(&mut self) -> Result<Snapshot> {
        let StepState { step, failed, .. } = self.state()?;
        ensure!(failed == 0, NonFinite { step: failed as usize });
        let (mut tensors, parameters) = (NamedTensors::default(), self.network.parameters().to_vec());
        let weights = self.working_weights()?;
        NonFinite::check_weights(&weights, step as usize)?;
        for (parameter, values) in parameters.iter().zip(weights) {
            tensors.insert(format!("{WEIGHTS}{}", parameter.name), &parameter.dimensions, values);
        }
        for (prefix, buffer) in self.optimizer_state() {
            for (parameter, values) in parameters.iter().zip(self.read_parameters(buffer)?) {
                if parameter.role != Role::Statistic {
                    tensors.insert(format!("{prefix}.{}", parameter.name), &parameter.dimensions, values);
                }
            }
        }
        if let Some((distances, centres)) = self.plan.distances.zip(self.centres()?) {
            let moved = self.read::<u8>(distances.moved)?.into_iter().map(f32::from).collect();
            tensors.insert(CENTRES.into(), &self.centre_dimensions(), centres);
            tensors.insert(MOVED.into(), &[self.network.classes()], moved);
        }
        Ok(Snapshot { step, remembered_rate: self.remembered_rate, tensors })
    }

    /// Takes a snapshot of the same network, loss and optimizer, from any device and precision. After a
    /// failure the session holds a part of it, and is of no more use.
    pub fn restore(&mut self, Snapshot { step, remembered_rate, mut tensors }: Snapshot) -> Result<()> {
        let parameters = self.network.parameters().to_vec();
        let weights =
            parameters.iter().map(|it| tensors.take(&format!("{WEIGHTS}{}", it.name), &it.dimensions));
        self.set_weights(&weights.collect::<Result<Vec<_>>>()?)?;
        for (prefix, buffer) in self.optimizer_state() {
            let state = parameters.iter().map(|it| match it.role {
                Role::Statistic => Ok(Vec::new()),
                _ => tensors.take(&format!("{prefix}.{}", it.name), &it.dimensions),
            });
            let flat =
                self.flatten(&state.collect::<Result<Vec<_>>>()?, buffer, |role| role != Role::Statistic);
            self.write_floats(buffer, &flat)?;
        }
        if let Some(distances) = self.plan.distances {
            let dimensions @ [classes, width] = self.centre_dimensions();
            self.write_tensor(centre_tensor(distances), width, &tensors.take(CENTRES, &dimensions)?)?;
            let moved: Vec<u8> =
                tensors.take(MOVED, &[classes])?.iter().map(|&it| (it != 0.0).into()).collect();
            self.write(distances.moved, &moved)?;
        }
        tensors.finish()?;
        self.remembered_rate = remembered_rate;
        self.write(self.plan.feed.state, &[StepState { step, slot: 0, failed: 0 }])
    }

    fn centre_dimensions(&self) -> [usize; 2] {
        [self.network.classes(), self.network.shape(self.network.embedding()).channels]
    }

    /// The flat buffers that the optimizer keeps. Checkpoints hold them under these names.
    fn optimizer_state(&self) -> Vec<(&'static str, Buffer)> {
        let updates = self.plan.instructions().iter().filter_map(|instruction| match instruction {
            Instruction::Update(it) => Some([
                ("first", Some(it.first)),
                ("second", it.second),
                ("peak", it.peak),
                ("velocity", it.velocity),
                ("rate_memory", it.rate_memory),
            ]),
            _ => None,
        });
        updates.flatten().filter_map(|(name, buffer)| Some((name, buffer?))).collect()
    }
}
