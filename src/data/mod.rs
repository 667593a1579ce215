//! Face images: where they come from, which are held out, and the order in which they are trained on.

mod decode;
mod folder;
mod framing;
mod generated;
mod manifest;
mod progressive;
mod sampling;
mod split;

pub use decode::MAX_PIXELS;
pub use folder::{Ignored, read_folder};
pub use framing::Framing;
pub use generated::generated_faces;
pub use manifest::{Listed, Manifest};
pub use sampling::{Augment, Sampler};
pub use split::Split;

use crate::tape::Sample;

/// Labelled images, decoded and brought to one size.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Dataset {
    /// The people's names, in byte order.
    pub classes: Vec<String>,
    /// Each image's position in `classes`.
    pub labels: Vec<usize>,
    pub origins: Vec<Origin>,
    pub framing: Framing,
    /// One image of the stored size after another, each row by row.
    pub pixels: Vec<u8>,
    pub ignored: Ignored,
}

/// What tells an image from the others, wherever its set lies and however it is framed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Origin {
    /// Its path within the source, or its number in a file of many.
    pub name: String,
    /// Of the bytes that it was decoded from.
    pub checksum: u64,
}

impl Origin {
    fn new(name: String, bytes: &[u8]) -> Self {
        Self { name, checksum: xxhash_rust::xxh3::xxh3_64(bytes) }
    }
}

impl Dataset {
    /// Images that were made in memory: `pixels` has one of the stored size for each label.
    pub fn new(classes: Vec<String>, labels: Vec<usize>, framing: Framing, pixels: Vec<u8>) -> Self {
        let images = pixels.chunks_exact(framing.stored.elements()).zip(&labels).zip(1..);
        let origins = images
            .map(|((image, &label), number)| Origin::new(format!("{}/{number}", classes[label]), image))
            .collect();
        Self { classes, labels, origins, framing, pixels, ignored: Ignored::default() }
    }

    pub fn images(&self) -> std::slice::ChunksExact<'_, u8> {
        self.pixels.chunks_exact(self.framing.stored.elements())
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
