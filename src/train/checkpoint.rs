//! A checkpoint's bytes: a safetensors file whose last tensor is the checksum of all before it.

use anyhow::{Context, Result, ensure};
use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use super::trainer::Tally;
use super::{Flags, Settings, TrainingState};
use crate::backend::Snapshot;
use crate::files::tensor_file::{self, CHECKPOINT_KEY, VERSION_KEY};

const FORMAT_VERSION: &str = "1";
/// The narrowest type lies last in a safetensors file, and no other tensor is made of bytes.
const CHECKSUM: &str = "xxh3";
const CHECKSUM_BYTES: usize = size_of::<u64>();

#[derive(Clone, Debug, PartialEq)]
pub struct Checkpoint {
    pub run: RunIdentity,
    pub state: TrainingState,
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

impl Checkpoint {
    pub fn to_bytes(&self) -> Result<Vec<u8>> {
        let TrainingState { session: Snapshot { step, remembered_rate, ref tensors }, tally } = self.state;
        let record = serde_json::to_string(&Record { run: self.run.clone(), step, remembered_rate, tally })?;
        let mut views =
            vec![(CHECKSUM.into(), TensorView::new(Dtype::U8, vec![CHECKSUM_BYTES], &[0; CHECKSUM_BYTES])?)];
        for (name, tensor) in &tensors.0 {
            views.push((name.clone(), tensor_file::floats(&tensor.dimensions, &tensor.values)?));
        }
        let metadata = [(VERSION_KEY.into(), FORMAT_VERSION.into()), (CHECKPOINT_KEY.into(), record)];
        let mut bytes = tensor_file::to_bytes(views, metadata.into())?;
        let (body, checksum) = bytes.split_last_chunk_mut().context("there is no room for the checksum")?;
        *checksum = xxh3_64(body).to_le_bytes();
        Ok(bytes)
    }

    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let (body, checksum) = bytes.split_last_chunk().context("it is damaged: it has been cut short")?;
        ensure!(xxh3_64(body) == u64::from_le_bytes(*checksum), "it is damaged: its checksum does not match");
        let metadata = tensor_file::metadata(bytes)?;
        tensor_file::check_version(&metadata, FORMAT_VERSION)?;
        let record = metadata.get(CHECKPOINT_KEY).context("it is no checkpoint")?;
        let Record { run, step, remembered_rate, tally } =
            serde_json::from_str(record).context("its metadata is damaged")?;
        let tensors = tensor_file::tensors(bytes, |name| name == CHECKSUM)?;
        Ok(Self { run, state: TrainingState { session: Snapshot { step, remembered_rate, tensors }, tally } })
    }
}
