//! What models and checkpoints share: a safetensors file with a format version.

use std::borrow::Cow;
use std::cmp::Reverse;
use std::collections::HashMap;
use std::fmt;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::path::Path;
use std::sync::{Mutex, PoisonError};

use anyhow::{Context, Result, ensure};
use memmap2::Mmap;
use rayon::prelude::*;
use safetensors::tensor::{Metadata as Header, TensorInfo, TensorView};
use safetensors::{Dtype, SafeTensors};

use crate::backend::{HostTensor, Listing, Named, NamedTensors, Tensors};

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

/// What a header says of one tensor: its name, its type and its dimensions.
pub type Entry = (String, Dtype, Vec<usize>);

/// Returns the positions of the entries, in the order in which their bytes have to follow.
///
/// The same tensors and metadata always give the same bytes. The library's own writer has the metadata in a hash
/// map's order, and wants each tensor in one piece.
pub fn write_header(mut file: impl Write, entries: &[Entry], metadata: Metadata) -> Result<Vec<usize>> {
    // The widest types come first, which keeps every tensor aligned.
    let mut order: Vec<usize> = (0..entries.len()).collect();
    order.sort_by_key(|&index| (Reverse(entries[index].1), &entries[index].0));
    let mut end = 0;
    let place = |&index: &usize| {
        let ((name, kind, dimensions), start) = (&entries[index], end);
        end += dimensions.iter().product::<usize>() * kind.bitsize() / 8;
        (name.clone(), TensorInfo { dtype: *kind, shape: dimensions.clone(), data_offsets: (start, end) })
    };
    let mut header = serde_json::to_value(Header::new(Some(metadata), order.iter().map(place).collect())?)?;
    header.sort_all_objects();
    let mut header = serde_json::to_vec(&header)?;
    header.resize(header.len().next_multiple_of(LENGTH_BYTES), b' ');
    ensure!(header.len() <= MAX_HEADER_BYTES, "its names are past the limit of {MAX_HEADER_BYTES} bytes");
    file.write_all(&(header.len() as u64).to_le_bytes())?;
    file.write_all(&header)?;
    Ok(order)
}

/// Fails if the people's names would not fit the header of a model or a checkpoint, so it can come before training.
pub fn check_room_for(classes: &[String]) -> Result<()> {
    /// The rest of a header is the settings and a line a tensor.
    const MAX_BYTES: usize = MAX_HEADER_BYTES - 2_000_000;
    // The list is JSON within a JSON string.
    let bytes = serde_json::to_string(&serde_json::to_string(classes)?)?.len();
    ensure!(
        bytes <= MAX_BYTES,
        "the names of the {} people take {bytes} bytes, and a model's file holds at most {MAX_BYTES}: shorten them",
        classes.len()
    );
    Ok(())
}

pub fn write(mut file: impl Write, tensors: Vec<InParts>, metadata: Metadata) -> Result<()> {
    let entries: Vec<Entry> =
        tensors.iter().map(|it| (it.name.clone(), it.kind, it.dimensions.clone())).collect();
    for index in write_header(&mut file, &entries, metadata)? {
        let InParts { name, kind, dimensions, parts } = &tensors[index];
        let bits = 8 * parts.iter().map(|part| part.len()).sum::<usize>();
        ensure!(
            bits == dimensions.iter().product::<usize>() * kind.bitsize(),
            "{name:?} is not {dimensions:?}"
        );
        parts.iter().try_for_each(|part| file.write_all(part))?;
    }
    Ok(file.flush()?)
}

pub fn write_whole<'a>(
    file: impl Write,
    tensors: Vec<(String, TensorView<'a>)>,
    metadata: Metadata,
) -> Result<()> {
    let whole = |(name, view): (String, TensorView<'a>)| InParts {
        name,
        kind: view.dtype(),
        dimensions: view.shape().into(),
        parts: vec![view.data()],
    };
    write(file, tensors.into_iter().map(whole).collect(), metadata)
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
        check_f32(&name, view.dtype())?;
        Ok((
            name,
            HostTensor { dimensions: view.shape().into(), values: bytemuck::pod_collect_to_vec(view.data()) },
        ))
    };
    let mut views = SafeTensors::deserialize(bytes)?.tensors();
    views.retain(|(name, _)| !ignored(name));
    Ok(Named(views.into_par_iter().map(copy).collect::<Result<_>>()?))
}

fn check_f32(name: &str, kind: Dtype) -> Result<()> {
    ensure!(kind == Dtype::F32, "its tensor {name:?} is {kind}, not F32");
    Ok(())
}

/// A file's tensors, which are read when they are fetched. Unlike a mapped file's, they then take no memory twice.
#[derive(Debug)]
pub struct FileTensors {
    file: Mutex<File>,
    /// Each one's dimensions, and its first byte in the file.
    places: Named<(Vec<usize>, usize)>,
}

impl FileTensors {
    /// All but the `ignored` have to be f32.
    pub(crate) fn new(file: File, ignored: impl Fn(&str) -> bool) -> Result<Self> {
        let (header_bytes, header) = SafeTensors::read_metadata(&map(&file)?)?;
        let mut places = Named::default();
        for (name, tensor) in header.tensors().into_iter().filter(|(name, _)| !ignored(name)) {
            check_f32(&name, tensor.dtype)?;
            places
                .0
                .insert(name, (tensor.shape.clone(), LENGTH_BYTES + header_bytes + tensor.data_offsets.0));
        }
        Ok(Self { file: file.into(), places })
    }
}

impl Tensors for FileTensors {
    fn list(&self) -> Listing {
        self.places.dimensions()
    }

    fn fetch(&self, name: &str) -> Result<Cow<'_, [f32]>> {
        let ((dimensions, start), mut file) =
            (self.places.get(name)?, self.file.lock().unwrap_or_else(PoisonError::into_inner));
        let mut values = vec![0.0; dimensions.iter().product()];
        file.seek(SeekFrom::Start(*start as u64))?;
        file.read_exact(bytemuck::cast_slice_mut(&mut values))?;
        Ok(values.into())
    }
}
