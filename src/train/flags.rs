//! Every setting of a run, declared once for the command line, `--config` and the run's `config.toml`.

use std::fmt::Display;
use std::path::PathBuf;

use anyhow::{Result, bail};
use clap::{Args, ValueEnum, value_parser};
use serde::{Serialize, Serializer};

use super::Schedule;
use crate::backend::{Kernels, Tuned};
use crate::data::{Augment, Preprocessing, Template};
use crate::models::Model;
use crate::tape::{Optimizer, OptimizerKind, Precision, RateMemory, Shape};

const LOSS: &str = "Loss";
const OPTIMIZER: &str = "Optimizer";
const IMAGES: &str = "Images";
const VERIFY: &str = "Verification";

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum LossKind {
    /// Softmax, center and triplet terms, with a penalty on wide classes
    Joint,
    /// Cross-entropy alone
    Softmax,
    /// Softmax, and a pull towards each class's centre
    Center,
    /// The triplet term alone
    Triplet,
    /// Cross-entropy on cosines, with a margin on the angle
    Arcface,
    /// Cross-entropy on cosines, with a margin on the cosine
    Cosface,
}

impl LossKind {
    pub(super) fn is_by_cosine(self) -> bool {
        matches!(self, Self::Arcface | Self::Cosface)
    }
}

/// The settings that decide what a step computes. `None` stands for the default.
#[derive(Args, Clone, Debug, Default, PartialEq, Serialize)]
pub struct StepFlags {
    /// The network [default: resnet18-new]
    #[arg(long, ignore_case = true)]
    pub model: Option<Model>,
    /// lmrn's levels of shortcuts, 1 to 4 [default: 3]
    #[arg(long, value_name = "M")]
    pub levels: Option<u8>,
    /// The network's input [default: 64x64x1 for ResNet, else 128x128x1]
    #[arg(long, value_name = "HxWxC")]
    #[serde(serialize_with = "as_text")]
    pub input: Option<Shape>,
    /// The loss [default: joint, with lighter weights than when it is named]
    #[arg(long, ignore_case = true, help_heading = LOSS)]
    pub loss: Option<LossKind>,
    /// The optimizer [default: adam; improved-adam for a ResNet with --init]
    #[arg(long, ignore_case = true, help_heading = OPTIMIZER)]
    pub optimizer: Option<OptimizerKind>,
}

/// A run's settings as the user gave them. `None` stands for the default.
#[derive(Args, Clone, Debug, Default, PartialEq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub struct Flags {
    /// A folder of faces, a list or CSV of paths and labels, RecordIO, a pack, MNIST, or a zip or tar of one [default: generated faces]
    #[serde(skip)]
    pub data: Option<PathBuf>,
    /// The folder that a list's paths start from [default: the list's own]
    #[arg(long, value_name = "DIR")]
    #[serde(skip)]
    pub root: Option<PathBuf>,
    #[command(flatten)]
    #[serde(flatten)]
    pub step: StepFlags,
    /// Passes over the training images [default: 20 for ResNet, else 14, and more to reach --min-steps]
    #[arg(long, value_name = "N", conflicts_with = "steps")]
    pub epochs: Option<u32>,
    /// Adds whole epochs until the run has this many steps [default: 400 without --epochs]
    #[arg(long, value_name = "N", conflicts_with = "steps")]
    pub min_steps: Option<u32>,
    /// Steps to take, instead of epochs; 0 saves the starting weights
    #[arg(long, value_name = "N")]
    pub steps: Option<u32>,
    /// Images that one GPU takes at once [default: 20]
    #[arg(long, value_name = "N")]
    pub batch_size: Option<u32>,
    /// Batches that each GPU takes for one step, which follows their mean gradient [default: 1]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    pub accumulate: Option<u32>,
    /// Takes the steps of a run on this many GPUs, whatever there is [default: the number of ranks]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    pub as_gpus: Option<u32>,
    /// The share of the embedding that is dropped before the classifier [default: 0]
    #[arg(long, value_name = "SHARE")]
    pub dropout: Option<f64>,
    /// Decides the starting weights, the split, the order and the noise [default: 0]
    #[arg(long, value_name = "N", value_parser = value_parser!(u64).range(..=i64::MAX as u64))]
    pub seed: Option<u64>,
    /// Fine-tunes this model or checkpoint, with a new classifier if the people differ
    #[arg(long, value_name = "MODEL")]
    #[serde(skip)]
    pub init: Option<PathBuf>,
    /// Saves a checkpoint this often, as well as every five minutes and on Ctrl-C
    #[arg(long, value_name = "STEPS", value_parser = value_parser!(u32).range(1..))]
    pub checkpoint_every: Option<u32>,
    /// On the command line this is a global flag.
    #[arg(skip)]
    pub precision: Option<Precision>,
    /// On the command line this is a global flag.
    #[arg(skip)]
    pub kernels: Option<Kernels>,
    /// The kernels of the run whose `config.toml` these flags come from.
    #[arg(skip)]
    #[serde(skip)]
    pub tuned: Option<Tuned>,

    /// The weight of the center term [default: 1; 8 with --loss joint, 0.1 with --loss center]
    #[arg(long, value_name = "WEIGHT", help_heading = LOSS)]
    pub center_weight: Option<f64>,
    /// The weight of the joint loss's triplet term and penalty [default: 1; 6 with --loss joint]
    #[arg(long, value_name = "WEIGHT", help_heading = LOSS)]
    pub triplet_weight: Option<f64>,
    /// The margin of the triplet term [default: 0.2], of arcface in radians [0.5], or of cosface [0.4]
    #[arg(long, help_heading = LOSS)]
    pub margin: Option<f64>,
    /// What arcface and cosface multiply the cosines by [default: 64]
    #[arg(long, help_heading = LOSS)]
    pub scale: Option<f64>,
    /// How fast a class's centre follows its samples [default: 0.5]
    #[arg(long, value_name = "RATE", help_heading = LOSS)]
    pub center_rate: Option<f64>,
    /// Takes distances between raw embeddings, not those scaled to unit length
    #[arg(long, value_name = "BOOL", help_heading = LOSS)]
    #[arg(num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    pub raw_features: Option<bool>,

    /// The learning rate [default: by model and optimizer]
    #[arg(long, value_name = "RATE", help_heading = OPTIMIZER)]
    pub lr: Option<f64>,
    /// How the rate changes [default: cosine]
    #[arg(long, ignore_case = true, help_heading = OPTIMIZER)]
    pub schedule: Option<Schedule>,
    /// Raises the scheduled rate from nothing, in a straight line over this many steps [default: 0]
    #[arg(long, value_name = "STEPS", help_heading = OPTIMIZER)]
    pub warmup: Option<u32>,
    /// Scales a longer gradient down to this L2 norm, over all weights; 0 never does [default: 0]
    #[arg(long, value_name = "NORM", help_heading = OPTIMIZER)]
    pub clip: Option<f64>,
    /// The decay of convolution and linear weights [default: 0]
    #[arg(long, value_name = "DECAY", help_heading = OPTIMIZER)]
    pub weight_decay: Option<f64>,
    /// Of the mean gradient, its square and the rate memory; the third may be left out [default: 0.9,0.999,0.9]
    #[arg(long, value_name = "C1,C2[,C3]", value_parser = parse_decay_rates, help_heading = OPTIMIZER)]
    pub decay_rates: Option<[f64; 3]>,
    /// Keeps either Adam from dividing by zero [default: 1e-8]
    #[arg(long, help_heading = OPTIMIZER)]
    pub delta: Option<f64>,
    /// improved-adam's look-ahead [default: 0.5], or sgd's momentum [default: 0.9]
    #[arg(long, help_heading = OPTIMIZER)]
    pub momentum: Option<f64>,
    /// What improved-adam's rate memory smooths [default: shared]
    #[arg(long, ignore_case = true, help_heading = OPTIMIZER)]
    pub rate_memory: Option<RateMemory>,

    /// Aligns the photos first, by a file of five points a face or a folder of .5pt files
    #[arg(long, value_name = "FILE", help_heading = IMAGES)]
    #[serde(skip)]
    pub landmarks: Option<PathBuf>,
    /// What to align to, or without --landmarks what the images are aligned to [default: by model]
    #[arg(long, ignore_case = true, help_heading = IMAGES)]
    pub template: Option<Template>,
    /// How a ResNet's images are scaled [default: stretch, or that of --init]
    #[arg(long, ignore_case = true, help_heading = IMAGES)]
    pub preprocessing: Option<Preprocessing>,
    /// Images a person to score and not train on; 0 trains on all [default: 1]
    #[arg(long, value_name = "N", help_heading = IMAGES)]
    pub holdout: Option<u32>,
    /// none, or any of noise,crop,mirror [default: crop,mirror]
    #[arg(long, value_name = "LIST", help_heading = IMAGES)]
    #[serde(serialize_with = "as_text")]
    pub augment: Option<Augment>,
    /// The deviation of the Gaussian noise, on pixels from 0 to 1 [default: 0.05]
    #[arg(long, value_name = "SIGMA", help_heading = IMAGES)]
    pub noise_sigma: Option<f64>,
    /// The share of pixels that salt and pepper hits [default: 0.02]
    #[arg(long, value_name = "SHARE", help_heading = IMAGES)]
    pub noise_fraction: Option<f64>,
    /// Decodes the images as the steps need them [default: past 250,000 images or 1 GiB of pixels]
    #[arg(long, value_name = "BOOL", help_heading = IMAGES)]
    #[arg(num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    pub stream: Option<bool>,

    /// Scores these pairs after each epoch: InsightFace's .bin, LFW's pairs.txt or lines of `path path 0|1`
    #[arg(long, value_name = "FILE", num_args = 1.., help_heading = VERIFY)]
    #[serde(skip)]
    pub verify: Vec<PathBuf>,
    /// Scores them this often as well
    #[arg(long, value_name = "STEPS", value_parser = value_parser!(u32).range(1..), help_heading = VERIFY)]
    pub verify_every: Option<u32>,
    /// The images that a list of pairs names [default: the list's own folder]
    #[arg(long, value_name = "DIR", help_heading = VERIFY)]
    #[serde(skip)]
    pub verify_images: Option<PathBuf>,
    /// Aligns those images first, as --landmarks does the set's
    #[arg(long, value_name = "FILE", help_heading = VERIFY)]
    #[serde(skip)]
    pub verify_landmarks: Option<PathBuf>,
}

fn parse_decay_rates(text: &str) -> Result<[f64; 3]> {
    let [.., usual] = Optimizer::new(OptimizerKind::ImprovedAdam).decay_rates;
    match text.split(',').map(|part| part.trim().parse().ok()).collect::<Option<Vec<f64>>>().as_deref() {
        Some(&[first, second]) => Ok([first, second, usual]),
        Some(&[first, second, third]) => Ok([first, second, third]),
        _ => bail!("give two or three numbers, like 0.9,0.999,0.9"),
    }
}

fn as_text<S: Serializer>(value: &Option<impl Display>, serializer: S) -> Result<S::Ok, S::Error> {
    value.as_ref().map(ToString::to_string).serialize(serializer)
}
