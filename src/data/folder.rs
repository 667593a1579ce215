//! A folder with one subfolder a person.

use std::ffi::OsStr;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use rayon::prelude::*;
use walkdir::WalkDir;

use super::decode::{decode, is_image, missing_target};
use super::{Dataset, Framing, Origin};

/// How many unreadable images an error lists.
const MAX_NAMED: usize = 20;
/// What macOS's archiver and Synology's thumbnailer leave among photos.
const SYSTEM_FOLDERS: [&str; 2] = ["__MACOSX", "@eaDir"];

const SPLIT_NAMES: [&str; 5] = ["train", "test", "val", "valid", "validation"];

/// What a folder of faces holds besides its people's images, hidden names aside.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Ignored {
    /// Those in the subfolders, and then those beside them.
    pub files: Vec<PathBuf>,
    /// Subfolders without images.
    pub folders: Vec<PathBuf>,
}

/// Decodes every image below each subfolder of `root`, in parallel. Any unreadable image is an error.
pub fn read_folder(root: &Path, framing: Framing) -> Result<Dataset> {
    let (mut classes, mut labels, mut paths) = (Vec::new(), Vec::new(), Vec::new());
    let mut ignored = Ignored::default();
    let (folders, beside) = folders_and_files(root)?;
    for path in &beside {
        // It may have been a person.
        if let Some(target) = missing_target(path) {
            ensure!(!is_image(path)?, "{path:?} is a broken link to {target:?}: mend or remove it");
        }
    }
    refuse_splits(root, &folders)?;
    for folder in folders {
        let images = images_below(&folder, &mut ignored.files)?;
        if images.is_empty() {
            ignored.folders.push(folder);
        } else {
            let name = folder.file_name().and_then(OsStr::to_str);
            let name = name.with_context(|| format!("the name of {folder:?} is not UTF-8: rename it"))?;
            labels.resize(labels.len() + images.len(), classes.len());
            classes.push(name.to_owned());
            paths.extend(images);
        }
    }
    ensure!(!paths.is_empty(), "{root:?} has no images in subfolders: it needs one subfolder a person");
    ignored.files.extend(beside);
    let pixels = decode_all(&paths, framing)?;
    let origin =
        |path: &PathBuf| Ok(Origin::new(path.strip_prefix(root)?.display().to_string(), &fs::read(path)?));
    let origins = paths.par_iter().map(origin).collect::<Result<_>>()?;
    Ok(Dataset { classes, labels, origins, framing, pixels, ignored })
}

fn is_hidden(name: &OsStr) -> bool {
    name.as_encoded_bytes().starts_with(b".") || SYSTEM_FOLDERS.iter().any(|&folder| name == folder)
}

fn folders_and_files(folder: &Path) -> Result<(Vec<PathBuf>, Vec<PathBuf>)> {
    let list = || -> Result<_> {
        let (mut folders, mut files) = (Vec::new(), Vec::new());
        for entry in fs::read_dir(folder)? {
            let entry = entry?;
            let path = entry.path();
            if is_hidden(&entry.file_name()) {
                continue;
            }
            match missing_target(&path).is_none()
                && path.metadata().with_context(|| format!("{path:?}"))?.is_dir()
            {
                true => folders.push(path),
                false => files.push(path),
            }
        }
        folders.sort();
        files.sort();
        Ok((folders, files))
    };
    list().with_context(|| format!("cannot read the folder {folder:?}"))
}

/// A set that is already split would be read as people named train and val.
fn refuse_splits(root: &Path, folders: &[PathBuf]) -> Result<()> {
    let is_named =
        |folder: &Path, name: &str| folder.file_name().is_some_and(|own| own.eq_ignore_ascii_case(name));
    for folder in folders {
        if !SPLIT_NAMES.iter().any(|name| is_named(folder, name)) || folders_and_files(folder)?.0.is_empty() {
            return Ok(());
        }
    }
    match folders.iter().find(|folder| is_named(folder, "train")).or(folders.first()) {
        Some(split) => {
            bail!("{root:?} holds the splits of a set, not one subfolder a person: pass {split:?} instead")
        }
        None => Ok(()),
    }
}

/// Broken links that stand for images are among them, so that decoding lists them with the other faults.
fn images_below(folder: &Path, other_files: &mut Vec<PathBuf>) -> Result<Vec<PathBuf>> {
    let mut images = Vec::new();
    let walk = WalkDir::new(folder).follow_links(true).sort_by_file_name();
    for entry in walk.into_iter().filter_entry(|entry| !is_hidden(entry.file_name())) {
        let path = match entry {
            Ok(entry) if entry.file_type().is_file() => entry.into_path(),
            Ok(_) => continue,
            Err(error) => match error.path().filter(|path| missing_target(path).is_some()) {
                Some(link) if link.file_name().is_some_and(is_hidden) => continue,
                Some(link) => link.to_owned(),
                None => bail!("cannot read the folder {folder:?}: {error}"),
            },
        };
        match is_image(&path).with_context(|| format!("cannot read {path:?}"))? {
            true => images.push(path),
            false => other_files.push(path),
        }
    }
    Ok(images)
}

fn decode_all(paths: &[PathBuf], framing: Framing) -> Result<Vec<u8>> {
    let (count, stored) = (paths.len(), framing.stored);
    let Ok(mut pixels) = bytemuck::try_zeroed_vec(count * stored.elements()) else {
        bail!("{count} images of {stored} do not fit in memory: use fewer, or a smaller --input");
    };
    let failures: Vec<String> = pixels
        .par_chunks_mut(stored.elements())
        .zip(paths)
        .filter_map(|(stored, path)| {
            let error = decode(path).and_then(|image| framing.fit(image, stored)).err()?;
            Some(format!("\n  {path:?}: {}", format!("{error:#}").trim_end()))
        })
        .collect();
    ensure!(
        failures.is_empty(),
        "cannot read {} of the {count} images; mend or remove them:{}{}",
        failures.len(),
        failures[..failures.len().min(MAX_NAMED)].concat(),
        if failures.len() > MAX_NAMED { "\n  and more" } else { "" }
    );
    Ok(pixels)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tape::Shape;

    #[test]
    fn people_come_in_byte_order_with_images_at_any_depth_and_no_clutter() {
        let root = tempfile::tempdir().unwrap();
        let pixel = |level: u8| [b"P5 1 1 255 ", &[level][..]].concat();
        let files = [
            ("s2/a.pgm", pixel(4)),
            ("s10/b.pgm", pixel(3)),
            ("s10/2019/summer/a", pixel(2)),
            ("Zoë/a.pgm", pixel(1)),
            ("beside.pgm", pixel(9)),
            (".cache/a.pgm", pixel(9)),
            ("s2/@eaDir/a.pgm", pixel(9)),
            ("s2/._a.pgm", b"a resource fork".into()),
            ("s2/Thumbs.db", b"thumbnails".into()),
            ("docs/README", b"no images here".into()),
        ];
        for (name, bytes) in files {
            let path = root.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, bytes).unwrap();
        }
        let data = read_folder(root.path(), Framing::exact(Shape::new(1, 1, 1))).unwrap();
        assert_eq!(data.classes, ["Zoë", "s10", "s2"]);
        assert_eq!(data.labels, [0, 1, 1, 2]);
        assert_eq!(data.pixels, [1, 2, 3, 4]);
    }
}
