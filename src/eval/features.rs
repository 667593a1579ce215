//! Embeddings on the disk, for other programs.

use std::path::{Path, PathBuf};

use anyhow::Result;
use ndarray_npy::WriteNpyExt;

use super::Embedded;
use crate::data::Images;
use crate::files::whole_file;

/// Where [`save_npy`] puts the names.
pub fn paths_beside(npy: &Path) -> PathBuf {
    npy.with_extension("paths.txt")
}

/// Writes the rows as one f32 array, and their images' names beside it, a line each. Returns that list's path.
pub fn save_npy(embedded: &Embedded, path: &Path) -> Result<PathBuf> {
    let list = paths_beside(path);
    let lines =
        embedded.origins.iter().map(|origin| origin.name.replace('\n', "\\n").replace('\r', "\\r") + "\n");
    let names: String = lines.collect();
    // The list changes only once the rows are safe on the disk, so a full disk leaves the old pair.
    whole_file::replace_with(
        path,
        |file| Ok(embedded.rows.write_npy(file)?),
        || whole_file::replace(&list, names.as_bytes()),
    )?;
    Ok(list)
}

/// Makes a new folder that mirrors the images' own, with each one's row in a `.feat` file.
pub fn save_feat_tree(embedded: &Embedded, images: &Images, folder: &Path) -> Result<()> {
    whole_file::create_folder(folder, |draft| {
        embedded.indices.iter().zip(embedded.rows.rows()).try_for_each(|(&index, row)| {
            draft.write(&images.place(index, Some("feat")), bytemuck::cast_slice(&row.to_vec()))
        })
    })
}
