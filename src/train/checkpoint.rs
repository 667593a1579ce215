//! A checkpoint's bytes: a safetensors file whose last tensor is the checksum of all before it.

use std::fs::File;
use std::io::{self, BufReader, Read, Write};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use safetensors::Dtype;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::Xxh3;

use super::trainer::Tally;
use super::{Flags, Settings, TrainingState};
use crate::backend::{NamedTensors, Snapshot, Tensors};
use crate::files::FileTensors;
use crate::files::tensor_file::{self, CHECKPOINT_KEY, VERSION_KEY};

const FORMAT_VERSION: &str = "1";
/// The narrowest type lies last in a safetensors file, and no other tensor is made of bytes.
const CHECKSUM: &str = "xxh3";
const CHECKSUM_BYTES: usize = size_of::<u64>();

#[derive(Clone, Debug, PartialEq)]
pub struct Checkpoint<T = NamedTensors> {
    pub run: RunIdentity,
    pub state: TrainingState<T>,
}

/// The run that a checkpoint belongs to.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct RunIdentity {
    /// As in `config.toml`.
    pub settings: String,
    /// The [`crate::data::Manifest::digest`] of its images.
    pub data: String,
    pub classes: Vec<String>,
    /// The release, device and precision that took the last step.
    pub engine: String,
}

impl RunIdentity {
    pub fn read_settings(&self) -> Result<Settings> {
        Flags::from_toml(&self.settings, "".as_ref())
            .and_then(Settings::new)
            .context("its settings are unreadable")
    }
}

/// All that is no tensor.
#[derive(Serialize, Deserialize)]
struct Record {
    run: RunIdentity,
    step: u32,
    remembered_rate: f64,
    tally: Tally,
}

impl<T: Tensors> Checkpoint<T> {
    /// Holds one tensor at a time.
    pub fn write(&self, file: impl Write) -> Result<()> {
        let TrainingState { session: Snapshot { step, remembered_rate, ref tensors }, tally } = self.state;
        let record = serde_json::to_string(&Record { run: self.run.clone(), step, remembered_rate, tally })?;
        let metadata = [(VERSION_KEY.into(), FORMAT_VERSION.into()), (CHECKPOINT_KEY.into(), record)];
        let floats = tensors.list().0.into_iter().map(|(name, dimensions)| (name, Dtype::F32, dimensions));
        let entries: Vec<_> = floats.chain([(CHECKSUM.into(), Dtype::U8, vec![CHECKSUM_BYTES])]).collect();
        let mut summed = Summed { file, sum: Xxh3::new() };
        let mut order = tensor_file::write_header(&mut summed, &entries, metadata.into())?;
        order.pop();
        for index in order {
            summed.write_all(bytemuck::cast_slice(&tensors.fetch(&entries[index].0)?))?;
        }
        summed.file.write_all(&summed.sum.digest().to_le_bytes())?;
        Ok(summed.flush()?)
    }

    pub fn to_bytes(&self) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        self.write(&mut bytes).map(|()| bytes)
    }

    fn parse(bytes: &[u8], tensors: impl FnOnce() -> Result<T>) -> Result<Self> {
        let metadata = tensor_file::metadata(bytes)?;
        tensor_file::check_version(&metadata, FORMAT_VERSION)?;
        let record = metadata.get(CHECKPOINT_KEY).context("it is no checkpoint")?;
        let Record { run, step, remembered_rate, tally } =
            serde_json::from_str(record).context("its metadata is damaged")?;
        let session = Snapshot { step, remembered_rate, tensors: tensors()? };
        Ok(Self { run, state: TrainingState { session, tally } })
    }
}

impl Checkpoint {
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        check_sum(bytes, bytes.len() as u64)?;
        Self::parse(bytes, || tensor_file::tensors(bytes, |name| name == CHECKSUM))
    }
}

impl Checkpoint<FileTensors> {
    /// Checks the whole file, and leaves the tensors in it.
    pub fn open(path: &Path) -> Result<Self> {
        let file = File::open(path)?;
        check_sum(BufReader::with_capacity(1 << 20, &file), file.metadata()?.len())?;
        Self::parse(&tensor_file::map(&file)?, || FileTensors::new(file, |name| name == CHECKSUM))
    }
}

fn check_sum(mut file: impl Read, len: u64) -> Result<()> {
    let body = len.checked_sub(CHECKSUM_BYTES as u64).context("it is damaged: it has been cut short")?;
    let (mut summed, mut checksum) = (Summed { file: io::sink(), sum: Xxh3::new() }, [0; CHECKSUM_BYTES]);
    io::copy(&mut file.by_ref().take(body), &mut summed)?;
    file.read_exact(&mut checksum)?;
    ensure!(
        summed.sum.digest() == u64::from_le_bytes(checksum),
        "it is damaged: its checksum does not match"
    );
    Ok(())
}

/// Keeps the checksum of all that is written.
struct Summed<W> {
    file: W,
    sum: Xxh3,
}

impl<W: Write> Write for Summed<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.file.write(bytes).inspect(|&written| self.sum.update(&bytes[..written]))
    }

    fn flush(&mut self) -> io::Result<()> {
        self.file.flush()
    }
}
