//! The model that a run leaves.

use std::path::Path;

use anyhow::Result;

use super::Outcome;
use crate::data::Dataset;
use crate::files::{SavedModel, save_model};
use crate::models::Architecture;
use crate::tape::{Network, Weights};

pub struct ModelFile<'a> {
    /// `None` for a network that is not built in.
    pub architecture: Option<Architecture>,
    pub network: &'a Network,
    pub data: &'a Dataset,
    pub outcome: &'a Outcome,
}

impl ModelFile<'_> {
    /// Writes the whole file or none of it, and never over another.
    pub fn save(&self, path: &Path) -> Result<()> {
        let Outcome { weights, steps, .. } = self.outcome;
        save_model(path, self.network, weights, *steps, self.with_weights(Vec::new()).metadata())
    }

    /// The model, ready for use without a file.
    pub fn to_model(&self) -> SavedModel {
        self.with_weights(self.outcome.weights.clone())
    }

    fn with_weights(&self, weights: Weights) -> SavedModel {
        SavedModel {
            architecture: self.architecture,
            network: self.network.clone(),
            weights,
            framing: self.data.framing,
            classes: self.data.classes.clone(),
            steps: self.outcome.steps,
            crop_size: self.data.crop_size(),
            threshold: None,
        }
    }
}
