//! Exporting a model to ONNX.

mod graph;
mod messages;

use std::path::Path;

use anyhow::{Context, Result, ensure};
use prost::Message;

use super::{SavedModel, whole_file};
use messages::{Entry, Model, OperatorSet};

/// Old enough for nearly every runtime. From 13 on, `Unsqueeze` takes its axes as an input.
pub const ONNX_OPSET: i64 = 12;
const IR_VERSION: i64 = 7;
/// The most that a protocol buffer holds.
const MAX_BYTES: usize = i32::MAX as usize;

/// What an exported graph computes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outputs {
    EmbeddingAndLogits,
    /// Leaves out the classifier, and the names of the people that the model was trained on.
    Embedding,
}

impl Outputs {
    /// In the graph's order.
    pub fn names(self) -> &'static [&'static str] {
        match self {
            Self::EmbeddingAndLogits => &["embedding", "logits"],
            Self::Embedding => &["embedding"],
        }
    }
}

/// Writes the whole file or none of it, and never over another. The graph takes any number of images, as f32 NCHW
/// pixels from 0 to 1, and its first output is their raw embeddings.
pub fn export_onnx(model: &SavedModel, outputs: Outputs, path: &Path) -> Result<()> {
    let message = to_message(model, outputs).with_context(|| format!("cannot export to {path:?}"))?;
    whole_file::create(path, &message.encode_to_vec())
}

fn to_message(model: &SavedModel, outputs: Outputs) -> Result<Model> {
    let (mut network, mut metadata) = (model.network.clone(), model.metadata());
    if outputs == Outputs::Embedding {
        network = network.backbone();
        metadata.remove("classes");
    }
    let values = [network.embedding(), network.logits()];
    let outputs: Vec<_> = outputs.names().iter().copied().zip(values).collect();
    let mut metadata_props: Vec<_> = metadata.into_iter().map(|(key, value)| Entry { key, value }).collect();
    metadata_props.sort_by(|a, b| a.key.cmp(&b.key));
    let message = Model {
        ir_version: IR_VERSION,
        producer_name: env!("CARGO_PKG_NAME").into(),
        producer_version: env!("CARGO_PKG_VERSION").into(),
        graph: graph::graph(&network, &model.weights, &outputs)?,
        opset_import: vec![OperatorSet { domain: String::new(), version: ONNX_OPSET }],
        metadata_props,
    };
    ensure!(message.encoded_len() <= MAX_BYTES, "an ONNX file holds at most 2 GiB: --embedding-only may fit");
    Ok(message)
}
