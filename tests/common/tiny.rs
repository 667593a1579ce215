//! A run through the library that is small enough for the simulator, and for a checkpoint in the repository.

use std::num::NonZeroUsize;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use facekiln::backend::Device;
use facekiln::data::{Dataset, Framing, generated_faces};
use facekiln::tape::{Layer, Loss, Network, Optimizer, OptimizerKind, Shape, Tape, Window};
use facekiln::train::{
    Checkpoint, Epoch, Event, Length, Outcome, Recipe, RunIdentity, Saving, Step, Trainer,
};

pub struct Tiny {
    pub network: Network,
    pub data: Dataset,
    pub recipe: Recipe,
}

/// All that a run reported, and the checkpoints that it left as bytes.
#[derive(Debug, PartialEq)]
pub struct Record {
    pub steps: Vec<Step>,
    pub epochs: Vec<Epoch>,
    pub checkpoints: Vec<Vec<u8>>,
    pub outcome: Outcome,
}

impl Tiny {
    /// 20 steps, 9 to an epoch. Every layer has padding, and the MFM interleaves its filters.
    pub fn new() -> Self {
        let (input, mut tape) = (Shape::new(8, 8, 1), Tape::new());
        let mut x = tape.image(input);
        x = tape.conv(x, Layer::new("stem", 6), Window::centred(3, 1));
        x = tape.mfm(x);
        x = tape.max_pool(x, Window::HALVING);
        x = tape.conv(x, Layer::new("conv", 4).without_bias(), Window::centred(3, 2));
        x = tape.batch_norm(x, "norm");
        x = tape.relu(x);
        x = tape.linear(x, Layer::new("embed", 5));
        let network = tape.classify(x, 0.2, Layer::new("head", 3)).unwrap();
        let augment = "noise,crop,mirror".parse().unwrap();
        let recipe = Recipe {
            loss: Loss::JOINT,
            optimizer: Optimizer::new(OptimizerKind::ImprovedAdam),
            length: Length::Steps(20),
            batch: 4,
            rate: 1e-3,
            augment,
            ..Recipe::default()
        };
        Self { network, data: generated_faces(3, 5, Framing::exact(input), 0), recipe }
    }

    pub fn trainer(&self, device: &Device, checkpoint: Option<&[u8]>) -> Trainer<'_> {
        let mut trainer = Trainer::new(device, &self.network, &self.data, &self.recipe).unwrap();
        if let Some(bytes) = checkpoint {
            trainer.restore(Checkpoint::from_bytes(bytes).unwrap().state).unwrap();
        }
        trainer
    }

    /// Saves after each multiple of `every` steps, or never for 0.
    pub fn run(&self, device: &Device, checkpoint: Option<&[u8]>, every: usize) -> Record {
        let (mut steps, mut epochs, mut checkpoints) = (Vec::new(), Vec::new(), Vec::new());
        let saving =
            Saving { every: NonZeroUsize::new(every), period: Duration::MAX, stop: &AtomicBool::new(false) };
        let report = |event: Event| {
            match event {
                Event::Steps(taken) => steps.extend(taken),
                Event::Epoch(epoch) => epochs.push(epoch),
                _ => {}
            }
            Ok(())
        };
        let save = |state, _| {
            Checkpoint { run: RunIdentity::default(), state }.to_bytes().map(|it| checkpoints.push(it))
        };
        let outcome = self.trainer(device, checkpoint).run_saving(saving, report, save).unwrap();
        Record { steps, epochs, checkpoints, outcome }
    }
}

/// Gives a changed checkpoint a checksum that matches.
pub fn sealed(mut bytes: Vec<u8>) -> Vec<u8> {
    if let Some((body, checksum)) = bytes.split_last_chunk_mut() {
        *checksum = xxhash_rust::xxh3::xxh3_64(body).to_le_bytes();
    }
    bytes
}
