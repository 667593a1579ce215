//! `facekiln export`

use std::path::PathBuf;

use anyhow::anyhow;
use clap::Args;
use facekiln::files::{ONNX_OPSET, Outputs, SavedModel, export_onnx};
use facekiln::tape::Shape;
use serde_json::json;

use super::output::{print, print_json};
use super::{Failure, Global};

#[derive(Args)]
pub struct Arguments {
    /// A model that train or import saved
    model: PathBuf,
    /// The file to make
    #[arg(long, value_name = "FILE.onnx")]
    out: PathBuf,
    /// Leaves out the classifier, and the names of the people that the model was trained on
    #[arg(long)]
    embedding_only: bool,
}

pub fn run(Arguments { model, out, embedding_only }: Arguments, global: &Global) -> Result<(), Failure> {
    if !out.extension().is_some_and(|ending| ending.eq_ignore_ascii_case("onnx")) {
        return Err(Failure::Usage(anyhow!("export writes only ONNX, so --out has to end in .onnx")));
    }
    let model = SavedModel::read(&model)?;
    let outputs = if embedding_only { Outputs::Embedding } else { Outputs::EmbeddingAndLogits };
    export_onnx(&model, outputs, &out)?;

    let input @ Shape { height, width, channels } = model.framing.input;
    if global.json {
        return Ok(print_json(&json!({
            "out": out.to_string_lossy(),
            "input": input.to_string(),
            "outputs": outputs.names(),
            "opset": ONNX_OPSET,
        }))?);
    }
    let outputs = outputs.names().join(" and ");
    Ok(print(format!(
        "saved {out:?}: from N×{channels}×{height}×{width} pixels between 0 and 1 to {outputs}"
    ))?)
}
