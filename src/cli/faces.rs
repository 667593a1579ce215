//! What the commands that run a model on faces share.

use std::path::PathBuf;

use anyhow::Result;
use clap::Args;
use facekiln::data::Images;
use facekiln::eval::{Embedded, Embedder, Views};
use facekiln::files::SavedModel;

use super::data::{clutter, with_bar};
use super::output::note;
use super::{Failure, Global};

/// How the faces lie in the images.
#[derive(Args)]
pub struct Alignment {
    /// Aligns the photos first, by a file of five points a face or a folder of .5pt files
    #[arg(long, value_name = "FILE")]
    landmarks: Option<PathBuf>,
    /// Vouches that the images are aligned as the model's training images were, whatever their size
    #[arg(long, conflicts_with = "landmarks")]
    aligned: bool,
}

impl Alignment {
    pub fn apply(&self, images: Images) -> Result<Images> {
        match &self.landmarks {
            Some(source) => images.with_landmarks(source),
            None if self.aligned => Ok(images.aligned()),
            None => Ok(images),
        }
    }
}

/// Opens the device, and loads the model on it.
pub fn embedder(model: &SavedModel, global: &Global) -> Result<Embedder, Failure> {
    let (device, precision) = global.open_device(global.precision, global.kernels, None)?;
    Ok(Embedder::new(&device, model, Some(precision))?)
}

/// Embeds with a progress bar, and passes on any doubt about the alignment.
pub fn embed(embedder: &mut Embedder, images: &Images, views: Views) -> Result<Embedded> {
    let embedded = with_bar("embedding", |progress| embedder.embed(images, views, progress))?;
    embedded.doubt.iter().for_each(|doubt| note(format!("warning: {doubt}")));
    Ok(embedded)
}

/// Embeds a set, and names what is left out of it. It fails if that is most of it.
pub fn embed_set(embedder: &mut Embedder, images: &Images, views: Views) -> Result<Embedded> {
    clutter(&images.ignored).iter().for_each(|clutter| note(format!("ignoring {clutter}")));
    let embedded = embed(embedder, images, views)?;
    embedded.check_unreadable(embedded.indices.len())?;
    embedded.unreadable.iter().for_each(|image| note(format!("leaving out {image}")));
    Ok(embedded)
}
