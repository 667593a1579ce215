//! Decoding a whole set, in parallel.

use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::{Context, Result, bail, ensure};
use image::GenericImageView;
use rayon::prelude::*;
use xxhash_rust::xxh3::xxh3_64;

use super::decode::decode;
use super::source::{self, Content, Entry, Store};
use super::{Dataset, Framing, Origin, Unreadable, close_gaps};

/// How many unreadable images an error lists.
const MAX_NAMED: usize = 20;

/// Reads every image of a folder, list, MNIST file or archive, and lists those that it cannot in `ignored`.
///
/// `root` is where a list's paths start, if not at its own folder. `progress` is told after each image, from
/// any thread, how many are done and how many there are.
pub fn read_set(
    path: &Path,
    root: Option<&Path>,
    framing: Framing,
    progress: &(dyn Fn(usize, usize) + Sync),
) -> Result<Dataset> {
    let (listing, store) = source::open(path, root)?;
    let (count, size) = (listing.entries.len(), framing.stored.elements());
    let Ok(mut pixels) = bytemuck::try_zeroed_vec(count * size) else {
        bail!("{count} images of {} do not fit in memory: use fewer, or a smaller --input", framing.stored);
    };
    let done = AtomicUsize::new(0);
    let read = |(stored, entry)| {
        let result = read_image(&store, entry, framing, stored);
        progress(done.fetch_add(1, Ordering::Relaxed) + 1, count);
        result
    };
    let results: Vec<_> = pixels.par_chunks_mut(size).zip(listing.entries).map(read).collect();
    close_gaps(&mut pixels, framing, &results.iter().map(Result::is_ok).collect::<Vec<_>>());

    let (mut classes, mut labels, mut origins, mut ignored) = (vec![], vec![], vec![], listing.ignored);
    for result in results {
        match result {
            Ok((person, origin)) => {
                if classes.last() != Some(&person) {
                    classes.push(person);
                }
                labels.push(classes.len() - 1);
                origins.push(origin);
            }
            Err(unreadable) => ignored.unreadable.push(unreadable),
        }
    }
    Ok(Dataset { classes, labels, origins, framing, pixels, layout: listing.layout, ignored })
}

/// A set that is ready to train on. With nobody to tell of an unreadable image, it fails on one.
pub fn read_folder(path: &Path, framing: Framing) -> Result<Dataset> {
    let data = read_set(path, None, framing, &|_, _| {})?;
    data.check_unreadable(0).with_context(|| format!("cannot use {path:?}"))?;
    Ok(data.for_training())
}

impl Dataset {
    /// Fails if there are no images, or if more than `most` could not be read.
    pub fn check_unreadable(&self, most: usize) -> Result<()> {
        let unreadable = &self.ignored.unreadable;
        let named: String = unreadable.iter().take(MAX_NAMED).map(|image| format!("\n  {image}")).collect();
        ensure!(
            unreadable.len() <= most,
            "{} of its {} images cannot be read:{named}{}",
            unreadable.len(),
            unreadable.len() + self.labels.len(),
            if unreadable.len() > MAX_NAMED { "\n  and more" } else { "" }
        );
        ensure!(!self.labels.is_empty(), "it has no images");
        Ok(())
    }
}

/// Fills `stored`, and returns the image's person and origin.
fn read_image(
    store: &Store,
    Entry { name, person, held_out, content }: Entry,
    framing: Framing,
    stored: &mut [u8],
) -> Result<(String, Origin), Unreadable> {
    let (decoded, path) = match content {
        Content::File(path) => {
            (store.read(&path).and_then(|bytes| Ok((xxh3_64(&bytes), decode(&bytes)?))), path)
        }
        Content::Pixels(image) => (Ok((xxh3_64(&image), image.into())), name.clone().into()),
    };
    let fitted = decoded.and_then(|(checksum, image)| {
        let size = image.dimensions();
        framing.fit(image, stored)?;
        Ok((person, Origin { name, checksum, size, held_out, seen: false }))
    });
    fitted.map_err(|error| Unreadable::new(&path, None, &error))
}
