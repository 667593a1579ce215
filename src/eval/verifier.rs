//! Scoring pairs with the weights of a run that is under way.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow};

use super::{Embedder, Pairs, Trained, Views};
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
        files.iter().map(read).collect::<Result<_>>().map(Self).context("cannot use --verify")
    }

    /// Takes the device's memory now, and fails now on a file that could not be scored. `None` without a file.
    /// `warn` hears why a score may mislead, and later why one is missing.
    pub fn load(
        self,
        device: &Device,
        precision: Precision,
        settings: &Settings,
        network: &Network,
        data: &Dataset,
        warn: fn(&str),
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
        let trained = Trained::on(data);
        for (file, pairs) in &self.0 {
            // The embedder's advice names the flags of `eval`.
            let reworded = |advice: String| {
                let advice = advice.replace("--landmarks", "--verify-landmarks");
                format!("--verify {file:?}: {}", advice.split(", or --aligned").next().unwrap_or_default())
            };
            let embedded = embedder.rehearse(&pairs.images).and_then(|it| pairs.verify(&it).map(|_| it));
            let embedded = embedded.map_err(|error| anyhow!(reworded(format!("{error:#}"))))?;
            let left_out = embedded.unreadable.iter().map(|image| format!("leaving out {image}"));
            let doubts =
                [embedded.doubt.clone(), pairs.overlap(&trained, &embedded).warning()].into_iter().flatten();
            for doubt in left_out.chain(doubts) {
                warn(&format!("warning: {}", reworded(doubt)));
            }
        }
        Ok(Some(Verifier { embedder, tests: self, warn }))
    }
}

/// Scores by the protocol of `eval`.
pub struct Verifier {
    embedder: Embedder,
    tests: Tests,
    warn: fn(&str),
}

impl Verifier {
    /// A file that can no longer be scored is passed over, since stopping would lose the run's work.
    pub fn score(&mut self, weights: &Weights, step: usize) -> Result<Vec<Verified>> {
        let Self { embedder, tests: Tests(tests), warn } = self;
        embedder.set_weights(weights)?;
        let score = |(file, pairs): &(PathBuf, Pairs)| {
            let result =
                embedder.embed(&pairs.images, Views::WithMirror, &|_, _| {}).and_then(|it| pairs.verify(&it));
            let result = result
                .inspect_err(|error| warn(&format!("warning: cannot score {file:?}: {error:#}")))
                .ok()?;
            let has_twin =
                tests.iter().filter(|(other, _)| other.file_stem() == file.file_stem()).count() > 1;
            let name = file.file_stem().filter(|_| !has_twin).unwrap_or(file.as_os_str());
            Some(Verified {
                step,
                set: name.to_string_lossy().into_owned(),
                accuracy: result.accuracy(),
                deviation: result.deviation(),
                pairs: result.scored().count(),
            })
        };
        Ok(tests.iter().filter_map(score).collect())
    }
}
