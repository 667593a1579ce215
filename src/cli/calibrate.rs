//! `facekiln calibrate`

use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::Args;
use facekiln::data::Images;
use facekiln::eval::{Calibration, Strangers, Trained, Views};
use facekiln::files::{SavedModel, whole_file};
use facekiln::page::percent;
use serde_json::json;

use super::faces::{self, Alignment};
use super::output::{note, print, print_json};
use super::{Failure, Global};

#[derive(Args)]
pub struct Arguments {
    /// A model that train or import saved; its file gets the threshold
    model: PathBuf,
    /// A labelled set of people that the model was not trained on
    data: PathBuf,
    /// The share of strangers that may pass: for one person in compare, and for anyone in identify
    #[arg(long, value_name = "RATE", default_value = "0.01", value_parser = parse_rate, allow_negative_numbers = true)]
    far: f64,
    /// The folder that a list's paths start from [default: the list's own]
    #[arg(long, value_name = "DIR")]
    root: Option<PathBuf>,
    #[command(flatten)]
    alignment: Alignment,
}

fn parse_rate(text: &str) -> Result<f64> {
    let rate = text.strip_suffix('%').map_or(text.parse(), |share| share.parse().map(|it: f64| it / 100.0));
    rate.ok()
        .filter(|&rate| rate > 0.0 && rate < 1.0)
        .context("give a fraction between 0 and 1, such as 0.01")
}

pub fn run(
    Arguments { model: path, data, far, root, alignment }: Arguments,
    global: &Global,
) -> Result<(), Failure> {
    let model = SavedModel::read(&path)?;
    whole_file::check_writable(&path.canonicalize().unwrap_or(path.clone()))?;
    let trained = Trained::beside(&path, &model)?;
    let cannot = || format!("cannot calibrate on {data:?}");
    let mut strangers =
        Strangers::choose(Images::open(&data, root.as_deref())?, &trained, far).with_context(cannot)?;
    if strangers.images.len() < strangers.found {
        note(format!("using an even sample of {} of the {} images", strangers.images.len(), strangers.found));
    }
    strangers.images = alignment.apply(strangers.images)?;
    let mut embedder = faces::embedder(&model, global)?;
    let embedded = faces::embed_set(&mut embedder, &strangers.images, Views::Plain).with_context(cannot)?;
    let found = strangers.calibrate(&model, &trained, &embedded, far).with_context(cannot)?;
    if let Some(first) = found.trained.first() {
        note(format!(
            "leaving out {} of the people, such as {first:?}, since the model was trained on them",
            found.trained.len()
        ));
    }
    if far * (found.images as f64) < 1.0 {
        note(format!(
            "{} images are too few to measure that rate for identify without a gallery, so that threshold is set \
             just above all of theirs",
            found.images
        ));
    }
    SavedModel::set_threshold(&path, found.threshold)?;

    let Calibration {
        threshold,
        people,
        images,
        different_pairs,
        same_pairs,
        false_accepts,
        true_accepts,
        ..
    } = found;
    if global.json {
        return Ok(print_json(&json!({
            "threshold": threshold.similarity,
            "class_threshold": threshold.class_similarity,
            "far": far,
            "false_accepts": false_accepts,
            "true_accepts": true_accepts,
            "different_pairs": different_pairs,
            "same_pairs": same_pairs,
            "people": people,
            "images": images,
            "trained_people": found.trained.len(),
        }))?);
    }
    print(format!("threshold  {}, from {images} images of {people} people", threshold.similarity))?;
    print(format!("accepts    {} of {different_pairs} pairs of different people", percent(false_accepts)))?;
    if let Some(rate) = true_accepts {
        print(format!("accepts    {} of {same_pairs} pairs of one person", percent(rate)))?;
    }
    Ok(print(format!("saved      in {path:?}"))?)
}
