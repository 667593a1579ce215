//! The result of `facekiln train`.

use std::time::Instant;

use anyhow::Result;
use facekiln::models::Model;
use facekiln::tape::Precision;
use facekiln::train::{RunFolder, Verified};
use serde::{Deserialize, Serialize};

use super::output::{note, print, print_json};
use super::{Global, progress};

/// What a run came to. Its folder keeps this.
#[derive(Serialize, Deserialize)]
pub struct Figures {
    pub device: String,
    pub precision: Precision,
    pub model: Model,
    pub classes: usize,
    pub train_images: usize,
    pub holdout_images: usize,
    pub batch_size: usize,
    /// In a step, where there are several.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub batches: Option<usize>,
    pub steps: usize,
    pub steps_without_triplets: usize,
    pub loss: Option<f64>,
    pub accuracy: Option<f64>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub verification: Vec<Verified>,
}

#[derive(Serialize)]
pub struct Summary {
    /// `None` for a finished run whose folder lacks them.
    #[serde(flatten)]
    figures: Option<Figures>,
    seconds: f64,
    model_file: String,
}

impl Summary {
    pub fn new(figures: Option<Figures>, started: Instant, folder: &RunFolder) -> Self {
        Self {
            figures,
            seconds: started.elapsed().as_secs_f64(),
            model_file: folder.model_path().display().to_string(),
        }
    }
}

pub fn print_summary(summary: &Summary, global: &Global) -> Result<()> {
    if let Some(Figures { steps_without_triplets: without @ 1.., steps, .. }) = summary.figures {
        note(format!(
            "no valid triplets in {without} of {steps} steps: a batch needs two images of one person and one of another"
        ));
    }
    if global.json {
        return print_json(summary);
    }
    if let Some(Figures { loss: Some(loss), .. }) = summary.figures {
        print(format!("loss      {loss:.4}"))?;
    }
    if let Some(Figures { accuracy: Some(accuracy), holdout_images, .. }) = summary.figures {
        print(format!("accuracy  {:.2}% of {holdout_images} held-out images", 100.0 * accuracy))?;
    }
    for verified in summary.figures.iter().flat_map(|figures| &figures.verification) {
        print(format!("pairs     {}", progress::verified(verified)))?;
    }
    print(format!("saved     {:?} after {:.1} s", summary.model_file, summary.seconds))
}
