//! `facekiln enroll`

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::{ArgGroup, Args};
use facekiln::data::{Images, Layout};
use facekiln::eval::{Enrolment, Gallery, Views};
use facekiln::files::{SavedModel, whole_file};
use serde_json::json;

use super::faces::{self, Alignment};
use super::output::{note, print, print_json};
use super::{Failure, Global};

#[derive(Args)]
#[command(group = ArgGroup::new("action").required(true).args(["data", "list", "remove"]))]
// The parser would put the group in front of the model.
#[command(
    override_usage = "facekiln enroll [OPTIONS] --gallery <FILE> <MODEL> <DATA|--list|--remove <NAME>>"
)]
pub struct Arguments {
    /// A model that train or import saved
    model: PathBuf,
    /// A labelled set, in any form that train takes; with --name, any images
    data: Option<PathBuf>,
    /// The gallery, which is made if it is not there
    #[arg(long, value_name = "FILE")]
    gallery: PathBuf,
    /// Enrols all the images as this one person
    #[arg(long, conflicts_with_all = ["list", "remove"], value_parser = parse_name)]
    name: Option<String>,
    /// Shows who is in the gallery
    #[arg(long)]
    list: bool,
    /// Takes a person out of the gallery; it may be repeated
    #[arg(long, value_name = "NAME")]
    remove: Vec<String>,
    /// The folder that a list's paths start from [default: the list's own]
    #[arg(long, value_name = "DIR")]
    root: Option<PathBuf>,
    #[command(flatten)]
    alignment: Alignment,
}

fn parse_name(text: &str) -> Result<String> {
    ensure!(!text.trim().is_empty(), "a name cannot be empty");
    Ok(text.trim().into())
}

pub fn run(arguments: Arguments, global: &Global) -> Result<(), Failure> {
    let (model, path) = (SavedModel::read(&arguments.model)?, &arguments.gallery);
    let added = arguments.data.as_deref().map(|data| add(data, &model, &arguments, global)).transpose()?;
    if !arguments.remove.is_empty() {
        Gallery::remove(path, &model, &arguments.remove)?;
    }

    let gallery = Gallery::open(path, &model)?;
    let (people, images) = (gallery.people()?, gallery.images());
    if global.json {
        let names = people.iter().map(|(name, images)| json!({ "name": name, "images": images }));
        let names: Option<Vec<_>> = arguments.list.then(|| names.collect());
        return Ok(print_json(
            &json!({ "people": people.len(), "images": images, "added": added, "names": names }),
        )?);
    }
    for (name, images) in people.iter().filter(|_| arguments.list) {
        print(format!("{images:>6}  {name:?}"))?;
    }
    let added = added.map(|added| format!(", {added} of them new")).unwrap_or_default();
    Ok(print(format!("{path:?} holds {} people in {images} images{added}", people.len()))?)
}

/// Returns how many images are new to the gallery.
fn add(data: &Path, model: &SavedModel, arguments: &Arguments, global: &Global) -> Result<usize, Failure> {
    let Arguments { gallery, name, root, alignment, .. } = arguments;
    if gallery.exists() {
        Gallery::open(gallery, model)?;
    }
    whole_file::check_writable(gallery)?;
    let images = match name {
        Some(_) => Images::unlabelled(data, root.as_deref())?,
        None => Images::open(data, root.as_deref()).map_err(|error| match data.is_file() {
            true => anyhow::anyhow!("{error:#}. Images without labels need --name"),
            false => error,
        })?,
    };
    let mut name = name.clone();
    if let (None, Layout::OnePerson, false) = (&name, images.layout, images.is_empty()) {
        let person = images.only_person().with_context(|| {
            format!("{data:?} does not say who is in it: give each person a subfolder, or give --name if it is one")
        })?;
        note(format!("{data:?} has no labels, so all of it is enrolled as {:?}", name.insert(person)));
    }
    let images = alignment.apply(images)?;
    let embedded = faces::embed_set(&mut faces::embedder(model, global)?, &images, Views::Plain);
    let embedded = embedded.with_context(|| format!("cannot enrol {data:?}"))?;
    let names: Vec<&str> =
        embedded.indices.iter().map(|&index| name.as_deref().unwrap_or(images.person(index))).collect();

    let outcomes = Gallery::enroll(gallery, model, &names, embedded.rows.view())?;
    for (origin, outcome) in embedded.origins.iter().zip(&outcomes) {
        if let Enrolment::TakenBy(other) = outcome {
            note(format!("leaving out {:?}: the same picture is enrolled as {other:?}", origin.name));
        }
    }
    Ok(outcomes.iter().filter(|&outcome| *outcome == Enrolment::Added).count())
}
