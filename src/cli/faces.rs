//! What the commands that run a model on faces share.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use clap::Args;
use facekiln::data::Images;
use facekiln::eval::{Embedded, Embedder, Views};
use facekiln::files::SavedModel;

use super::data::{note_clutter, note_left_out, with_bar};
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

/// From what similarity a face counts as someone's.
#[derive(Args)]
pub struct Decision {
    /// The cosine from which faces count as one person [default: the one that calibrate set]
    #[arg(long, value_name = "COSINE", value_parser = parse_cosine, allow_negative_numbers = true)]
    threshold: Option<f32>,
}

fn parse_cosine(text: &str) -> Result<f32> {
    text.parse().ok().filter(|value| (-1.0..=1.0).contains(value)).context("give a number from -1 to 1")
}

impl Decision {
    /// Where there is none, it says what follows from that and how to get one.
    pub fn threshold(&self, calibrated: Option<f32>, model: &Path, so: &str) -> Option<f32> {
        let threshold = self.threshold.or(calibrated);
        if threshold.is_none() {
            note(format!(
                "the model has no threshold, so {so}: run `facekiln calibrate {model:?} DATA` on people that it was \
                 not trained on, or give --threshold"
            ));
        }
        threshold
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
    note_clutter(&images.ignored);
    let embedded = embed(embedder, images, views)?;
    embedded.check_unreadable(embedded.indices.len())?;
    note_left_out(&embedded.unreadable);
    Ok(embedded)
}
