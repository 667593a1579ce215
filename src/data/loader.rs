//! Decoding a streamed set's samples ahead of the steps that need them.

use std::collections::{HashMap, HashSet};
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread;

use anyhow::{Context, Result, bail, ensure};
use rayon::prelude::*;
use xxhash_rust::xxh3::xxh3_64;

use super::{Dataset, Framing, Images, Split, Unreadable};
use crate::random::{Purpose, Random};
use crate::tape::Sample;

/// How many images of other people may stand in for one whose person has none left. Where all of those are
/// unreadable, so is nearly the whole set.
const STRANGERS_TRIED: usize = 64;
/// One is being filled, one waits and one is on its way to the device.
const CHUNKS: usize = 3;

/// Gives each sample its pixels. An image that turns out to be damaged, or to be a held-out picture, gives way to
/// another that depends on the set alone, so neither the thread count nor a resume changes a result.
pub struct Loader {
    images: Arc<Images>,
    framing: Framing,
    slots: Vec<Slot>,
    train: Vec<u32>,
    /// Of the held-out images' stored pixels.
    held_out: HashSet<u64>,
    left_out: Mutex<LeftOut>,
}

/// An image of the dataset.
struct Slot {
    identity: u64,
    /// Among the images that were found, some of which the dataset lacks.
    place: u32,
    label: u32,
    is_trained: bool,
}

#[derive(Default)]
struct LeftOut {
    known: HashSet<u32>,
    untold: HashMap<u32, Unreadable>,
}

/// Samples that follow each other, and an image of the stored size for each.
#[derive(Default)]
pub struct Chunk {
    /// They name their images as the dataset does.
    pub samples: Vec<Sample>,
    pub pixels: Vec<u8>,
}

impl Loader {
    /// `None` for a set that is not streamed. It decodes the held-out images, and takes those that are damaged out of
    /// the split.
    pub fn new(data: &Dataset, split: &mut Split) -> Result<Option<Self>> {
        let Some(stream) = &data.stream else { return Ok(None) };
        let slot = |index: usize| Slot {
            identity: data.origins[index].identity(),
            place: stream.places[index],
            label: data.labels[index] as u32,
            is_trained: false,
        };
        let mut loader = Self {
            images: Arc::clone(&stream.images),
            framing: data.framing,
            slots: (0..data.labels.len()).map(slot).collect(),
            train: split.train.iter().map(|&index| index as u32).collect(),
            held_out: HashSet::new(),
            left_out: Mutex::default(),
        };
        split.train.iter().for_each(|&index| loader.slots[index].is_trained = true);
        let hash = |stored: &mut Vec<u8>, &index: &usize| {
            Ok(loader.read(index as u32, stored)?.then(|| xxh3_64(stored)))
        };
        let hashes = split.holdout.par_iter().map_init(|| vec![0; data.framing.stored.elements()], hash);
        let hashes: Vec<Option<u64>> = hashes.collect::<Result<_>>()?;
        split.holdout =
            split.holdout.iter().zip(&hashes).filter_map(|(&index, hash)| hash.and(Some(index))).collect();
        loader.held_out = hashes.into_iter().flatten().collect();
        Ok(Some(loader))
    }

    /// Decodes `samples` on other threads, in chunks of `size`, and stays a few chunks ahead of the caller.
    pub fn start(self: &Arc<Self>, samples: Vec<Sample>, size: usize) -> Result<Chunks> {
        let ((ready_sender, ready), (spent, spent_receiver)) = (mpsc::channel(), mpsc::channel());
        (0..CHUNKS).for_each(|_| _ = spent.send(Chunk::default()));
        let loader = Arc::clone(self);
        thread::Builder::new().spawn(move || {
            for (samples, mut chunk) in samples.chunks(size).zip(spent_receiver) {
                if ready_sender.send(loader.fill(samples, &mut chunk).map(|()| chunk)).is_err() {
                    return;
                }
            }
        })?;
        Ok(Chunks { ready, spent })
    }

    /// The images that have been left out since the last call, in the order of the set. None is told twice.
    pub fn left_out(&self) -> Vec<Unreadable> {
        let mut untold: Vec<_> =
            self.left_out.lock().unwrap_or_else(PoisonError::into_inner).untold.drain().collect();
        untold.sort_by_key(|&(index, _)| index);
        untold.into_iter().map(|(_, image)| image).collect()
    }

    fn fill(&self, samples: &[Sample], chunk: &mut Chunk) -> Result<()> {
        let size = self.framing.stored.elements();
        samples.clone_into(&mut chunk.samples);
        chunk.pixels.resize(samples.len() * size, 0);
        let each = chunk.samples.par_iter_mut().zip(chunk.pixels.par_chunks_mut(size));
        each.try_for_each(|(sample, stored)| {
            if !self.read(sample.image, stored)? {
                sample.image = self.stand_in(sample.image, stored)?;
                sample.label = self.slots[sample.image as usize].label;
            }
            Ok(())
        })
    }

    /// Reads the person's next training image that is sound, or else someone else's.
    fn stand_in(&self, image: u32, stored: &mut [u8]) -> Result<u32> {
        let label = |index: u32| self.slots[index as usize].label;
        let start = self.train.partition_point(|&other| label(other) < label(image));
        let own = &self.train[start..self.train.partition_point(|&other| label(other) <= label(image))];
        let (before, after) = own.split_at(own.partition_point(|&other| other <= image));
        let mut random = Random::new(0, Purpose::Sampling, image.into());
        let strangers = (0..STRANGERS_TRIED).map(|_| self.train[random.below(self.train.len())]);
        for other in after.iter().chain(before).copied().chain(strangers) {
            if self.read(other, stored)? {
                return Ok(other);
            }
        }
        bail!("nearly all of the set's images are unreadable: `facekiln inspect` names them")
    }

    /// Whether the image is sound. It fails if its file has changed, since leaving it out then would not repeat.
    fn read(&self, image: u32, stored: &mut [u8]) -> Result<bool> {
        let Slot { identity, place, is_trained, .. } = self.slots[image as usize];
        let left_out = || self.left_out.lock().unwrap_or_else(PoisonError::into_inner);
        if left_out().known.contains(&image) {
            return Ok(false);
        }
        let path = self.images.path(place as usize);
        let loaded =
            self.images.load(place as usize).with_context(|| format!("{path:?} can no longer be read"))?;
        ensure!(loaded.origin.identity() == identity, "{path:?} has changed since the run began");
        let framed = loaded.frame(self.framing, stored).and_then(|_| {
            let leaks = is_trained && !self.held_out.is_empty() && self.held_out.contains(&xxh3_64(stored));
            ensure!(!leaks, "it has the same pixels as a held-out image");
            Ok(())
        });
        let Err(error) = framed else { return Ok(true) };
        let mut left_out = left_out();
        if left_out.known.insert(image) {
            left_out.untold.insert(image, Unreadable::new(path, None, &error));
        }
        Ok(false)
    }
}

/// The chunks of one list of samples, in order. Dropping it ends the work on them.
pub struct Chunks {
    ready: Receiver<Result<Chunk>>,
    spent: Sender<Chunk>,
}

impl Chunks {
    /// Waits for the next one. `None` after the last.
    pub fn wait(&self) -> Result<Option<Chunk>> {
        self.ready.recv().ok().transpose()
    }

    /// The next one, if it is ready.
    pub fn poll(&self) -> Result<Option<Chunk>> {
        self.ready.try_recv().ok().transpose()
    }

    /// Each chunk has to come back, since only a few exist.
    pub fn give_back(&self, chunk: Chunk) {
        _ = self.spent.send(chunk);
    }
}
