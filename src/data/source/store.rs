//! Files, on the disk or in an archive. A path leads through an archive as through a folder.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::Read;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use memmap2::{Mmap, MmapMut};
use rayon::prelude::*;
use walkdir::WalkDir;

use super::archive::Archive;
use crate::data::decode::{has_image_ending, starts_an_image};

/// The most bytes in one image, list or MNIST file.
pub const MAX_FILE_BYTES: u64 = 1 << 30;
/// Enough for the header of any image.
const HEAD_BYTES: u64 = 4096;
/// What archivers, thumbnailers and file systems leave among photos.
const SYSTEM_FOLDERS: [&str; 5] =
    ["__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "lost+found"];
/// Extended Yale B keeps its unlit frames and its spoilt ones among the faces.
const SPOILT_ENDINGS: [&str; 2] = ["_Ambient.pgm", ".pgm.bad"];

pub enum Store {
    Disk,
    Archive(Archive),
}

/// A file that is read in place.
#[derive(Clone)]
pub struct Mapped(Arc<Mmap>);

impl Mapped {
    pub fn bytes(&self) -> &[u8] {
        &self.0
    }

    /// Otherwise the system reads far around each page that is touched, which wastes most of a disk's speed.
    pub fn expect_random_reads(&self) {
        #[cfg(unix)]
        let _ = self.0.advise(memmap2::Advice::Random);
    }

    /// Has the disk read the range in one piece, and not page by page.
    pub fn fetch(&self, range: Range<usize>) -> &[u8] {
        #[cfg(unix)]
        let _ = self.0.advise_range(memmap2::Advice::WillNeed, range.start, range.len());
        &self.0[range]
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// A file that holds an image, or should by its name, or cannot be looked into.
    Image,
    Other,
    Folder,
}

pub struct Found {
    pub path: PathBuf,
    pub kind: Kind,
}

impl Store {
    /// The archive that `path` names or leads through, or else the disk.
    pub fn open(path: &Path) -> Result<Self> {
        let archive = match path.ancestors().find(|outer| outer.is_file()) {
            Some(file) => Archive::open(file).with_context(|| format!("cannot read {file:?}"))?,
            None => None,
        };
        Ok(archive.map_or(Self::Disk, Self::Archive))
    }

    pub fn is_archive_at(&self, path: &Path) -> bool {
        matches!(self, Self::Archive(archive) if archive.path == path)
    }

    pub fn is_file(&self, path: &Path) -> bool {
        match self {
            Self::Disk => path.is_file(),
            Self::Archive(archive) => archive.has_file(path),
        }
    }

    /// Where a link leads, if no file is there.
    pub fn missing_target(&self, path: &Path) -> Option<PathBuf> {
        match self {
            Self::Disk => fs::read_link(path).ok().filter(|_| !path.exists()),
            Self::Archive(archive) => archive.missing_target(path),
        }
    }

    pub fn read(&self, path: &Path) -> Result<Vec<u8>> {
        self.with_file(path, |file, length| {
            ensure!(length <= MAX_FILE_BYTES, "its {length} bytes are past the limit of {MAX_FILE_BYTES}");
            // Asking for one byte more reaches the end, which is where a zip checks its checksum.
            let bytes = read_up_to(file, length + 1)?;
            ensure!(bytes.len() as u64 == length, "it does not have the {length} bytes that it should");
            Ok(bytes)
        })
    }

    pub fn head(&self, path: &Path) -> Result<Vec<u8>> {
        self.with_file(path, |file, _| read_up_to(file, HEAD_BYTES))
    }

    /// The whole of a file of any size on the disk, or of one within the limit in an archive.
    pub fn map(&self, path: &Path) -> Result<Mapped> {
        let map = match self {
            // SAFETY: nothing here writes into a set's files, and docs/data.md forbids that while they are in use.
            // Every offset is checked when it is used, so other bytes could only give another image.
            Self::Disk => unsafe { Mmap::map(&File::open(path)?) }?,
            Self::Archive(_) => {
                let bytes = self.read(path).context("unpack the archive first")?;
                let mut copy = MmapMut::map_anon(bytes.len())?;
                copy.copy_from_slice(&bytes);
                copy.make_read_only()?
            }
        };
        Ok(Mapped(Arc::new(map)))
    }

    pub fn is_image(&self, path: &Path) -> bool {
        if SPOILT_ENDINGS.iter().any(|end| path.as_os_str().as_encoded_bytes().ends_with(end.as_bytes())) {
            return false;
        }
        has_image_ending(path)
            || match self.head(path) {
                Ok(head) => starts_an_image(&head),
                // With no ending, a broken link may have led to an image or to a folder of them.
                Err(_) => self
                    .missing_target(path)
                    .is_none_or(|it| path.extension().is_none() || has_image_ending(it)),
            }
    }

    /// All that is below `folder` and not hidden, in the order of the paths.
    pub fn walk(&self, folder: &Path) -> Result<Vec<Found>> {
        let mut found = match self {
            Self::Disk => walk_disk(folder)?,
            Self::Archive(archive) => {
                let mut members = archive.below(folder).peekable();
                ensure!(folder == archive.path || members.peek().is_some(), "the archive has no such folder");
                let depth = folder.iter().count();
                let shown = members.filter(|path| !path.iter().skip(depth).any(is_hidden));
                shown.map(|path| Found { path: path.into(), kind: Kind::Image }).collect()
            }
        };
        let files = found.par_iter_mut().filter(|found| found.kind == Kind::Image);
        files.filter(|file| !self.is_image(&file.path)).for_each(|file| file.kind = Kind::Other);
        Ok(found)
    }

    /// Hands `read` the file and its length.
    fn with_file<T>(&self, path: &Path, read: impl FnOnce(&mut dyn Read, u64) -> Result<T>) -> Result<T> {
        let result = match self {
            Self::Disk => File::open(path).map_err(Into::into).and_then(|mut file| {
                let length = file.metadata()?.len();
                read(&mut file, length)
            }),
            Self::Archive(archive) => archive.with_file(path, read),
        };
        result.or_else(|error| match self.missing_target(path) {
            Some(target) => bail!("it is a broken link to {target:?}"),
            None => Err(error),
        })
    }
}

pub fn read_up_to(reader: impl Read, most: u64) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    // `most` may be no more than a file's own claim, so only a photo's worth is taken on trust.
    bytes.try_reserve_exact(most.min(1 << 24) as usize)?;
    reader.take(most).read_to_end(&mut bytes)?;
    Ok(bytes)
}

fn is_hidden(name: &OsStr) -> bool {
    name.as_encoded_bytes().starts_with(b".") || SYSTEM_FOLDERS.iter().any(|&folder| name == folder)
}

/// Every file counts as an image here. So does what cannot be read, so that decoding names it.
fn walk_disk(folder: &Path) -> Result<Vec<Found>> {
    fs::read_dir(folder)?;
    let walk = WalkDir::new(folder).min_depth(1).follow_links(true).sort_by_file_name();
    let mut found = Vec::new();
    for entry in walk.into_iter().filter_entry(|entry| !is_hidden(entry.file_name())) {
        let (kind, path) = match entry {
            Ok(entry) if entry.file_type().is_file() => (Kind::Image, entry.into_path()),
            Ok(entry) if entry.file_type().is_dir() => (Kind::Folder, entry.into_path()),
            Ok(_) => continue,
            Err(error) => match error.path() {
                None => return Err(error.into()),
                Some(path) if error.loop_ancestor().is_some() || path.file_name().is_some_and(is_hidden) => {
                    continue;
                }
                Some(path) => (Kind::Image, path.into()),
            },
        };
        found.push(Found { path, kind });
    }
    Ok(found)
}
