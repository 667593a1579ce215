//! `facekiln compare`

use std::path::PathBuf;

use anyhow::{Context, anyhow};
use clap::Args;
use facekiln::data::Images;
use facekiln::eval::{Embedder, Views, cosine};
use facekiln::files::SavedModel;
use serde_json::json;

use super::faces::{self, Alignment, Decision};
use super::output::{print, print_json};
use super::{Failure, Global};

#[derive(Args)]
pub struct Arguments {
    /// A model that train or import saved
    model: PathBuf,
    /// A face
    a: PathBuf,
    /// Another face
    b: PathBuf,
    #[command(flatten)]
    decision: Decision,
    #[command(flatten)]
    alignment: Alignment,
}

pub fn run(
    Arguments { model: path, a, b, decision, alignment }: Arguments,
    global: &Global,
) -> Result<(), Failure> {
    let images = Images::at(&[&a, &b])?;
    if images.len() != 2 {
        return Err(Failure::Usage(anyhow!("give two images: {a:?} and {b:?} hold {}", images.len())));
    }
    let (images, model) = (alignment.apply(images)?, SavedModel::read(&path)?);
    let (device, precision) = global.open_device(global.precision, global.kernels, None)?;
    let mut embedder = Embedder::with_batch(&device, &model, Some(precision), images.len())?;
    let embedded = faces::embed(&mut embedder, &images, Views::Plain)?;
    if let Some(image) = embedded.unreadable.first() {
        Err(anyhow!("{image}")).context("cannot compare")?;
    }

    let similarity = cosine(embedded.rows.row(0), embedded.rows.row(1));
    let calibrated = model.threshold.map(|it| it.similarity);
    let threshold = decision.threshold(calibrated, &path, "it cannot say whether these are one person");
    let same = threshold.map(|threshold| similarity >= threshold);
    if global.json {
        return Ok(print_json(&json!({ "similarity": similarity, "same": same, "threshold": threshold }))?);
    }
    let verdict = threshold.zip(same).map(|(threshold, same)| {
        format!(
            ": {}, by the threshold of {threshold:.4}",
            if same { "the same person" } else { "different people" }
        )
    });
    Ok(print(format!("similarity {similarity:.4}{}", verdict.unwrap_or_default()))?)
}
