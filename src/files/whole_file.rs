//! Files that appear whole or not at all, even if the process is killed or the power fails.

use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::path::{self, Path, PathBuf};

use anyhow::{Context, Result, ensure};
use tempfile::{Builder, NamedTempFile};

const DRAFT_PREFIX: &str = ".facekiln-draft-";

/// Never writes over another file.
pub fn create(path: &Path, bytes: &[u8]) -> Result<()> {
    create_after(path, bytes, || Ok(()))
}

/// Calls `make_way` once the bytes are safe on the disk, just before they take the name.
pub fn create_after(path: &Path, bytes: &[u8], make_way: impl FnOnce() -> std::io::Result<()>) -> Result<()> {
    create_with(path, |file| Ok(file.write_all(bytes)?), make_way)
}

/// Like [`create_after`], with the bytes that `fill` writes.
pub fn create_with(
    path: &Path,
    fill: impl FnOnce(&mut File) -> Result<()>,
    make_way: impl FnOnce() -> std::io::Result<()>,
) -> Result<()> {
    write(path, fill, |draft| {
        make_way()?;
        Ok(draft.persist_noclobber(path).map(drop).map_err(|failure| failure.error)?)
    })
    .with_context(|| cannot_write(path))
}

/// Takes the place and the permissions of the file that is there, or that a link there leads to.
pub fn replace(path: &Path, bytes: &[u8]) -> Result<()> {
    replace_with(path, |file| Ok(file.write_all(bytes)?), || Ok(()))
}

/// Like [`replace`]. It calls `first` once what `fill` wrote is safe on the disk.
pub fn replace_with(
    path: &Path,
    fill: impl FnOnce(&mut File) -> Result<()>,
    first: impl FnOnce() -> Result<()>,
) -> Result<()> {
    let target = path.canonicalize().unwrap_or_else(|_| path.into());
    let fill = |file: &mut File| {
        // Before the bytes, which may be private.
        fs::metadata(&target).map_or(Ok(()), |old| file.set_permissions(old.permissions()))?;
        fill(file)
    };
    write(&target, fill, |draft| {
        first()?;
        Ok(draft.persist(&target).map(drop).map_err(|failure| failure.error)?)
    })
    .with_context(|| cannot_write(path))
}

/// Fails where [`replace`] would for lack of a folder or a permission, so it can come before slow work.
pub fn check_writable(path: &Path) -> Result<()> {
    ensure!(!path.is_dir(), "{}: it is a folder", cannot_write(path));
    draft_beside(path).map(drop).with_context(|| cannot_write(path))
}

fn write(
    path: &Path,
    fill: impl FnOnce(&mut File) -> Result<()>,
    name: impl FnOnce(NamedTempFile) -> Result<()>,
) -> Result<()> {
    let mut draft = draft_beside(path)?;
    fill(draft.as_file_mut())?;
    draft.as_file().sync_all()?;
    name(draft)?;
    // Not every file system can sync a folder, and the file is whole either way.
    _ = File::open(folder_of(path)?).and_then(|folder| folder.sync_all());
    Ok(())
}

/// Unlike a plain temporary file, this one gets the user's usual permissions.
fn draft_beside(path: &Path) -> Result<NamedTempFile> {
    Ok(Builder::new().prefix(DRAFT_PREFIX).make_in(folder_of(path)?, |path| File::create_new(path))?)
}

/// Makes it if need be.
fn folder_of(path: &Path) -> Result<PathBuf> {
    let folder = path::absolute(path)?.with_file_name("");
    fs::create_dir_all(&folder)?;
    Ok(folder)
}

fn cannot_write(path: &Path) -> String {
    format!("cannot write {path:?}")
}

/// A folder that is being filled.
pub struct DraftFolder<'a>(&'a Path);

impl DraftFolder<'_> {
    /// Adds a file, and the folders on the way to it. The same file may come twice, but not another by its name.
    pub fn write(&self, name: &Path, bytes: &[u8]) -> Result<()> {
        let path = self.0.join(name);
        let created = File::create_new(&path).or_else(|_| {
            fs::create_dir_all(path.with_file_name(""))?;
            File::create_new(&path)
        });
        match created {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {
                ensure!(fs::read(&path)? == bytes, "two images would both become {name:?}: rename one");
                Ok(())
            }
            created => {
                created.and_then(|mut file| file.write_all(bytes)).with_context(|| format!("{name:?}"))
            }
        }
    }
}

/// Fails unless [`create_folder`] may take the name.
pub fn check_new_folder(path: &Path) -> Result<()> {
    let is_free = fs::read_dir(path).map_or(path.symlink_metadata().is_err(), |mut all| all.next().is_none());
    ensure!(is_free, "{path:?} is already there: give a new or empty folder");
    Ok(())
}

/// The folder takes its name once `fill` has succeeded, in place of nothing but an empty one. Its many files are
/// not synced, so they are safe from a killed process but not from a power cut.
pub fn create_folder<T>(path: &Path, fill: impl FnOnce(&DraftFolder) -> Result<T>) -> Result<T> {
    check_new_folder(path)?;
    let create = || {
        // An empty folder may be a mount point or someone's working directory, so it stays and is filled.
        let was_there = path.is_dir();
        let parent = if was_there { path.into() } else { folder_of(path)? };
        let draft = Builder::new().prefix(DRAFT_PREFIX).tempdir_in(parent)?;
        let filled = fill(&DraftFolder(draft.path()))?;
        if was_there {
            let names = fs::read_dir(draft.path())?.map(|entry| Ok(entry?.file_name()));
            for name in names.collect::<Result<Vec<_>>>()? {
                fs::rename(draft.path().join(&name), path.join(name))?;
            }
        } else {
            fs::rename(draft.path(), path)?;
        }
        anyhow::Ok(filled)
    };
    create().with_context(|| cannot_write(path))
}

/// Removes what killed processes left half written. No other may be writing to the folder.
pub(crate) fn sweep(folder: &Path) {
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        if entry.file_name().to_string_lossy().starts_with(DRAFT_PREFIX) {
            _ = fs::remove_file(entry.path());
        }
    }
}
