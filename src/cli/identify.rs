//! `facekiln identify`

use std::path::PathBuf;

use anyhow::anyhow;
use clap::Args;
use facekiln::data::Images;
use facekiln::eval::{Gallery, Match, Views, nearest_classes};
use facekiln::files::SavedModel;
use serde::Serialize;

use super::data::note_left_out;
use super::faces::{self, Alignment, Decision};
use super::output::{print, print_json};
use super::{Failure, Global};

#[derive(Args)]
pub struct Arguments {
    /// A model that train or import saved
    model: PathBuf,
    /// Faces, or folders of them
    #[arg(required = true, value_name = "IMAGE")]
    images: Vec<PathBuf>,
    /// The people that enroll saved [default: those that the model was trained on]
    #[arg(long, value_name = "FILE")]
    gallery: Option<PathBuf>,
    #[command(flatten)]
    decision: Decision,
    #[command(flatten)]
    alignment: Alignment,
}

#[derive(Serialize)]
struct Answer<'a> {
    path: &'a str,
    /// `None` for a stranger.
    name: Option<&'a str>,
    /// `None` only for an empty gallery, as is `nearest`.
    similarity: Option<f32>,
    nearest: Option<&'a str>,
    threshold: Option<f32>,
}

pub fn run(arguments: Arguments, global: &Global) -> Result<(), Failure> {
    let Arguments { model: path, images, gallery, decision, alignment } = arguments;
    let (images, model) = (alignment.apply(Images::at(&images)?)?, SavedModel::read(&path)?);
    let gallery = gallery.map(|gallery| Gallery::open(&gallery, &model)).transpose()?;
    let embedded = faces::embed(&mut faces::embedder(&model, global)?, &images, Views::Plain)?;
    note_left_out(&embedded.unreadable);

    let (matches, calibrated) = match &gallery {
        Some(gallery) => (
            gallery.nearest(embedded.rows.view())?,
            model.threshold.map(|it| it.for_gallery(gallery.images())),
        ),
        None => (
            nearest_classes(&model, embedded.rows.view())?.into_iter().map(Some).collect(),
            model.threshold.and_then(|it| it.class_similarity),
        ),
    };
    let threshold = decision.threshold(calibrated, &path, "even a stranger gets the nearest name");
    let answers = embedded.origins.iter().zip(matches).map(|(origin, found): (_, Option<Match>)| Answer {
        path: &origin.name,
        name: found.filter(|it| threshold.is_none_or(|least| it.similarity >= least)).map(|it| it.name),
        similarity: found.map(|it| it.similarity),
        nearest: found.map(|it| it.name),
        threshold,
    });
    match global.json {
        true => print_json(&answers.collect::<Vec<_>>()),
        false => answers.map(line).try_for_each(print),
    }?;
    match embedded.unreadable.len() {
        0 => Ok(()),
        count => {
            Err(anyhow!("{count} of the {} images cannot be read", count + embedded.indices.len()).into())
        }
    }
}

/// Names are in quotes, so nobody's can pass for `unknown`.
fn line(Answer { path, name, similarity, threshold, .. }: Answer) -> String {
    let who = match (name, threshold) {
        (None, _) => "unknown".into(),
        (Some(name), None) => format!("nearest to {name:?}"),
        (Some(name), Some(_)) => format!("{name:?}"),
    };
    format!("{path:?}  {who}{}", similarity.map(|it| format!("  {it:.4}")).unwrap_or_default())
}
