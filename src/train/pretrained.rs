//! The weights that `--init` starts a run from.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};

use super::{Checkpoint, Flags};
use crate::backend::{NamedTensors, unit_classifier};
use crate::data::{Dataset, Origin, Template};
use crate::files::tensor_file::{self, CHECKPOINT_KEY};
use crate::files::{BATCH_COUNTER, Description};
use crate::models::{Architecture, Model};
use crate::tape::{Network, Op, Parameter, Weights};

pub struct Pretrained {
    path: PathBuf,
    /// `None` for a network that is not built in, or a file from another program.
    architecture: Option<Architecture>,
    template: Option<Template>,
    classes: Option<Vec<String>>,
    tensors: NamedTensors,
    /// Its classifier is by cosine, with rows that are not yet at unit length.
    has_raw_rows: bool,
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
        let read = || Self::from_bytes(path, &tensor_file::open(path)?);
        read().with_context(|| format!("cannot start from {path:?}"))
    }

    fn from_bytes(path: &Path, bytes: &[u8]) -> Result<Self> {
        let (path, metadata) = (path.to_path_buf(), tensor_file::metadata(bytes)?);
        if metadata.contains_key(CHECKPOINT_KEY) {
            let Checkpoint { run, state } = Checkpoint::open(&path)?;
            let settings = run.read_settings()?;
            return Ok(Self {
                path,
                architecture: Some(settings.architecture),
                template: settings.framing().alignment,
                classes: Some(run.classes),
                tensors: state.session.into_weights()?,
                has_raw_rows: settings.recipe.loss.cosine_margin.is_some(),
            });
        }
        let description = Description::read(&metadata)?;
        Ok(Self {
            path,
            architecture: description.as_ref().and_then(|it| it.architecture),
            template: description.as_ref().and_then(|it| it.framing.template(it.crop_size)),
            classes: description.map(|it| it.classes),
            tensors: tensor_file::tensors(bytes, |name| name.ends_with(BATCH_COUNTER))?,
            has_raw_rows: false,
        })
    }

    /// Why `data` may not lie in its images as the faces that it was trained on did.
    pub fn doubt(&self, data: &Dataset) -> Option<String> {
        let template = self.template.filter(|_| data.framing.alignment.is_none())?;
        let Origin { name, size: (width, height), .. } =
            data.sized().find(|it| !template.may_have_cut(it.size, data.framing.input))?;
        Some(format!(
            "{:?} was trained on faces aligned to {template}, and {name:?} is {width}×{height}: unaligned photos need \
             --landmarks",
            self.path
        ))
    }

    /// Gives its model, levels, input and preparation of images to flags that leave them open.
    pub fn fill(&self, flags: &mut Flags) {
        flags.template = flags.template.or(self.template.filter(|_| flags.landmarks.is_some()));
        let Some(Architecture { model, levels, input, preprocessing }) = self.architecture else { return };
        flags.preprocessing.get_or_insert(preprocessing);
        flags.step.input.get_or_insert(input);
        if *flags.step.model.get_or_insert(model) == Model::Lmrn {
            flags.step.levels.get_or_insert(if model == Model::Lmrn { levels } else { 1 });
        }
    }

    /// Fails unless every tensor of the backbone fits `network`: none is left at random, and none is dropped.
    pub fn into_weights(self, network: &Network, classes: &[String], seed: u64) -> Result<(Weights, Head)> {
        let head = if self.classes.as_deref() == Some(classes) { Head::Kept } else { Head::New };
        let holds = self.architecture.map_or(
            String::new(),
            |Architecture { model, levels, input, .. }| match model {
                Model::Lmrn => format!(", which holds {model} with {levels} levels at {input}"),
                _ => format!(", which holds {model} at {input}"),
            },
        );
        let weights = fit(self.tensors, network, head, seed);
        let mut weights = weights.with_context(|| format!("cannot start from {:?}{holds}", self.path))?;
        if self.has_raw_rows && head == Head::Kept {
            unit_classifier(network, &mut weights);
        }
        Ok((weights, head))
    }
}

fn fit(mut tensors: NamedTensors, network: &Network, head: Head, seed: u64) -> Result<Weights> {
    let fresh = match (head, network.op(network.logits())) {
        (Head::Kept, _) => None,
        // By its name, since a classifier by cosine has a bias that it does not read.
        (Head::New, Op::Linear { weight, .. }) => {
            network.parameters()[weight.index()].name.strip_suffix("weight")
        }
        (Head::New, _) => bail!("the network has no linear classifier to replace"),
    };
    let take = |parameter: &Parameter| {
        if matches!(fresh.and_then(|layer| parameter.name.strip_prefix(layer)), Some("weight" | "bias")) {
            tensors.0.remove(&parameter.name);
            return Ok(parameter.starting_values(seed));
        }
        tensors.take_finite(&parameter.name, &parameter.dimensions)
    };
    let weights = network.parameters().iter().map(take).collect::<Result<_>>()?;
    tensors.finish().map(|()| weights)
}
