//! What models and checkpoints share: a safetensors file with a format version.

use std::collections::HashMap;
use std::fmt;
use std::fs::File;
use std::io::{self, Write};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use memmap2::Mmap;
use rayon::prelude::*;
use safetensors::tensor::{Metadata as Header, TensorInfo, TensorView};
use safetensors::{Dtype, SafeTensors};

use crate::backend::{HostTensor, NamedTensors};

pub const VERSION_KEY: &str = "format_version";
/// Only a checkpoint has it.
pub const CHECKPOINT_KEY: &str = "checkpoint";
/// Only a gallery has it.
pub const GALLERY_KEY: &str = "gallery_of_model";
/// A safetensors file starts with the length of its header, as a u64.
const LENGTH_BYTES: usize = size_of::<u64>();
/// No reader takes a longer one.
const MAX_HEADER_BYTES: usize = 100_000_000;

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

/// A tensor whose bytes lie in several places.
pub struct InParts<'a> {
    pub name: String,
    pub kind: Dtype,
    pub dimensions: Vec<usize>,
    pub parts: Vec<&'a [u8]>,
}

/// The same tensors and metadata always give the same bytes. The library's own writer has the metadata in a hash
/// map's order, and wants each tensor in one piece.
pub fn write(mut file: impl Write, mut tensors: Vec<InParts>, metadata: Metadata) -> Result<()> {
    // The widest types come first, which keeps every tensor aligned.
    tensors.sort_by(|a, b| b.kind.cmp(&a.kind).then(a.name.cmp(&b.name)));
    let mut end = 0;
    let place = |InParts { name, kind, dimensions, parts }: &InParts| {
        let start = end;
        end += parts.iter().map(|part| part.len()).sum::<usize>();
        (name.clone(), TensorInfo { dtype: *kind, shape: dimensions.clone(), data_offsets: (start, end) })
    };
    let mut header = serde_json::to_value(Header::new(Some(metadata), tensors.iter().map(place).collect())?)?;
    header.sort_all_objects();
    let mut header = serde_json::to_vec(&header)?;
    header.resize(header.len().next_multiple_of(LENGTH_BYTES), b' ');
    ensure!(header.len() <= MAX_HEADER_BYTES, "its names are past the limit of {MAX_HEADER_BYTES} bytes");
    file.write_all(&(header.len() as u64).to_le_bytes())?;
    file.write_all(&header)?;
    tensors.iter().flat_map(|tensor| &tensor.parts).try_for_each(|part| file.write_all(part))?;
    Ok(file.flush()?)
}

pub fn to_bytes<'a>(tensors: Vec<(String, TensorView<'a>)>, metadata: Metadata) -> Result<Vec<u8>> {
    let mut bytes =
        Vec::with_capacity(tensors.iter().map(|(_, view)| view.data().len()).sum::<usize>() + (1 << 20));
    let whole = |(name, view): (String, TensorView<'a>)| InParts {
        name,
        kind: view.dtype(),
        dimensions: view.shape().into(),
        parts: vec![view.data()],
    };
    write(&mut bytes, tensors.into_iter().map(whole).collect(), metadata).map(|()| bytes)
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
