//! Finding a set's images and their labels, in whatever form it comes. Nothing is decoded here.

mod archive;
mod compression;
mod folder;
pub mod landmarks;
mod list;
mod mnist;
mod store;
pub mod text;

use std::fmt::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use image::DynamicImage;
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

impl Entry {
    pub fn unlabelled(name: String, content: Content) -> Self {
        Self { name, person: String::new(), held_out: false, content }
    }

    fn file(name: String, path: PathBuf) -> Self {
        Self::unlabelled(name, Content::File(path))
    }
}

pub enum Content {
    File(PathBuf),
    Encoded(Vec<u8>),
    Pixels(DynamicImage),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Labels {
    Needed,
    Optional,
}

pub struct Listing {
    pub layout: Layout,
    pub entries: Vec<Entry>,
    pub ignored: Ignored,
    /// The lists and MNIST files that it was read from.
    tables: Vec<PathBuf>,
}

impl Listing {
    pub fn new(layout: Layout) -> Self {
        Self { layout, entries: Vec::new(), ignored: Ignored::default(), tables: Vec::new() }
    }

    fn of_one(name: String, image: &Path) -> Self {
        Self { entries: vec![Entry::file(name, image.into())], ..Self::new(Layout::OnePerson) }
    }
}

/// The set at `path`, person by person, and the store that holds its images.
pub fn open(path: &Path, root: Option<&Path>, labels: Labels) -> Result<(Listing, Store)> {
    let own = Store::open(path)?;
    let of_root = root.map(Store::open).transpose()?;
    let images = of_root.as_ref().unwrap_or(&own);
    let read = || {
        if !own.is_file(path) {
            let all =
                (labels == Labels::Optional).then(|| folder::read_unlabelled(&own, path)).transpose()?;
            let listing =
                all.filter(|all| !all.entries.is_empty()).map_or_else(|| folder::read(&own, path), Ok)?;
            ensure!(root.is_none(), "--root is for a list, so pass the list itself");
            return Ok(listing);
        }
        if own.is_image(path) {
            ensure!(labels == Labels::Optional, "it is one image: pass the folder that holds the set");
            return Ok(Listing::of_one(name_below(&path.with_file_name(""), path), path));
        }
        let folder = root.or(path.parent()).unwrap_or(path);
        read_table(&own, path, Root { store: images, folder }, labels)
    };
    let mut listing = read().with_context(|| format!("cannot read {path:?}"))?;
    listing.entries.sort_by(|a, b| a.person.cmp(&b.person));
    Ok((listing, of_root.unwrap_or(own)))
}

/// The image at `path`, or those in the folder or archive there, named by their whole paths.
pub fn at(path: &Path) -> Result<(Listing, Store)> {
    let (store, name) = (Store::open(path)?, name_below("".as_ref(), path));
    if store.is_file(path) || (matches!(store, Store::Disk) && !path.is_dir()) {
        return Ok((Listing::of_one(name, path), store));
    }
    let mut listing =
        folder::read_unlabelled(&store, path).with_context(|| format!("cannot read {path:?}"))?;
    ensure!(!listing.entries.is_empty(), "{path:?} has no images");
    for entry in &mut listing.entries {
        entry.name = format!("{}/{}", name.trim_end_matches('/'), entry.name);
    }
    Ok((listing, store))
}

pub fn read_text(store: &Store, path: &Path) -> Result<String> {
    Ok(text::text(&compression::unpacked(store.read(path)?)?)?.into())
}

/// A file that holds many labels, known by its content.
fn read_table(store: &Store, path: &Path, root: Root, labels: Labels) -> Result<Listing> {
    let read = |path: &Path| compression::unpacked(store.read(path)?);
    let bytes = read(path)?;
    ensure!(!bytes.is_empty(), "the file is empty");
    let mut listing = if bytes.starts_with(&mnist::IDX) {
        mnist::read_idx(path, &bytes, read)?
    } else {
        let text = text::text(&bytes)?;
        let unlabelled = || (labels == Labels::Optional).then(|| list::read_unlabelled(path, &text, root))?;
        mnist::read_csv(path, &text)?
            .or_else(unlabelled)
            .map_or_else(|| list::read(path, &text, root, labels), Ok)?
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
