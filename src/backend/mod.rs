//! The executors of a plan, and the session that drives one from the host.

mod checkup;
mod choices;
mod cpu;
mod cuda;
mod device;
mod inference;
mod inspect;
mod parameters;
#[doc(hidden)]
pub mod reference;
mod session;
mod snapshot;
mod statistics;
mod team;
mod tensors;

use std::time::Duration;

use anyhow::Result;

use crate::tape::{Buffer, Phase};
pub use checkup::{Finding, Health, checkup};
#[doc(hidden)]
pub use choices::Choices;
pub(crate) use cpu::{Magnitudes, PartialScore};
pub use cuda::driver::BUILT_WITH;
pub use cuda::{Choice, Kernels, Tuned, Tuner, Untimed, nccl_release, serve_tuner};
pub use device::{Device, DeviceChoice};
#[doc(hidden)]
pub use inference::{Inferred, Scored};
#[doc(hidden)]
pub use parameters::scale_to_unit_length;
pub(crate) use parameters::unit_classifier;
pub use session::NonFinite;
#[doc(hidden)]
pub use session::Session;
#[doc(hidden)]
pub use snapshot::{LiveTensors, Snapshot};
pub use team::Team;
#[doc(hidden)]
pub use tensors::{HostTensor, Listing, Named, NamedTensors, Tensors};

/// A plan's memory and code on one device. Calls take effect in order.
trait Executor {
    /// The memory that it holds beside the plan's allocations.
    fn scratch_bytes(&self) -> usize;

    /// Overwrites the whole buffer.
    fn write(&mut self, buffer: Buffer, bytes: &[u8]) -> Result<()>;

    /// Like [`Self::write`], but it may overtake the phases that have been started, which must not use the buffer.
    fn send(&mut self, buffer: Buffer, bytes: &[u8]) -> Result<()> {
        self.write(buffer, bytes)
    }

    /// Reads the whole buffer, once everything before has finished.
    fn read(&mut self, buffer: Buffer, bytes: &mut [u8]) -> Result<()>;

    /// Starts a phase. It allocates nothing, and need not wait for the device.
    fn run(&mut self, phase: Phase) -> Result<()>;

    /// Runs the phases back to back, and returns the time that the device spent on each.
    fn time(&mut self, phases: &[Phase]) -> Result<Vec<Duration>>;

    /// Runs the phase one instruction after another, and returns the time that the device spent on each.
    fn time_each(&mut self, phase: Phase) -> Result<Vec<Duration>>;
}
