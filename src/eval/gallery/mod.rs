//! Enrolled faces: one file, tied to its model and replaced whole.

mod file;
mod search;

use std::collections::{BTreeMap, HashMap, HashSet};
use std::fs::File;
use std::path::{self, Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use memmap2::Mmap;
use ndarray::ArrayView2;

use super::{Match, scale_to_unit_length};
use crate::files::{SavedModel, tensor_file};
use file::{Columns, Face};

pub struct Gallery {
    path: PathBuf,
    bytes: Mmap,
}

/// What became of a face that was to be enrolled.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Enrolment {
    Added,
    AlreadyThere,
    /// It is left out, since one picture cannot stand for two people.
    TakenBy(String),
}

impl Gallery {
    /// Maps the file, and reads only its header. Fails unless it was made with this model.
    pub fn open(path: &Path, model: &SavedModel) -> Result<Self> {
        let open = || {
            let bytes = tensor_file::map(&File::open(path)?).context("it is no file")?;
            ensure!(
                file::model_of(&bytes)? == model.fingerprint(),
                "it was made with another model, whose embeddings this one's cannot be compared with: \
                 use that model, or enrol everyone in a new gallery"
            );
            Columns::read(&bytes)?;
            Ok(Self { path: path.into(), bytes })
        };
        open().with_context(|| cannot_use(path))
    }

    pub fn images(&self) -> usize {
        Columns::read(&self.bytes).map_or(0, |columns| columns.len())
    }

    /// Each person's number of images.
    pub fn people(&self) -> Result<BTreeMap<&str, usize>> {
        self.reading(|columns| {
            let mut people = BTreeMap::new();
            for index in 0..columns.len() {
                *people.entry(columns.name(index)?).or_default() += 1;
            }
            Ok(people)
        })
    }

    /// For each embedding, of any length, the enrolled image with the highest cosine to it. The search is exact,
    /// and a tie goes to the image that was enrolled first. Only an empty gallery has no match.
    pub fn nearest(&self, embeddings: ArrayView2<f32>) -> Result<Vec<Option<Match<'_>>>> {
        self.reading(|columns| {
            let (count, width) = embeddings.dim();
            ensure!(width == columns.width, "its embeddings have {} numbers, not {width}", columns.width);
            let found = search::nearest(&columns, &unit_rows(embeddings)?);
            let named = |(index, similarity)| Ok(Some(Match { name: columns.face(index)?.name, similarity }));
            if columns.len() == 0 { Ok(vec![None; count]) } else { found.into_iter().map(named).collect() }
        })
    }

    /// Adds a face for each name and row of the model's embeddings. It makes the gallery if there is none.
    pub fn enroll(
        path: &Path,
        model: &SavedModel,
        names: &[impl AsRef<str>],
        embeddings: ArrayView2<f32>,
    ) -> Result<Vec<Enrolment>> {
        let (rows, width) = (unit_rows(embeddings)?, model.embedding_width());
        ensure!(embeddings.dim() == (names.len(), width), "each name needs one embedding of {width} numbers");
        let _turn = wait_for_turn(path);
        let before = path.symlink_metadata().is_ok().then(|| Self::open(path, model)).transpose()?;
        let mut faces = before.as_ref().map_or(Ok(Vec::new()), |it| it.reading(|columns| columns.faces()))?;
        let mut owners: HashMap<u64, &str> = faces.iter().map(|face| (face.picture, face.name)).collect();
        let mut outcomes = Vec::new();
        for (name, embedding) in names.iter().zip(rows.chunks_exact(width)) {
            let face = Face::new(name.as_ref(), embedding);
            outcomes.push(match owners.get(&face.picture) {
                Some(&owner) if owner == face.name => Enrolment::AlreadyThere,
                Some(&owner) => Enrolment::TakenBy(owner.into()),
                None => {
                    owners.insert(face.picture, face.name);
                    faces.push(face);
                    Enrolment::Added
                }
            });
        }
        if before.is_none() || outcomes.contains(&Enrolment::Added) {
            file::save(&faces, model, path)?;
        }
        Ok(outcomes)
    }

    /// Takes out every image of these people. If one of them is not there, it fails and changes nothing.
    pub fn remove(path: &Path, model: &SavedModel, names: &[impl AsRef<str>]) -> Result<()> {
        let _turn = wait_for_turn(path);
        let before = Self::open(path, model)?;
        let mut faces = before.reading(|columns| columns.faces())?;
        let present: HashSet<&str> = faces.iter().map(|face| face.name).collect();
        if let Some(absent) = names.iter().map(AsRef::as_ref).find(|name| !present.contains(name)) {
            bail!("{path:?} has nobody named {absent:?}: `enroll --list` shows who is in it");
        }
        let names: HashSet<&str> = names.iter().map(AsRef::as_ref).collect();
        faces.retain(|face| !names.contains(face.name));
        file::save(&faces, model, path)
    }

    fn reading<'a, T>(&'a self, read: impl FnOnce(Columns<'a>) -> Result<T>) -> Result<T> {
        Columns::read(&self.bytes).and_then(read).with_context(|| cannot_use(&self.path))
    }
}

fn cannot_use(path: &Path) -> String {
    format!("cannot use the gallery {path:?}")
}

fn unit_rows(embeddings: ArrayView2<f32>) -> Result<Vec<f32>> {
    let mut rows = embeddings.as_standard_layout().into_owned();
    rows.rows_mut().into_iter().for_each(scale_to_unit_length);
    ensure!(rows.iter().all(|value| value.is_finite()), "an embedding is not finite");
    Ok(rows.into_raw_vec_and_offset().0)
}

/// Two changes at once would each drop the other's. The lock is on the folder, since the file is replaced, and
/// it lasts until the result is dropped. Not every file system has such locks.
fn wait_for_turn(path: &Path) -> Option<File> {
    let folder = path.canonicalize().or_else(|_| path::absolute(path)).ok()?.with_file_name("");
    File::open(folder).ok().filter(|folder| folder.lock().is_ok())
}
