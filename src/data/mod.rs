//! Face images: where they come from, which are held out, and the order in which they are trained on.

mod align;
mod decode;
mod framing;
mod generated;
mod images;
mod inspection;
mod loaded;
mod loader;
mod manifest;
mod packing;
pub(crate) mod provenance;
mod read;
mod resize;
mod sampling;
mod source;
mod split;

use std::collections::HashMap;
use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rayon::prelude::*;
use serde::{Deserialize, Serialize, Serializer};
use xxhash_rust::xxh3::xxh3_64;

pub use align::{Points, Template};
pub use decode::MAX_PIXELS;
pub(crate) use decode::has_image_ending;
pub use framing::{Framing, Preprocessing};
pub use generated::generated_faces;
pub use images::Images;
pub use inspection::{Copies, Inspection, Person, Size};
#[doc(hidden)]
pub use loader::{Chunk, Chunks, Loader};
pub use manifest::{Listed, Manifest};
pub use packing::{PackSummary, Packing};
pub(crate) use read::are_many;
pub use read::{Progress, read_folder, read_set};
pub use sampling::{Augment, Sampler};
pub use source::{Layout, is_pack};
pub(crate) use source::{Store, read_text, text};
pub use split::Split;

use crate::tape::Sample;

/// Labelled images of one size: all decoded, or streamed and decoded when they are wanted.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Dataset {
    /// The people's names, in byte order.
    pub classes: Vec<String>,
    /// Each image's position in `classes`.
    pub labels: Vec<usize>,
    pub origins: Vec<Origin>,
    pub framing: Framing,
    /// One image of the stored size after another, each row by row. A streamed set has none.
    pub pixels: Vec<u8>,
    pub layout: Layout,
    pub ignored: Ignored,
    stream: Option<Stream>,
}

/// Where a streamed set's pixels come from.
#[derive(Clone)]
struct Stream {
    images: Arc<Images>,
    /// For each image of the set, its position among those, and a hash that its copies share.
    places: Vec<u32>,
    hashes: Vec<u64>,
}

impl PartialEq for Stream {
    fn eq(&self, other: &Self) -> bool {
        self.hashes == other.hashes
    }
}

impl Eq for Stream {}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} streamed images", self.places.len())
    }
}

/// What is known of an image wherever its set lies, and however it is framed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Origin {
    /// Its path within the source, or its number in a file of many.
    pub name: String,
    /// Of the bytes that it was decoded from. A crop that facekiln saved has its photo's.
    pub checksum: u64,
    /// For an aligned image, a checksum that tells it from other crops of its photo.
    pub landmarks: Option<u64>,
    /// Its width and height, upright, or [`Origin::UNKNOWN_SIZE`] for a streamed image that is not decoded yet.
    pub size: (u32, u32),
    /// Whether the set's own split holds it out.
    pub held_out: bool,
    /// Whether the weights that a run starts from were trained on it. If so it is never held out.
    pub seen: bool,
}

impl Origin {
    pub const UNKNOWN_SIZE: (u32, u32) = (0, 0);

    /// It changes with the file's bytes and with the landmarks.
    fn identity(&self) -> u64 {
        self.landmarks.unwrap_or(self.checksum)
    }
}

/// What a source holds besides the images of its [`Dataset`], hidden names aside.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Ignored {
    /// Those in the subfolders, and then those beside them.
    pub files: Vec<PathBuf>,
    /// Subfolders without images.
    pub folders: Vec<PathBuf>,
    pub unreadable: Vec<Unreadable>,
    /// The images that would have put one picture on both sides of the set's own split.
    pub leaks: Vec<String>,
    /// The people whom the set's own split gives nothing to train on.
    pub strangers: Vec<String>,
}

/// An image that is damaged or missing, or the line of a list that should have given one.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Unreadable {
    #[serde(serialize_with = "as_text")]
    pub path: PathBuf,
    pub line: Option<usize>,
    pub cause: String,
}

impl Unreadable {
    fn new(path: &Path, line: Option<usize>, error: &anyhow::Error) -> Self {
        // A decoder may quote the file, whose control characters must not drive a terminal.
        let cause = format!("{error:#}").trim_end().replace(char::is_control, " ");
        Self { path: path.into(), line, cause }
    }
}

impl fmt::Display for Unreadable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let line = self.line.map(|line| format!(", line {line}")).unwrap_or_default();
        write!(f, "{:?}{line}: {}", self.path, self.cause)
    }
}

fn as_text<S: Serializer>(path: &Path, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(&path.display())
}

impl Dataset {
    /// Images that were made in memory: `pixels` has one of the stored size for each label.
    pub fn new(classes: Vec<String>, labels: Vec<usize>, framing: Framing, pixels: Vec<u8>) -> Self {
        let origin = |((image, &label), number): ((&[u8], &usize), usize)| Origin {
            name: format!("{}/{number}", classes[label]),
            checksum: xxh3_64(image),
            landmarks: None,
            size: (framing.stored.width as u32, framing.stored.height as u32),
            held_out: false,
            seen: false,
        };
        let origins =
            pixels.chunks_exact(framing.stored.elements()).zip(&labels).zip(1..).map(origin).collect();
        Self {
            classes,
            labels,
            origins,
            framing,
            pixels,
            layout: Layout::Memory,
            ignored: Ignored::default(),
            stream: None,
        }
    }

    pub fn is_streamed(&self) -> bool {
        self.stream.is_some()
    }

    /// One image of the stored size, which a streamed set decodes now.
    pub fn image(&self, index: usize) -> Result<Vec<u8>, Unreadable> {
        let size = self.framing.stored.elements();
        let Some(Stream { images, places, .. }) = &self.stream else {
            return Ok(self.pixels[index * size..][..size].into());
        };
        let mut stored = vec![0; size];
        images.frame(places[index] as usize, self.framing, &mut stored).map(|_| stored)
    }

    /// The origins whose size is known: all, unless the set is streamed.
    pub fn sized(&self) -> impl Iterator<Item = &Origin> {
        self.origins.iter().filter(|origin| origin.size != Origin::UNKNOWN_SIZE)
    }

    /// All the images, unless the set is streamed.
    pub fn images(&self) -> std::slice::ChunksExact<'_, u8> {
        self.pixels.chunks_exact(self.framing.stored.elements())
    }

    /// The width and height that all its images had before they were resized, if they agree.
    pub fn crop_size(&self) -> Option<(u32, u32)> {
        let first = self.sized().next().filter(|_| self.layout != Layout::Memory)?.size;
        let shared = self.sized().all(|origin| origin.size == first).then_some(first);
        let is_aligned_here = self.origins.iter().any(|origin| origin.landmarks.is_some());
        let template = self.framing.alignment.map(Template::size);
        if is_aligned_here { template.or(shared) } else { shared.or(template) }
    }

    /// The image at `index`, without augmentation.
    pub fn sample(&self, index: usize) -> Sample {
        Sample::clean(index, self.labels[index])
    }

    /// Sorts the images at `indices` into one list a person.
    pub fn by_person(&self, indices: impl IntoIterator<Item = usize>) -> Vec<Vec<usize>> {
        let mut people = vec![Vec::new(); self.classes.len()];
        for index in indices {
            people[self.labels[index]].push(index);
        }
        people
    }

    /// One list for each different picture, of the images that have its pixels or were aligned from its photo,
    /// in the order of their first. A streamed set knows only the copies that have the same bytes.
    pub fn copies(&self) -> Vec<Vec<usize>> {
        let hashes: Vec<u64> = match &self.stream {
            Some(stream) => stream.hashes.clone(),
            None => self.pixels.par_chunks(self.framing.stored.elements()).map(xxh3_64).collect(),
        };
        // Each image leads to an earlier one of its picture, and the first to itself.
        let mut earlier: Vec<usize> = (0..hashes.len()).collect();
        let first_of = |earlier: &[usize], mut index: usize| {
            while earlier[index] != index {
                index = earlier[index];
            }
            index
        };
        let mut firsts = HashMap::new();
        for (index, (hash, origin)) in hashes.into_iter().zip(&self.origins).enumerate() {
            for key in [hash].into_iter().chain(origin.landmarks.map(|_| origin.checksum)) {
                let [a, b] = [index, *firsts.entry(key).or_insert(index)].map(|it| first_of(&earlier, it));
                earlier[a.max(b)] = a.min(b);
            }
        }
        let mut copies = vec![Vec::new(); earlier.len()];
        (0..earlier.len()).for_each(|index| copies[first_of(&earlier, index)].push(index));
        copies.retain(|same| !same.is_empty());
        copies
    }

    /// Drops the images that are not `kept`, and the people who then have none.
    pub fn retain(&mut self, kept: &[bool]) {
        fn sieve<T>(items: &mut Vec<T>, kept: &[bool]) {
            let mut kept = kept.iter();
            items.retain(|_| kept.next() == Some(&true));
        }
        match &mut self.stream {
            Some(Stream { places, hashes, .. }) => {
                sieve(places, kept);
                sieve(hashes, kept);
            }
            None => close_gaps(&mut self.pixels, self.framing, kept),
        }
        sieve(&mut self.origins, kept);
        sieve(&mut self.labels, kept);
        let people = self.by_person(0..self.labels.len());
        sieve(&mut self.classes, &people.iter().map(|own| !own.is_empty()).collect::<Vec<_>>());
        for (label, own) in people.iter().filter(|own| !own.is_empty()).enumerate() {
            own.iter().for_each(|&index| self.labels[index] = label);
        }
    }
}

/// Asked before work whose allocations would abort the program if they failed.
fn fits_in_memory(bytes: usize) -> bool {
    let mut room = Vec::<u8>::new();
    let fits = room.try_reserve_exact(bytes).is_ok();
    // The compiler would drop an allocation that is never used.
    std::hint::black_box(room);
    fits
}

/// Leaves only the images that are `kept`, without a second copy of the set.
fn close_gaps(pixels: &mut Vec<u8>, framing: Framing, kept: &[bool]) {
    let (size, mut end) = (framing.stored.elements(), 0);
    for start in (0..kept.len()).filter(|&index| kept[index]).map(|index| index * size) {
        if start != end {
            pixels.copy_within(start..start + size, end);
        }
        end += size;
    }
    pixels.truncate(end);
}

#[cfg(test)]
mod testing {
    use proptest::test_runner::{Config, RngSeed};

    use super::{Dataset, Framing};
    use crate::tape::Shape;

    pub fn seeded() -> Config {
        Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
    }

    /// A set of flat images: for each person, the grey level of each of theirs.
    pub fn flat_images(people: &[Vec<u8>]) -> Dataset {
        let framing = Framing::exact(Shape::new(32, 16, 1));
        Dataset::new(
            (0..people.len()).map(|person| person.to_string()).collect(),
            people.iter().enumerate().flat_map(|(label, own)| vec![label; own.len()]).collect(),
            framing,
            people.iter().flatten().flat_map(|&level| vec![level; framing.stored.elements()]).collect(),
        )
    }
}
