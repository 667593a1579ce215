//! Models from the weights that PyTorch, torchvision and timm save.

mod recognise;
mod state_dict;
mod timm;

use std::path::Path;

use anyhow::{Context, Result, ensure};

use super::{SavedModel, tensor_file};
use crate::data::{Preprocessing, Template};
use crate::models::{Architecture, Model};
use crate::tape::Shape;
use state_dict::StateDict;
use timm::Config;

/// What a file of weights does not say. Whatever is left open is chosen, as `docs/exchange.md` describes.
#[derive(Clone, Debug, Default)]
pub struct ImportOptions {
    pub input: Option<Shape>,
    pub preprocessing: Option<Preprocessing>,
    /// What the tensors' names start with, in a file that holds several networks.
    pub prefix: Option<String>,
}

#[derive(Clone, Debug)]
pub struct Imported {
    pub model: SavedModel,
    /// What was chosen and why, for the person who asked.
    pub notes: Vec<String>,
}

/// Reads the weights of a LightCNN, an L-MRN or a ResNet-18. Every tensor of the network has to be there, and no
/// other. A pickle is read as data: nothing in it runs.
pub fn import(path: &Path, options: &ImportOptions) -> Result<Imported> {
    convert(path, options).with_context(|| format!("cannot import {path:?}"))
}

fn convert(path: &Path, options: &ImportOptions) -> Result<Imported> {
    ensure!(!path.is_dir(), "it is a folder: give the file of weights in it");
    let bytes = tensor_file::open(path)?;
    if tensor_file::metadata(&bytes).is_ok_and(|it| it.contains_key(tensor_file::VERSION_KEY)) {
        ensure!(
            options.input.is_none() && options.preprocessing.is_none(),
            "facekiln saved it: `train --init` gives it another input or preprocessing"
        );
        let notes = vec!["facekiln saved this model, so it is copied as it is".into()];
        return Ok(Imported { model: SavedModel::read(path)?, notes });
    }
    let tensors = StateDict::open(path, &bytes)?.of_one_network(options.prefix.as_deref())?;
    let (mut architecture, classes) = recognise::architecture(&tensors, options.input)?;
    let (mut notes, mut names) = (Vec::new(), None);
    if architecture.model.is_resnet() {
        names = prepare_resnet(path, &mut architecture, options, &mut notes)?;
    }
    architecture.input = options.input.unwrap_or(architecture.input);
    architecture.preprocessing = options.preprocessing.unwrap_or(architecture.preprocessing);

    let Architecture { model, input, .. } = architecture;
    let network = architecture.network(classes, 0.0)?;
    let weights = tensors.into_weights(&network).with_context(|| format!("as {model} at {input}"))?;
    // LightCNN's authors trained on aligned crops, which are stored as they are.
    let stored = (architecture.stored().width as u32, architecture.stored().height as u32);
    let crop_size = Some(stored).filter(|&it| model.is_plain_lightcnn() && it == Template::Lightcnn.size());
    let numbered = || (0..classes).map(|class| class.to_string()).collect();
    let model = SavedModel {
        architecture: Some(architecture),
        network,
        weights,
        framing: architecture.framing(),
        classes: names.filter(|names| names.len() == classes).unwrap_or_else(numbered),
        steps: 0,
        crop_size,
        threshold: None,
    };
    Ok(Imported { model, notes })
}

/// A ResNet's weights fit any input. Takes what timm's config says, if there is one, and returns its class names.
fn prepare_resnet(
    path: &Path,
    architecture: &mut Architecture,
    options: &ImportOptions,
    notes: &mut Vec<String>,
) -> Result<Option<Vec<String>>> {
    if architecture.model == Model::Resnet18New {
        notes.push("the 3×3 first layer is taken to have stride 1, and a max-pool after it".into());
    }
    let path = path.with_file_name(timm::FILE_NAME);
    let config = match (Config::read(&path), options.preprocessing) {
        (Err(error), Some(_)) => {
            notes.push(format!("ignoring {path:?}: {error:#}"));
            return Ok(None);
        }
        (config, _) => {
            config.with_context(|| format!("{path:?} does not fit (--preprocessing ignores it)"))?
        }
    };
    let Some(config) = config else {
        let usual = match architecture.preprocessing {
            Preprocessing::Stretch => "facekiln's",
            _ => "torchvision's",
        };
        let open =
            [("--input", options.input.is_none()), ("--preprocessing", options.preprocessing.is_none())];
        for (flag, _) in open.into_iter().filter(|&(_, is_open)| is_open) {
            notes.push(format!(
                "no timm {} lies beside the weights, so {flag} is {usual} usual one",
                timm::FILE_NAME
            ));
        }
        return Ok(None);
    };
    notes.push(format!("following {path:?} wherever no flag says otherwise"));
    let (height, width) = config.size();
    architecture.input = Shape { height, width, ..architecture.input };
    if options.preprocessing.is_none() {
        architecture.preprocessing = config
            .preprocessing(architecture.input.channels)
            .with_context(|| format!("{path:?} cannot be followed (--preprocessing picks the nearest)"))?;
    }
    Ok(config.into_class_names())
}
