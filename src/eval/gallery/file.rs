//! A gallery's bytes: a safetensors file with a row for each image.

use std::io::BufWriter;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use bytemuck::{Pod, cast_slice};
use rayon::prelude::*;
use safetensors::{Dtype, SafeTensors};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use super::search::{Rounding, round_row};
use crate::files::tensor_file::{self, GALLERY_KEY, InParts, VERSION_KEY};
use crate::files::{SavedModel, whole_file};

const FORMAT_VERSION: &str = "1";
const DAMAGED: &str = "it is damaged";
const EMBEDDINGS: &str = "embeddings";
const COARSE: &str = "coarse";
const ROUNDINGS: &str = "roundings";
const NAMES: &str = "names";
const NAME_ENDS: &str = "name_ends";
const CHECKSUMS: &str = "checksums";

#[derive(Clone, Copy)]
pub struct Face<'a> {
    pub name: &'a str,
    /// Of unit length.
    embedding: &'a [f32],
    /// The embedding's checksum.
    pub picture: u64,
}

impl<'a> Face<'a> {
    pub fn new(name: &'a str, embedding: &'a [f32]) -> Self {
        Self { name, embedding, picture: xxh3_64(cast_slice(embedding)) }
    }

    /// One a row, so that a search can check its answer without reading the whole file.
    fn checksum(&self) -> u64 {
        xxh3_64_with_seed(self.name.as_bytes(), self.picture)
    }
}

pub struct Columns<'a> {
    pub width: usize,
    pub embeddings: &'a [f32],
    /// The same in a quarter of the bytes, which are all that a search reads of most rows.
    pub coarse: &'a [i8],
    pub roundings: &'a [Rounding],
    names: &'a [u8],
    name_ends: &'a [u64],
    checksums: &'a [u64],
}

/// The fingerprint of the model that the gallery was made with.
pub fn model_of(bytes: &[u8]) -> Result<String> {
    let mut metadata = tensor_file::metadata(bytes).context("it is no gallery, or it is damaged")?;
    let model = metadata.remove(GALLERY_KEY).context("it is no gallery")?;
    tensor_file::check_version(&metadata, FORMAT_VERSION)?;
    Ok(model)
}

impl<'a> Columns<'a> {
    pub fn read(bytes: &'a [u8]) -> Result<Self> {
        fn column<'a, T: Pod>(file: &SafeTensors<'a>, name: &str) -> Result<&'a [T]> {
            let values = file.tensor(name).ok().and_then(|view| bytemuck::try_cast_slice(view.data()).ok());
            values.context(DAMAGED)
        }
        let file = SafeTensors::deserialize(bytes).context(DAMAGED)?;
        let columns = Self {
            width: file.tensor(EMBEDDINGS).ok().and_then(|view| view.shape().get(1).copied()).unwrap_or(0),
            embeddings: column(&file, EMBEDDINGS)?,
            coarse: column(&file, COARSE)?,
            roundings: column(&file, ROUNDINGS)?,
            names: column(&file, NAMES)?,
            name_ends: column(&file, NAME_ENDS)?,
            checksums: column(&file, CHECKSUMS)?,
        };
        let Self { width, embeddings, coarse, roundings, name_ends, .. } = columns;
        let has_whole_rows = width > 0 && Some(embeddings.len()) == columns.len().checked_mul(width);
        let agree =
            coarse.len() == embeddings.len() && [roundings.len(), name_ends.len()] == [columns.len(); 2];
        ensure!(has_whole_rows && agree, DAMAGED);
        Ok(columns)
    }

    pub fn len(&self) -> usize {
        self.checksums.len()
    }

    pub fn name(&self, index: usize) -> Result<&'a str> {
        let start = index.checked_sub(1).map_or(0, |before| self.name_ends[before]);
        let bytes = self.names.get(start as usize..self.name_ends[index] as usize);
        bytes.and_then(|bytes| str::from_utf8(bytes).ok()).context(DAMAGED)
    }

    /// Fails if the row's name or embedding has changed since it was written.
    pub fn face(&self, index: usize) -> Result<Face<'a>> {
        let face = Face::new(self.name(index)?, &self.embeddings[index * self.width..][..self.width]);
        ensure!(face.checksum() == self.checksums[index], "{DAMAGED} in image {}: restore a copy", index + 1);
        Ok(face)
    }

    pub fn faces(&self) -> Result<Vec<Face<'a>>> {
        (0..self.len()).into_par_iter().map(|index| self.face(index)).collect()
    }
}

/// Replaces the file whole. The embeddings go from where they lie to the disk, with no copy of them all.
pub fn save(faces: &[Face], model: &SavedModel, path: &Path) -> Result<()> {
    let (count, width) = (faces.len(), model.embedding_width());
    ensure!(faces.iter().all(|face| face.embedding.len() == width), "the gallery {path:?} is damaged");
    let mut coarse = vec![0; count * width];
    let rows = faces.par_iter().zip(coarse.par_chunks_mut(width));
    let roundings: Vec<Rounding> = rows.map(|(face, coarse)| round_row(face.embedding, coarse)).collect();
    let (mut names, mut name_ends) = (Vec::new(), Vec::new());
    for face in faces {
        names.extend(face.name.as_bytes());
        name_ends.push(names.len() as u64);
    }
    let checksums: Vec<u64> = faces.iter().map(Face::checksum).collect();

    let tensor = |name: &str, kind, dimensions: &[usize], parts| InParts {
        name: name.into(),
        kind,
        dimensions: dimensions.into(),
        parts,
    };
    let tensors = vec![
        tensor(
            EMBEDDINGS,
            Dtype::F32,
            &[count, width],
            faces.iter().map(|face| cast_slice(face.embedding)).collect(),
        ),
        tensor(COARSE, Dtype::I8, &[count, width], vec![cast_slice(&coarse)]),
        tensor(ROUNDINGS, Dtype::F32, &[count, 2], vec![cast_slice(&roundings)]),
        tensor(NAMES, Dtype::U8, &[names.len()], vec![&names]),
        tensor(NAME_ENDS, Dtype::U64, &[count], vec![cast_slice(&name_ends)]),
        tensor(CHECKSUMS, Dtype::U64, &[count], vec![cast_slice(&checksums)]),
    ];
    let metadata = [(VERSION_KEY.into(), FORMAT_VERSION.into()), (GALLERY_KEY.into(), model.fingerprint())];
    whole_file::replace_with(
        path,
        |file| tensor_file::write(BufWriter::with_capacity(1 << 20, file), tensors, metadata.into()),
        || Ok(()),
    )
}
