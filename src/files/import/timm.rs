//! The `config.json` that timm saves beside its weights.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use serde::Deserialize;
use serde_json::Value;

use crate::data::Preprocessing;

pub(super) const FILE_NAME: &str = "config.json";
const MAX_BYTES: u64 = 16 << 20;
/// The arguments of timm's ResNet that show in the tensors, or matter only in training.
const HARMLESS_ARGUMENTS: [&str; 6] =
    ["in_chans", "num_classes", "drop_rate", "drop_path_rate", "drop_block_rate", "zero_init_last"];

pub(super) struct Config {
    network: Network,
    images: Images,
}

#[derive(Deserialize)]
struct Network {
    architecture: String,
    global_pool: Option<String>,
    model_args: Option<BTreeMap<String, Value>>,
    /// A list, or a map where some classes have no name.
    #[serde(default, alias = "labels")]
    label_names: Value,
}

#[derive(Deserialize)]
struct Images {
    input_size: [usize; 3],
    interpolation: String,
    crop_pct: f64,
    crop_mode: Option<String>,
    mean: Vec<f64>,
    std: Vec<f64>,
}

impl Config {
    /// `None` if there is no such file, or it is another program's.
    pub fn read(path: &Path) -> Result<Option<Self>> {
        if !path.is_file() {
            return Ok(None);
        }
        ensure!(fs::metadata(path)?.len() <= MAX_BYTES, "it is past the limit of {MAX_BYTES} bytes");
        let whole: Value = serde_json::from_str(&encoding_rs::UTF_8.decode(&fs::read(path)?).0)?;
        // Early releases of timm have both parts at the top.
        let images = whole.get("pretrained_cfg").unwrap_or(&whole);
        if whole.get("architecture").is_none() || images.get("input_size").is_none() {
            return Ok(None);
        }
        let network = Network::deserialize(&whole)?;
        network.check()?;
        Ok(Some(Self { network, images: Images::deserialize(images)? }))
    }

    /// The input's height and width.
    pub fn size(&self) -> (usize, usize) {
        let [_, height, width] = self.images.input_size;
        (height, width)
    }

    pub fn preprocessing(&self, channels: usize) -> Result<Preprocessing> {
        let Images { interpolation, crop_pct, crop_mode, mean, std, .. } = &self.images;
        let crop_mode = crop_mode.as_deref().unwrap_or("center");
        let close = |found: &[f64], known: &[f64]| {
            !found.is_empty()
                && found.iter().cycle().zip(known).all(|(found, known)| (found - known).abs() < 1e-6)
        };
        let matches = |it: &Preprocessing| {
            let (mode, share) = it.crop_share().map_or(("squash", 1.0), |share| ("center", share));
            let (known_mean, deviation) = it.normalisation().unwrap_or(([0.0; 3], [1.0; 3]));
            let filter = if *it == Preprocessing::Timm { "bicubic" } else { "bilinear" };
            (crop_mode, &interpolation[..]) == (mode, filter)
                && close(&[*crop_pct], &[share])
                && close(mean, &known_mean)
                && close(std, &deviation)
                && (channels == 3 || it.normalisation().is_none())
        };
        Preprocessing::value_variants().iter().copied().find(matches).with_context(|| {
            format!(
                "facekiln has no preprocessing for {channels} channels with a {crop_mode:?} crop of {crop_pct}, \
                 {interpolation:?} scaling, mean {mean:?} and deviation {std:?}"
            )
        })
    }

    pub fn into_class_names(self) -> Option<Vec<String>> {
        serde_json::from_value(self.network.label_names).ok()
    }
}

impl Network {
    /// timm has other networks with the same tensors.
    fn check(&self) -> Result<()> {
        let Self { architecture, global_pool, model_args, .. } = self;
        ensure!(architecture == "resnet18", "it describes {architecture:?}, not resnet18");
        let pool = global_pool.as_deref().unwrap_or("avg");
        ensure!(pool == "avg", "its network ends in a {pool:?} pool, not the mean");
        for (name, value) in model_args.iter().flatten() {
            let is_usual =
                HARMLESS_ARGUMENTS.contains(&&name[..]) || (name == "global_pool" && value == "avg");
            ensure!(is_usual, "it changes the network's {name:?}");
        }
        Ok(())
    }
}
