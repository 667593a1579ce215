//! Training a network: its settings, the loop, and the files that a run leaves.
//!
//! [`Flags`] resolve to [`Settings`], whose [`Recipe`] a [`Trainer`] follows on any network.

mod checkpoint;
mod config;
mod divergence;
mod events;
mod flags;
mod metrics;
mod model_file;
mod pretrained;
mod profile;
mod recipe;
pub(crate) mod run_folder;
mod saving;
pub(crate) mod scoring;
mod settings;
mod sheet;
mod supply;
mod trainer;

pub use checkpoint::{Checkpoint, RunIdentity};
pub(crate) use config::read_config_text;
pub use divergence::Diverged;
pub use events::{Epoch, Event, Misnamed, Review, Step, Verified};
pub use flags::{Flags, LossKind, StepFlags};
#[doc(hidden)]
pub use metrics::Metrics;
pub(crate) use metrics::{Line, json_lines, open_after};
pub use model_file::ModelFile;
pub use pretrained::{Head, Pretrained};
pub use profile::{Convolution, LayerTiming, Limits, Probe, Timing, profile, trace};
pub use recipe::{Length, Recipe, Schedule};
pub use run_folder::RunFolder;
pub use saving::{Occasion, Saving, Stopped};
pub use settings::{Idle, Settings};
#[doc(hidden)]
pub use sheet::ContactSheet;
pub use trainer::{Outcome, Trainer, TrainingState, check_ranks_agree};
