//! `facekiln import`

use std::path::PathBuf;

use anyhow::Context;
use clap::Args;
use facekiln::data::Preprocessing;
use facekiln::files::{ImportOptions, Imported, import};
use facekiln::models::{Architecture, Model};
use facekiln::tape::Shape;
use indicatif::HumanBytes;
use serde_json::json;

use super::output::{note, print, print_json};
use super::{Failure, Global, memory_limit};

/// What an import may hold: the file, a copy of a tensor, and weights that are twice as wide as the file's.
const BYTES_A_BYTE: u64 = 6;
const SPARE_BYTES: u64 = 512 << 20;

#[derive(Args)]
pub struct Arguments {
    /// The weights of a LightCNN or a ResNet-18, as PyTorch or safetensors saved them
    file: PathBuf,
    /// The model to make, such as model.safetensors
    #[arg(long, value_name = "MODEL")]
    out: PathBuf,
    /// The size of the images [default: from the weights, timm's config.json or the network's usual one]
    #[arg(long, value_name = "HxWxC")]
    input: Option<Shape>,
    /// How a ResNet's images are scaled [default: from timm's config.json, or the network's usual way]
    #[arg(long, ignore_case = true)]
    preprocessing: Option<Preprocessing>,
    /// Picks a network by the start of its tensors' names, in a file that holds several
    #[arg(long)]
    prefix: Option<String>,
}

pub fn run(
    Arguments { file, out, input, preprocessing, prefix }: Arguments,
    global: &Global,
) -> Result<(), Failure> {
    // The reader of pickles copies names without a bound, so a small file can ask for terabytes.
    let limit = SPARE_BYTES + BYTES_A_BYTE * file.metadata().map_or(0, |it| it.len());
    let error = format!(
        "cannot import {file:?}: it unpacks past the limit of {}, far more than weights of its size would",
        HumanBytes(limit)
    );
    let options = ImportOptions { input, preprocessing, prefix };
    let Imported { model: saved, notes } = memory_limit::within(limit, &error, || import(&file, &options))?;
    saved.save(&out)?;
    notes.iter().for_each(note);

    let Architecture { model, levels, input, preprocessing } =
        saved.architecture.context("an imported model is built in")?;
    let (levels, classes) = ((model == Model::Lmrn).then_some(levels), saved.classes.len());
    if global.json {
        return Ok(print_json(&json!({
            "model": model,
            "levels": levels,
            "input": input.to_string(),
            "preprocessing": preprocessing,
            "classes": classes,
            "model_file": out.to_string_lossy(),
        }))?);
    }
    let levels = levels.map(|levels| format!(" with {levels} levels")).unwrap_or_default();
    let preprocessing = json!(preprocessing);
    Ok(print(format!(
        "saved {model}{levels} in {out:?}: input {input}, preprocessing {preprocessing}, {classes} classes"
    ))?)
}
