//! `model.safetensors`: the weights under PyTorch's names, with what it takes to use them.

use std::fs::File;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use ndarray::{Array2, ArrayView1, ArrayView2};
use rayon::prelude::*;
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use serde_json::json;
use xxhash_rust::xxh3::{xxh3_64, xxh3_128};

use super::description::THRESHOLD_KEY;
use super::tensor_file::{self, Metadata};
use super::{Description, Threshold, whole_file};
use crate::data::{Framing, Template};
use crate::models::Architecture;
use crate::tape::{Network, Weights};

pub(crate) const BATCH_COUNTER: &str = "num_batches_tracked";

/// A trained network, and how images are prepared for it.
#[derive(Clone, Debug)]
pub struct SavedModel {
    /// `None` for a network that is not built in.
    pub architecture: Option<Architecture>,
    pub network: Network,
    /// A classifier by cosine has unit rows here, so that it ranks the classes alike as a plain linear layer.
    pub weights: Weights,
    pub framing: Framing,
    /// The people that it was trained on, in the order of the classifier's rows.
    pub classes: Vec<String>,
    /// What its batch norms count as their batches.
    pub steps: usize,
    /// The width and height of its training images, if they all had the same.
    pub crop_size: Option<(u32, u32)>,
    pub threshold: Option<Threshold>,
}

/// The layer that turns an embedding into a score for each class.
pub struct LinearClassifier<'a> {
    /// A row a class.
    pub weight: ArrayView2<'a, f32>,
    pub bias: Option<ArrayView1<'a, f32>>,
}

impl LinearClassifier<'_> {
    /// A row of scores for each raw embedding.
    pub fn scores(&self, embeddings: ArrayView2<f32>) -> Array2<f32> {
        let mut scores = embeddings.dot(&self.weight.t());
        self.bias.iter().for_each(|bias| scores += bias);
        scores
    }
}

impl SavedModel {
    /// Opens a built-in model.
    pub fn read(path: &Path) -> Result<Self> {
        Self::read_as(path, |architecture, classes| {
            let own = "it holds a network that is not built in, which only SavedModel::read_as opens";
            architecture.context(own)?.network(classes, 0.0)
        })
    }

    /// Opens any model. `build` gets its architecture and its number of classes, and returns its network.
    pub fn read_as(
        path: &Path,
        build: impl FnOnce(Option<Architecture>, usize) -> Result<Network>,
    ) -> Result<Self> {
        let read = || Self::from_bytes(&tensor_file::open(path)?, build);
        read().with_context(|| format!("cannot use the model {path:?}"))
    }

    fn from_bytes(
        bytes: &[u8],
        build: impl FnOnce(Option<Architecture>, usize) -> Result<Network>,
    ) -> Result<Self> {
        let Description { architecture, framing, classes, crop_size, threshold, cosine_scale } =
            described(bytes)?.0;
        let mut network = build(architecture, classes.len())?;
        if let Some(scale) = cosine_scale {
            network = network.by_cosine(scale)?;
        }
        ensure!(
            network.input() == Some(framing.input),
            "the network does not take images of {}",
            framing.input
        );
        ensure!(
            network.classes() == classes.len(),
            "the network does not have its {} classes",
            classes.len()
        );
        let mut tensors = tensor_file::tensors(bytes, |name| name.ends_with(BATCH_COUNTER))?;
        let weights = network.parameters().iter().map(|it| tensors.take_finite(&it.name, &it.dimensions));
        let weights = weights.collect::<Result<_>>()?;
        tensors.finish()?;
        let file = SafeTensors::deserialize(bytes)?;
        let counter = file.iter().find(|(name, _)| name.ends_with(BATCH_COUNTER));
        let steps = counter.and_then(|(_, view)| view.data().try_into().ok()).map_or(0, u64::from_le_bytes);
        Ok(Self {
            architecture,
            network,
            weights,
            framing,
            classes,
            steps: steps as usize,
            crop_size,
            threshold,
        })
    }

    /// Writes the whole file or none of it, and never over another.
    pub fn save(&self, path: &Path) -> Result<()> {
        save_model(path, &self.network, &self.weights, self.steps, self.metadata())
    }

    /// Changes nothing else in the file, which is replaced whole or not at all.
    pub fn set_threshold(path: &Path, threshold: Threshold) -> Result<()> {
        let cannot_use = || format!("cannot use the model {path:?}");
        let bytes = tensor_file::open(path).with_context(cannot_use)?;
        let mut metadata = described(&bytes).with_context(cannot_use)?.1;
        metadata.insert(THRESHOLD_KEY.into(), json!(threshold).to_string());
        let fill = move |file: &mut File| {
            tensor_file::write_whole(file, SafeTensors::deserialize(&bytes)?.tensors(), metadata)
        };
        whole_file::replace_with(path, fill, || Ok(()))
    }

    pub(crate) fn metadata(&self) -> Metadata {
        let Self { architecture, framing, crop_size, threshold, .. } = *self;
        let (classes, cosine_scale) = (self.classes.clone(), self.network.cosine_scale());
        Description { architecture, framing, classes, crop_size, threshold, cosine_scale }.metadata()
    }

    /// The numbers in an embedding.
    pub fn embedding_width(&self) -> usize {
        self.network.shape(self.network.embedding()).elements()
    }

    pub fn classifier(&self) -> Result<LinearClassifier<'_>> {
        let (weight, bias) = self
            .network
            .classifier()
            .context("the model's classifier is not one linear layer on its embedding")?;
        let values = &self.weights[weight.index()];
        let classes = self.network.classes();
        Ok(LinearClassifier {
            weight: ArrayView2::from_shape((classes, values.len() / classes), values)?,
            bias: bias.map(|bias| ArrayView1::from(&self.weights[bias.index()])),
        })
    }

    /// The template that its training images were aligned to, or else whose size they had.
    pub fn template(&self) -> Option<Template> {
        self.framing.template(self.crop_size)
    }

    /// The same for two models only if they give the same embeddings. Calibrating does not change it.
    ///
    /// Galleries hold it, so its definition is part of their format.
    pub fn fingerprint(&self) -> String {
        let backbone = &self.weights[..self.network.backbone().parameters().len()];
        let hashes: Vec<u64> =
            backbone.par_iter().map(|values| xxh3_64(bytemuck::cast_slice(values))).collect();
        let Framing { input, stored, preprocessing, alignment } = self.framing;
        let whole = json!([hashes, input.to_string(), stored.to_string(), preprocessing, alignment]);
        format!("{:032x}", xxh3_128(whole.to_string().as_bytes()))
    }
}

pub(crate) fn save_model(
    path: &Path,
    network: &Network,
    weights: &Weights,
    steps: usize,
    metadata: Metadata,
) -> Result<()> {
    let (mut tensors, batches) = (Vec::new(), (steps as i64).to_le_bytes());
    for (parameter, values) in network.parameters().iter().zip(weights) {
        tensors.push((parameter.name.clone(), tensor_file::floats(&parameter.dimensions, values)?));
        if let Some(layer) = parameter.name.strip_suffix("running_mean") {
            tensors.push((format!("{layer}{BATCH_COUNTER}"), TensorView::new(Dtype::I64, vec![], &batches)?));
        }
    }
    whole_file::create_with(path, |file| tensor_file::write_whole(file, tensors, metadata), || Ok(()))
}

fn described(bytes: &[u8]) -> Result<(Description, Metadata)> {
    const FOREIGN: &str = "`facekiln import` converts the weights of other programs";
    let metadata = tensor_file::metadata(bytes).with_context(|| format!("it is no model ({FOREIGN})"))?;
    ensure!(
        !metadata.contains_key(tensor_file::CHECKPOINT_KEY),
        "it is a checkpoint: `train --resume` finishes its run, and `train --init` with `--steps 0` makes a model of it"
    );
    let description = Description::read(&metadata)?;
    Ok((description.with_context(|| format!("facekiln did not save it: {FOREIGN}"))?, metadata))
}
