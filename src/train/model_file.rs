//! `model.safetensors`: the weights under PyTorch's names, with what it takes to use them.

use std::path::Path;

use anyhow::Result;
use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde_json::json;

use super::tensor_file::{self, Metadata, VERSION_KEY};
use super::{Outcome, whole_file};
use crate::data::Dataset;
use crate::models::{Architecture, Model};
use crate::tape::{Network, Op};

pub(super) const FORMAT_VERSION: &str = "1";
pub(super) const BATCH_COUNTER: &str = "num_batches_tracked";

pub struct ModelFile<'a> {
    /// `None` for a network that is not built in.
    pub architecture: Option<Architecture>,
    pub network: &'a Network,
    pub data: &'a Dataset,
    pub outcome: &'a Outcome,
}

impl ModelFile<'_> {
    /// Writes the whole file or none of it, and never over another.
    pub fn save(&self, path: &Path) -> Result<()> {
        whole_file::create(path, &self.to_bytes()?)
    }

    fn to_bytes(&self) -> Result<Vec<u8>> {
        let (parameters, batches) = (self.network.parameters(), (self.outcome.steps as i64).to_le_bytes());
        let mut tensors = Vec::new();
        for (parameter, values) in parameters.iter().zip(&self.outcome.weights) {
            tensors.push((parameter.name.clone(), tensor_file::floats(&parameter.dimensions, values)?));
        }
        for value in self.network.values() {
            if let Op::BatchNorm { parameters: norm, .. } = self.network.op(value) {
                let layer = parameters[norm.running_mean.index()].name.trim_end_matches("running_mean");
                tensors.push((
                    format!("{layer}{BATCH_COUNTER}"),
                    TensorView::new(Dtype::I64, vec![], &batches)?,
                ));
            }
        }
        tensor_file::to_bytes(tensors, self.metadata())
    }

    fn metadata(&self) -> Metadata {
        let framing = self.data.framing;
        let levels =
            self.architecture.filter(|built_in| built_in.model == Model::Lmrn).map_or(1, |lmrn| lmrn.levels);
        let preprocessing = json!({
            "colour": if framing.input.channels == 1 { "grey-bt601" } else { "rgb" },
            "resize": framing.stored.to_string(),
            "filter": "bilinear-antialiased",
            "crop": "centre",
            "divide_by": 255,
        });
        let entries = [
            (VERSION_KEY, FORMAT_VERSION.into()),
            ("model", self.architecture.map_or("custom".into(), |built_in| built_in.model.to_string())),
            ("levels", levels.to_string()),
            ("input", framing.input.to_string()),
            ("preprocessing", preprocessing.to_string()),
            ("classes", json!(self.data.classes).to_string()),
        ];
        entries.into_iter().map(|(key, value)| (key.into(), value)).collect()
    }
}
