//! From the images that were found to a dataset, with their pixels or without.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::{Context, Result, bail, ensure};
use rayon::prelude::*;
use xxhash_rust::xxh3::xxh3_64;

use super::{Dataset, Framing, Images, Origin, Stream, Unreadable, close_gaps};

/// How many unreadable images an error lists.
const MAX_NAMED: usize = 20;
/// Past either, a set is streamed. They are fixed, so that every machine reads a set in the same way.
const MAX_HELD_IMAGES: usize = 250_000;
const MAX_HELD_BYTES: usize = 1 << 30;
/// How many images of a streamed set are decoded at the start, to learn their size and that they are images.
const SPOT_CHECKS: usize = 256;

/// Is told, from any thread, how many images are done and how many there are.
pub type Progress<'a> = &'a (dyn Fn(usize, usize) + Sync);

/// Reads every image of a folder, list, MNIST file or archive, and lists those that it cannot in `ignored`.
///
/// `root` is where a list's paths start, if not at its own folder.
pub fn read_set(path: &Path, root: Option<&Path>, framing: Framing, progress: Progress) -> Result<Dataset> {
    Images::open(path, root)?.read(framing, progress)
}

/// A set that is ready to train on. With nobody to tell of an unreadable image, it fails on one.
pub fn read_folder(path: &Path, framing: Framing) -> Result<Dataset> {
    let data = read_set(path, None, framing, &|_, _| {})?;
    data.check_unreadable(0).with_context(|| format!("cannot use {path:?}"))?;
    Ok(data.for_training())
}

/// Whether it is better to [stream](Images::stream) so many images than to [read](Images::read) them.
pub(crate) fn are_many(images: usize, framing: Framing) -> bool {
    images > MAX_HELD_IMAGES || images.saturating_mul(framing.stored.elements()) > MAX_HELD_BYTES
}

impl Images {
    /// Decodes all of a labelled set, and keeps the pixels.
    pub fn read(self, framing: Framing, progress: Progress) -> Result<Dataset> {
        self.check_order()?;
        let (framing, count, size) = (self.settle(framing)?, self.len(), framing.stored.elements());
        let Ok(mut pixels) = bytemuck::try_zeroed_vec(count * size) else {
            bail!("{count} images of {} do not fit in memory: add --stream", framing.stored);
        };
        let count_one = counter(count, progress);
        let read = |(index, stored)| (self.frame(index, framing, stored), count_one()).0;
        let results: Vec<_> = pixels.par_chunks_mut(size).enumerate().map(read).collect();
        close_gaps(&mut pixels, framing, &results.iter().map(Result::is_ok).collect::<Vec<_>>());
        Ok(Dataset { pixels, ..self.dataset(framing, results) })
    }

    /// A labelled set whose images are decoded when a step needs them. It reads each file for its checksum, and
    /// decodes only a few.
    pub fn stream(self, framing: Framing, progress: Progress) -> Result<Dataset> {
        let gap = self.len().div_ceil(SPOT_CHECKS);
        let (checked, faults) = (AtomicUsize::new(0), AtomicUsize::new(0));
        let data = self.without_pixels(framing, progress, |images, index, framing, stored| {
            let loaded = images.load(index).and_then(|loaded| loaded.check_start().map(|()| loaded))?;
            let hash = loaded.hash();
            if index % gap != 0 {
                return Ok((loaded.origin, hash));
            }
            checked.fetch_add(1, Ordering::Relaxed);
            let origin =
                loaded.frame(framing, stored).inspect_err(|_| _ = faults.fetch_add(1, Ordering::Relaxed))?;
            Ok((origin, hash))
        })?;
        let (checked, faults) = (checked.into_inner(), faults.into_inner());
        if let Some(first) = data.ignored.unreadable.first().filter(|_| 2 * faults > checked) {
            bail!(
                "{faults} of {checked} images from across the set cannot be decoded. The first fault is in {first}"
            );
        }
        Ok(data)
    }

    /// Decodes all of a labelled set and finds all its faults, as [`Self::read`] does, but keeps no pixels.
    pub fn survey(self, framing: Framing, progress: Progress) -> Result<Dataset> {
        self.without_pixels(framing, progress, |images, index, framing, stored| {
            Ok((images.load(index)?.frame(framing, stored)?, xxh3_64(stored)))
        })
    }

    /// `learn` gets room for one stored image, and returns a hash that the image's copies share.
    fn without_pixels(
        self,
        framing: Framing,
        progress: Progress,
        learn: impl Fn(&Self, usize, Framing, &mut [u8]) -> Result<(Origin, u64)> + Sync,
    ) -> Result<Dataset> {
        self.check_order()?;
        let (framing, count_one) = (self.settle(framing)?, counter(self.len(), progress));
        let mut hashes = vec![0; self.len()];
        let one = |stored: &mut Vec<u8>, (index, hash): (usize, &mut u64)| {
            let learnt = (learn(&self, index, framing, stored), count_one()).0;
            let origin;
            (origin, *hash) = learnt.map_err(|error| self.unreadable(index, &error))?;
            Ok(origin)
        };
        let each = hashes.par_iter_mut().enumerate();
        let results: Vec<_> = each.map_init(|| vec![0; framing.stored.elements()], one).collect();
        let places: Vec<u32> =
            (0..self.len() as u32).filter(|&index| results[index as usize].is_ok()).collect();
        let hashes = places.iter().map(|&place| hashes[place as usize]).collect();
        let data = self.dataset(framing, results);
        Ok(Dataset { stream: Some(Stream { images: Arc::new(self), places, hashes }), ..data })
    }

    /// It has no pixels yet.
    fn dataset(&self, framing: Framing, results: Vec<Result<Origin, Unreadable>>) -> Dataset {
        let (mut classes, mut labels) = (Vec::<String>::new(), Vec::with_capacity(results.len()));
        let mut ignored = self.ignored.clone();
        let sort = |(index, result): (usize, Result<Origin, Unreadable>)| {
            let origin = result.map_err(|image| ignored.unreadable.push(image)).ok()?;
            if classes.last().is_none_or(|last| last != self.person(index)) {
                classes.push(self.person(index).into());
            }
            labels.push(classes.len() - 1);
            Some(origin)
        };
        let origins = results.into_iter().enumerate().filter_map(sort).collect();
        Dataset {
            classes,
            labels,
            origins,
            framing,
            pixels: Vec::new(),
            layout: self.layout,
            ignored,
            stream: None,
        }
    }

    pub(super) fn check_order(&self) -> Result<()> {
        let people = (0..self.len()).map(|index| self.person(index));
        ensure!(people.is_sorted(), "the images are not in the order of their people");
        ensure!(u32::try_from(self.len()).is_ok(), "a set has at most {} images", u32::MAX);
        Ok(())
    }
}

/// Tells `progress` of about every thousandth of the work, since a bar costs more than a small image does.
fn counter(count: usize, progress: Progress) -> impl Fn() + Sync {
    let done = AtomicUsize::new(0);
    move || {
        let done = done.fetch_add(1, Ordering::Relaxed) + 1;
        if done.is_multiple_of(count.div_ceil(1000)) || done == count {
            progress(done, count);
        }
    }
}

impl Dataset {
    /// Fails if there are no images, or if more than `most` could not be read.
    pub fn check_unreadable(&self, most: usize) -> Result<()> {
        Unreadable::check(&self.ignored.unreadable, self.labels.len(), most)
    }
}

impl Unreadable {
    /// Fails, naming them, if there are more than `most`, or no `readable` image beside them.
    pub fn check(unreadable: &[Self], readable: usize, most: usize) -> Result<()> {
        let named: String = unreadable.iter().take(MAX_NAMED).map(|image| format!("\n  {image}")).collect();
        ensure!(
            unreadable.len() <= most,
            "{} of its {} images cannot be read:{named}{}",
            unreadable.len(),
            unreadable.len() + readable,
            if unreadable.len() > MAX_NAMED { "\n  and more" } else { "" }
        );
        ensure!(readable > 0, "it has no images");
        Ok(())
    }
}
