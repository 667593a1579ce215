//! Files that appear whole or not at all, even if the process is killed or the power fails.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{self, Path};

use anyhow::{Context, Result};

const DRAFT_PREFIX: &str = ".facekiln-draft-";

/// Never writes over another file.
pub fn create(path: &Path, bytes: &[u8]) -> Result<()> {
    create_after(path, bytes, || Ok(()))
}

/// Calls `make_way` once the bytes are safe on the disk, just before they take the name.
pub fn create_after(path: &Path, bytes: &[u8], make_way: impl FnOnce() -> io::Result<()>) -> Result<()> {
    let write = || -> io::Result<()> {
        let folder = path::absolute(path)?.with_file_name("");
        // Unlike a plain temporary file, this one gets the user's usual permissions.
        let mut draft =
            tempfile::Builder::new().prefix(DRAFT_PREFIX).make_in(&folder, |path| File::create_new(path))?;
        draft.as_file_mut().write_all(bytes)?;
        draft.as_file().sync_all()?;
        make_way()?;
        draft.persist_noclobber(path).map_err(|failure| failure.error)?;
        // Not every file system can sync a folder, and the file is whole either way.
        _ = File::open(folder).and_then(|folder| folder.sync_all());
        Ok(())
    };
    write().with_context(|| format!("cannot write {path:?}"))
}

/// Removes what killed processes left half written. No other may be writing to the folder.
pub fn sweep(folder: &Path) {
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        if entry.file_name().to_string_lossy().starts_with(DRAFT_PREFIX) {
            _ = fs::remove_file(entry.path());
        }
    }
}
