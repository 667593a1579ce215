//! Finding a set's images and their labels, in whatever form it comes. Nothing is decoded here.

mod archive;
mod compression;
mod folder;
pub mod landmarks;
mod list;
mod mnist;
pub mod pack;
mod recordio;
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
    Recordio,
    Pack,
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
            Self::Recordio => "RecordIO",
            Self::Pack => "a pack",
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
    Pixels(Box<DynamicImage>),
    Record(recordio::Record),
    Packed(pack::Packed),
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
    /// The lists and other files of many labels that it was read from.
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

/// The image at `path`, or those in the folder, archive, RecordIO file or pack there, named by their whole paths.
pub fn at(path: &Path) -> Result<(Listing, Store)> {
    let (store, name) = (Store::open(path)?, name_below("".as_ref(), path));
    let listing = match read_records(&store, path, Labels::Optional).transpose() {
        Some(records) => records,
        None if store.is_file(path) || (matches!(store, Store::Disk) && !path.is_dir()) => {
            return Ok((Listing::of_one(name, path), store));
        }
        None => folder::read_unlabelled(&store, path),
    };
    let mut listing = listing.with_context(|| format!("cannot read {path:?}"))?;
    ensure!(!listing.entries.is_empty(), "{path:?} has no images");
    for entry in &mut listing.entries {
        entry.name = format!("{}/{}", name.trim_end_matches('/'), entry.name);
    }
    Ok((listing, store))
}

pub fn read_text(store: &Store, path: &Path) -> Result<String> {
    Ok(text::text(&compression::unpacked(store.read(path)?)?)?.into())
}

/// Whether the file at `path` is a pack, of any version.
pub fn is_pack(path: &Path) -> bool {
    Store::Disk.head(path).is_ok_and(|head| head.starts_with(&pack::MAGIC))
}

/// `None` unless `path` is a pack, a RecordIO file or its index.
fn read_records(store: &Store, path: &Path, labels: Labels) -> Result<Option<Listing>> {
    let records = path.with_extension("rec");
    let path = if has_ending(path, "idx") && store.is_file(&records) { &records } else { path };
    let head = store.head(path).unwrap_or_default();
    let mut listing = if head.starts_with(&pack::MAGIC) {
        pack::read(store.map(path)?)?
    } else if head.starts_with(&recordio::MAGIC) || (has_ending(path, "rec") && !head.is_empty()) {
        recordio::read(store, path, labels)?
    } else {
        return Ok(None);
    };
    listing.tables.push(path.into());
    Ok(Some(listing))
}

/// A file that holds many labels, known by its content.
fn read_table(store: &Store, path: &Path, root: Root, labels: Labels) -> Result<Listing> {
    if let Some(listing) = read_records(store, path, labels)? {
        return Ok(listing);
    }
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

fn own_name(path: &Path) -> String {
    escaped(path.file_name().unwrap_or(path.as_os_str()).as_encoded_bytes())
}

fn has_ending(path: &Path, ending: &str) -> bool {
    path.extension().is_some_and(|own| own.eq_ignore_ascii_case(ending))
}

fn name_below(base: &Path, path: &Path) -> String {
    escaped(path.strip_prefix(base).unwrap_or(path).as_os_str().as_encoded_bytes())
}
