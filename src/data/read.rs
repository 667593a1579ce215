//! Decoding a whole set, in parallel.

use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::{Context, Result, bail, ensure};
use rayon::prelude::*;

use super::{Dataset, Framing, Images, Unreadable, close_gaps};

/// How many unreadable images an error lists.
const MAX_NAMED: usize = 20;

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

impl Images {
    /// Decodes all of a labelled set.
    pub fn read(self, framing: Framing, progress: Progress) -> Result<Dataset> {
        let (count, size) = (self.len(), framing.stored.elements());
        ensure!(
            (0..count).map(|index| self.person(index)).is_sorted(),
            "the images are not in the order of their people"
        );
        let Ok(mut pixels) = bytemuck::try_zeroed_vec(count * size) else {
            bail!(
                "{count} images of {} do not fit in memory: use fewer, or a smaller --input",
                framing.stored
            );
        };
        let done = AtomicUsize::new(0);
        let read = |(index, stored)| {
            let result = self.frame(index, framing, stored);
            progress(done.fetch_add(1, Ordering::Relaxed) + 1, count);
            result
        };
        let results: Vec<_> = pixels.par_chunks_mut(size).enumerate().map(read).collect();
        close_gaps(&mut pixels, framing, &results.iter().map(Result::is_ok).collect::<Vec<_>>());

        let (mut classes, mut labels, mut origins) = (Vec::<String>::new(), vec![], vec![]);
        let mut ignored = self.ignored.clone();
        for (index, result) in results.into_iter().enumerate() {
            match result {
                Ok(origin) => {
                    if classes.last().is_none_or(|last| last != self.person(index)) {
                        classes.push(self.person(index).into());
                    }
                    labels.push(classes.len() - 1);
                    origins.push(origin);
                }
                Err(unreadable) => ignored.unreadable.push(unreadable),
            }
        }
        Ok(Dataset { classes, labels, origins, framing, pixels, layout: self.layout, ignored })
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
