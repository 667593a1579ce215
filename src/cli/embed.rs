//! `facekiln embed`

use std::path::PathBuf;

use anyhow::{Context, anyhow};
use clap::Args;
use facekiln::data::Images;
use facekiln::eval::{Views, paths_beside, save_feat_tree, save_npy};
use facekiln::files::{SavedModel, whole_file};
use serde_json::json;

use super::faces::{self, Alignment};
use super::output::{print, print_json};
use super::{Failure, Global};

#[derive(Args)]
pub struct Arguments {
    /// A model that train or import saved
    model: PathBuf,
    /// An image, a folder of them, a list of paths, or a set in any form that train takes
    data: PathBuf,
    /// A .npy file, which gets a list of the paths beside it; with --feat, a new folder
    #[arg(long, value_name = "FILE.npy")]
    out: PathBuf,
    /// Writes LightCNN's tree instead: a .feat file of raw values for each image
    #[arg(long)]
    feat: bool,
    /// Does not scale the rows to unit length
    #[arg(long)]
    raw: bool,
    /// The folder that a list's paths start from [default: the list's own]
    #[arg(long, value_name = "DIR")]
    root: Option<PathBuf>,
    #[command(flatten)]
    alignment: Alignment,
}

pub fn run(arguments: Arguments, global: &Global) -> Result<(), Failure> {
    let Arguments { model, data, out, feat, raw, root, alignment } = arguments;
    if feat == out.extension().is_some_and(|ending| ending.eq_ignore_ascii_case("npy")) {
        return Err(Failure::Usage(anyhow!("--out is a file that ends in .npy, or with --feat a folder")));
    }
    if !feat
        && data.canonicalize().is_ok_and(|data| paths_beside(&out).canonicalize().is_ok_and(|it| it == data))
    {
        return Err(Failure::Usage(anyhow!(
            "the paths of {out:?} would replace {data:?}: give another --out"
        )));
    }
    if feat { whole_file::check_new_folder(&out) } else { whole_file::check_writable(&out) }?;
    let images = alignment.apply(Images::unlabelled(&data, root.as_deref())?)?;
    let mut embedder = faces::embedder(&SavedModel::read(&model)?, global)?;
    let mut embedded = faces::embed_set(&mut embedder, &images, Views::Plain)
        .with_context(|| format!("cannot embed {data:?}"))?;
    if !(raw || feat) {
        embedded.scale_to_unit_length();
    }
    let paths = match feat {
        true => save_feat_tree(&embedded, &images, &out).map(|()| None),
        false => save_npy(&embedded, &out).map(Some),
    }?;

    let (count, width) = embedded.rows.dim();
    if global.json {
        return Ok(print_json(&json!({
            "images": count,
            "width": width,
            "unreadable": embedded.unreadable.len(),
            "out": out.to_string_lossy(),
            "paths": paths.as_ref().map(|paths| paths.to_string_lossy()),
        }))?);
    }
    let beside = paths.map(|paths| format!(", and their paths in {paths:?}")).unwrap_or_default();
    Ok(print(format!("saved {count} embeddings of {width} numbers in {out:?}{beside}"))?)
}
