//! Finding a set's images and their labels, in whatever form it comes. Nothing is decoded here.

mod archive;
mod compression;
mod folder;
mod list;
mod mnist;
mod store;
mod text;

use std::fmt::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use image::GrayImage;
use serde::Serialize;

use super::Ignored;
use list::Root;
pub use store::Store;

const TRAINING_NAMES: [&str; 2] = ["train", "training"];
/// `t10k` is MNIST's.
const HELD_OUT_NAMES: [&str; 7] = ["test", "testing", "val", "valid", "validation", "dev", "t10k"];

/// What says who is in each image.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Layout {
    Folders,
    Flat,
    OnePerson,
    List,
    Mnist,
    Memory,
}

impl fmt::Display for Layout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Folders => "a folder a person",
            Self::Flat => "one folder, with the person before the first dot of each name",
            Self::OnePerson => "one folder without labels, taken as one person",
            Self::List => "a list of paths and labels",
            Self::Mnist => "MNIST",
            Self::Memory => "images made in memory",
        })
    }
}

pub struct Entry {
    pub name: String,
    pub person: String,
    pub held_out: bool,
    pub content: Content,
}

pub enum Content {
    File(PathBuf),
    Pixels(GrayImage),
}

pub struct Listing {
    pub layout: Layout,
    pub entries: Vec<Entry>,
    pub ignored: Ignored,
    /// The lists and MNIST files that it was read from.
    tables: Vec<PathBuf>,
}

impl Listing {
    fn new(layout: Layout) -> Self {
        Self { layout, entries: Vec::new(), ignored: Ignored::default(), tables: Vec::new() }
    }
}

/// The set at `path`, person by person, and the store that holds its images.
pub fn open(path: &Path, root: Option<&Path>) -> Result<(Listing, Store)> {
    let own = Store::open(path)?;
    let of_root = root.map(Store::open).transpose()?;
    let images = of_root.as_ref().unwrap_or(&own);
    let read = || {
        if !own.is_file(path) {
            let listing = folder::read(&own, path)?;
            ensure!(root.is_none(), "--root is for a list, so pass the list itself");
            return Ok(listing);
        }
        ensure!(!own.is_image(path), "it is one image: pass the folder that holds the set");
        let folder = root.or(path.parent()).unwrap_or(path);
        read_table(&own, path, Root { store: images, folder })
    };
    let mut listing = read().with_context(|| format!("cannot read {path:?}"))?;
    listing.entries.sort_by(|a, b| a.person.cmp(&b.person));
    Ok((listing, of_root.unwrap_or(own)))
}

/// A file that holds many labels, known by its content.
fn read_table(store: &Store, path: &Path, root: Root) -> Result<Listing> {
    let read = |path: &Path| compression::unpacked(store.read(path)?);
    let bytes = read(path)?;
    ensure!(!bytes.is_empty(), "the file is empty");
    let mut listing = if bytes.starts_with(&mnist::IDX) {
        mnist::read_idx(path, &bytes, read)?
    } else {
        let text = text::text(&bytes)?;
        mnist::read_csv(path, &text)?.map_or_else(|| list::read(path, &text, root), Ok)?
    };
    listing.tables.push(path.into());
    Ok(listing)
}

/// `None` unless `name` is that of a side of a split.
fn is_held_out(name: &str) -> Option<bool> {
    let is_among = |names: &[&str]| names.iter().any(|side| side.eq_ignore_ascii_case(name));
    is_among(&HELD_OUT_NAMES).then_some(true).or(is_among(&TRAINING_NAMES).then_some(false))
}

/// A name as text. Bytes that are not UTF-8 are spelt out, so that different names stay different.
fn escaped(name: &[u8]) -> String {
    let mut text = String::new();
    for chunk in name.utf8_chunks() {
        _ = write!(text, "{}{}", chunk.valid(), chunk.invalid().escape_ascii());
    }
    text
}

fn name_below(base: &Path, path: &Path) -> String {
    escaped(path.strip_prefix(base).unwrap_or(path).as_os_str().as_encoded_bytes())
}
