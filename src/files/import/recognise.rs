//! Which model a set of tensors belongs to, from their names and dimensions.

use anyhow::{Context, Result, bail, ensure};

use super::state_dict::StateDict;
use crate::data::Preprocessing;
use crate::models::{Architecture, Model};
use crate::tape::Shape;

// The ends of names that only one family has, and only once. There are two, so that a missing one is named.
const NINE_LAYERS: [&str; 2] = ["features.2.conv_a.filter.weight", "features.4.conv_a.filter.weight"];
const TWENTY_NINE_LAYERS: [&str; 2] = ["group1.conv_a.filter.weight", "group2.conv_a.filter.weight"];
const RESNET: [&str; 2] = ["layer1.0.conv1.weight", "layer2.0.conv1.weight"];
pub(super) const HALLMARKS: [[&str; 2]; 3] = [NINE_LAYERS, TWENTY_NINE_LAYERS, RESNET];

const IMAGENET: Shape = Shape::new(224, 224, 3);
/// What a LightCNN's last map holds for each square of 16×16 pixels.
const LAST_CELL: Shape = Shape::new(16, 16, 128);

/// The architecture with its usual input and preprocessing, and the number of classes.
pub(super) fn architecture(tensors: &StateDict, input: Option<Shape>) -> Result<(Architecture, usize)> {
    let (architecture, classifier) = match RESNET.iter().any(|it| tensors.has(it)) {
        true => (resnet(tensors)?, "fc.weight"),
        false => (lightcnn(tensors, input)?, "fc2.weight"),
    };
    let [classes, _] = tensors.dimensions(classifier)?;
    ensure!(classes > 0, "its tensor {classifier:?} is empty");
    Ok((architecture, classes))
}

fn resnet(tensors: &StateDict) -> Result<Architecture> {
    let [_, channels, size, _] = tensors.dimensions("conv1.weight")?;
    let usual = Architecture::new(if size == 3 { Model::Resnet18New } else { Model::Resnet18 });
    Ok(match (usual.model, channels) {
        (Model::Resnet18, 3) => {
            Architecture { input: IMAGENET, preprocessing: Preprocessing::Torchvision, ..usual }
        }
        _ => Architecture { input: usual.input.with_channels(channels), ..usual },
    })
}

fn lightcnn(tensors: &StateDict, input: Option<Shape>) -> Result<Architecture> {
    let shortcuts = [(4, "skip.0.weight"), (3, "stage.0.weight"), (2, "root.weight")];
    let levels = shortcuts.into_iter().find(|(_, name)| tensors.has(name)).map(|(levels, _)| levels);
    let has_nine_layers = NINE_LAYERS.iter().any(|it| tensors.has(it));
    let (model, first, embedding) = match (has_nine_layers, tensors.has("fc.weight"), levels) {
        (true, ..) => (Model::Lightcnn9, "features.0.filter.weight", "fc1.filter.weight"),
        (_, true, _) => (Model::Lightcnn29v2, "conv1.filter.weight", "fc.weight"),
        (.., None) => (Model::Lightcnn29, "conv1.filter.weight", "fc.filter.weight"),
        (.., Some(_)) => (Model::Lmrn, "conv1.filter.weight", "fc.filter.weight"),
    };
    let ([_, channels, _, _], [_, features]) = (tensors.dimensions(first)?, tensors.dimensions(embedding)?);
    let cells = (features / LAST_CELL.channels).isqrt();
    let square = Shape::new(cells * LAST_CELL.height, cells * LAST_CELL.width, channels);
    let input = match input {
        Some(input) => input,
        None if cells * cells * LAST_CELL.channels == features => square,
        None => bail!("its tensor {embedding:?} fits no square image: give --input"),
    };
    let usual = Architecture::new(model);
    let architecture = Architecture { levels: levels.unwrap_or(usual.levels), input, ..usual };
    architecture.check().with_context(|| format!("as {model}"))?;
    Ok(architecture)
}
