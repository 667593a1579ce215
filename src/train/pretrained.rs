//! The weights that `--init` starts a run from.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use clap::ValueEnum;

use super::flags::parse_shape;
use super::model_file::{BATCH_COUNTER, FORMAT_VERSION};
use super::{Checkpoint, StepFlags, tensor_file};
use crate::backend::NamedTensors;
use crate::models::{Architecture, Model};
use crate::tape::{Network, Op, Weights};

pub struct Pretrained {
    path: PathBuf,
    /// `None` for a network that is not built in, or a file from another program.
    architecture: Option<Architecture>,
    classes: Option<Vec<String>>,
    tensors: NamedTensors,
}

/// What became of the classifier.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Head {
    /// The people are the same.
    Kept,
    /// It starts afresh, as in a run from nothing.
    New,
}

impl Pretrained {
    /// Reads a model or a checkpoint.
    pub fn read(path: &Path) -> Result<Self> {
        let read = || {
            ensure!(!path.is_dir(), "it is a folder: give a file, such as a run's model.safetensors");
            Self::from_bytes(path, &fs::read(path)?)
        };
        read().with_context(|| format!("cannot start from {path:?}"))
    }

    fn from_bytes(path: &Path, bytes: &[u8]) -> Result<Self> {
        let (path, metadata) = (path.into(), tensor_file::metadata(bytes)?);
        if Checkpoint::is_described_by(&metadata) {
            let Checkpoint { run, state } = Checkpoint::from_bytes(bytes)?;
            let architecture = Some(run.read_settings()?.architecture);
            return Ok(Self {
                path,
                architecture,
                classes: Some(run.classes),
                tensors: state.session.into_weights(),
            });
        }
        tensor_file::check_version(&metadata, FORMAT_VERSION)?;
        let architecture = || {
            Some(Architecture {
                model: Model::from_str(metadata.get("model")?, false).ok()?,
                levels: metadata.get("levels")?.parse().ok()?,
                input: parse_shape(metadata.get("input")?).ok()?,
            })
        };
        Ok(Self {
            path,
            architecture: architecture(),
            classes: metadata.get("classes").and_then(|list| serde_json::from_str(list).ok()),
            tensors: tensor_file::tensors(bytes, |name| name.ends_with(BATCH_COUNTER))?,
        })
    }

    /// Gives its model, levels and input to flags that leave them open.
    pub fn fill(&self, flags: &mut StepFlags) {
        let Some(Architecture { model, levels, input }) = self.architecture else { return };
        flags.input.get_or_insert(input);
        if *flags.model.get_or_insert(model) == Model::Lmrn {
            flags.levels.get_or_insert(if model == Model::Lmrn { levels } else { 1 });
        }
    }

    /// Fails unless every tensor of the backbone fits `network`: none is left at random, and none is dropped.
    pub fn into_weights(self, network: &Network, classes: &[String], seed: u64) -> Result<(Weights, Head)> {
        let head = if self.classes.as_deref() == Some(classes) { Head::Kept } else { Head::New };
        let holds =
            self.architecture.map_or(String::new(), |Architecture { model, levels, input }| match model {
                Model::Lmrn => format!(", which holds {model} with {levels} levels at {input}"),
                _ => format!(", which holds {model} at {input}"),
            });
        let weights = fit(self.tensors, network, head, seed);
        Ok((weights.with_context(|| format!("cannot start from {:?}{holds}", self.path))?, head))
    }
}

fn fit(mut tensors: NamedTensors, network: &Network, head: Head, seed: u64) -> Result<Weights> {
    let fresh = match (head, network.op(network.logits())) {
        (Head::Kept, _) => [None; 2],
        (Head::New, Op::Linear { weight, bias, .. }) => [Some(weight), bias].map(|id| Some(id?.index())),
        (Head::New, _) => bail!("the network has no linear classifier to replace"),
    };
    let mut weights = network.starting_weights(seed);
    for (index, (parameter, values)) in network.parameters().iter().zip(&mut weights).enumerate() {
        if fresh.contains(&Some(index)) {
            tensors.0.remove(&parameter.name);
            continue;
        }
        *values = tensors.take(&parameter.name, &parameter.dimensions)?;
        ensure!(
            values.iter().all(|value| value.is_finite()),
            "its tensor {:?} is not finite",
            parameter.name
        );
    }
    tensors.finish().map(|()| weights)
}
