//! Scoring pairs with the weights of a run that is under way.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::{Embedder, Pairs, Views};
use crate::backend::Device;
use crate::data::Dataset;
use crate::files::SavedModel;
use crate::tape::{Network, Precision, Weights};
use crate::train::{Settings, Verified};

/// The files of a run's `--verify`, read.
pub struct Tests(Vec<(PathBuf, Pairs)>);

impl Tests {
    /// The images of a list of pairs lie below `--verify-images`, or else below the list's own folder.
    pub fn read(settings: &Settings) -> Result<Self> {
        let (files, images, landmarks) = settings.verification();
        let read = |file: &PathBuf| {
            if Pairs::are_packed_in(file) {
                return Ok((file.clone(), Pairs::unpack(file)?));
            }
            let own = file.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
            let mut pairs = Pairs::read(file, images.unwrap_or(own), None)?;
            if let Some(source) = landmarks {
                pairs.images = pairs.images.with_landmarks(source)?;
            }
            Ok((file.clone(), pairs))
        };
        files.iter().map(read).collect::<Result<_>>().map(Self)
    }

    /// Takes the device's memory now, and fails now on images that the model would refuse. `None` without a file.
    pub fn load(
        self,
        device: &Device,
        precision: Precision,
        settings: &Settings,
        network: &Network,
        data: &Dataset,
    ) -> Result<Option<Verifier>> {
        if self.0.is_empty() {
            return Ok(None);
        }
        let network = network.backbone();
        let model = SavedModel {
            architecture: Some(settings.architecture),
            weights: network.parameters().iter().map(|parameter| vec![0.0; parameter.elements()]).collect(),
            network,
            framing: data.framing,
            classes: Vec::new(),
            steps: 0,
            crop_size: data.crop_size(),
            threshold: None,
        };
        let embedder = Embedder::new(device, &model, Some(precision))?;
        let mut doubts = Vec::new();
        for (file, pairs) in &self.0 {
            let advice = || format!("cannot score {file:?}, whose landmarks go in --verify-landmarks");
            doubts.extend(embedder.check(&pairs.images).with_context(advice)?);
            doubts.extend(pairs.images.ignored.unreadable.iter().map(ToString::to_string));
        }
        Ok(Some(Verifier { embedder, tests: self, doubts }))
    }
}

/// Scores by the protocol of `eval`.
pub struct Verifier {
    embedder: Embedder,
    tests: Tests,
    /// Why a score may mislead: images that are missing, or do not look aligned.
    pub doubts: Vec<String>,
}

impl Verifier {
    pub fn score(&mut self, weights: &Weights, step: usize) -> Result<Vec<Verified>> {
        self.embedder.set_weights(weights)?;
        let files: Vec<&PathBuf> = self.tests.0.iter().map(|(file, _)| file).collect();
        let score = |(file, pairs): &(PathBuf, Pairs)| {
            let embedded = self.embedder.embed(&pairs.images, Views::WithMirror, &|_, _| {});
            let result = embedded
                .and_then(|it| pairs.verify(&it))
                .with_context(|| format!("cannot score {file:?}"))?;
            let has_twin = files.iter().filter(|other| other.file_stem() == file.file_stem()).count() > 1;
            let name = file.file_stem().filter(|_| !has_twin).unwrap_or(file.as_os_str());
            Ok(Verified {
                step,
                set: name.to_string_lossy().into_owned(),
                accuracy: result.accuracy(),
                deviation: result.deviation(),
                pairs: result.scored().count(),
            })
        };
        self.tests.0.iter().map(score).collect()
    }
}
