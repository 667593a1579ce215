//! What models and checkpoints share: a safetensors file with a format version.

use std::collections::HashMap;
use std::fs::File;
use std::path::Path;
use std::{fmt, io};

use anyhow::{Context, Result, ensure};
use memmap2::Mmap;
use rayon::prelude::*;
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use serde_json::Value;

use crate::backend::{HostTensor, NamedTensors};

pub const VERSION_KEY: &str = "format_version";
/// Only a checkpoint has it.
pub const CHECKPOINT_KEY: &str = "checkpoint";
/// Only a gallery has it.
pub const GALLERY_KEY: &str = "gallery_of_model";
/// A safetensors file starts with the length of its header, as a u64.
const LENGTH_BYTES: usize = size_of::<u64>();

pub type Metadata = HashMap<String, String>;

/// The error of a sound file that this release cannot read.
#[derive(Debug)]
pub struct UnknownVersion(String);

impl fmt::Display for UnknownVersion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "its format version is {:?}, which needs a later facekiln", self.0)
    }
}

impl std::error::Error for UnknownVersion {}

pub fn open(path: &Path) -> Result<Mmap> {
    ensure!(!path.is_dir(), "it is a folder: give a file, such as a run's model.safetensors");
    Ok(map(&File::open(path)?)?)
}

pub fn map(file: &File) -> io::Result<Mmap> {
    // SAFETY: facekiln replaces its files by renaming and never writes into one, so the bytes stay as they are.
    unsafe { Mmap::map(file) }
}

pub fn floats<'a>(dimensions: &[usize], values: &'a [f32]) -> Result<TensorView<'a>> {
    Ok(TensorView::new(Dtype::F32, dimensions.into(), bytemuck::cast_slice(values))?)
}

/// The same tensors and metadata always give the same bytes.
pub fn to_bytes(tensors: Vec<(String, TensorView)>, metadata: Metadata) -> Result<Vec<u8>> {
    let mut bytes = safetensors::serialize(tensors, Some(metadata))?;
    sort_header(&mut bytes)?;
    Ok(bytes)
}

/// The library writes the metadata in a hash map's order, which changes from one process to the next.
fn sort_header(file: &mut [u8]) -> Result<()> {
    let (length, rest) = file.split_first_chunk_mut::<LENGTH_BYTES>().context("the header has no length")?;
    let header = &mut rest[..u64::from_le_bytes(*length) as usize];
    let mut entries: Value = serde_json::from_slice(header)?;
    entries.sort_all_objects();
    let sorted = serde_json::to_vec(&entries)?;
    ensure!(sorted.len() == header.trim_ascii_end().len(), "sorting changed the header's length");
    header[..sorted.len()].copy_from_slice(&sorted);
    Ok(())
}

pub fn metadata(bytes: &[u8]) -> Result<Metadata> {
    let (_, header) = SafeTensors::read_metadata(bytes).context("it is no whole safetensors file")?;
    Ok(header.metadata().clone().unwrap_or_default())
}

/// A file from another program has no version, and passes.
pub fn check_version(metadata: &Metadata, known: &str) -> Result<(), UnknownVersion> {
    metadata
        .get(VERSION_KEY)
        .filter(|&found| found != known)
        .map_or(Ok(()), |it| Err(UnknownVersion(it.clone())))
}

/// All but the `ignored` have to be f32.
pub fn tensors(bytes: &[u8], ignored: impl Fn(&str) -> bool) -> Result<NamedTensors> {
    let copy = |(name, view): (String, TensorView)| {
        ensure!(view.dtype() == Dtype::F32, "its tensor {name:?} is {}, not F32", view.dtype());
        Ok((
            name,
            HostTensor { dimensions: view.shape().into(), values: bytemuck::pod_collect_to_vec(view.data()) },
        ))
    };
    let mut views = SafeTensors::deserialize(bytes)?.tensors();
    views.retain(|(name, _)| !ignored(name));
    Ok(NamedTensors(views.into_par_iter().map(copy).collect::<Result<_>>()?))
}
