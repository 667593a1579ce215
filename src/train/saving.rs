//! When a run saves its state.

use std::fmt;
use std::num::NonZeroUsize;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::Result;

use super::{Event, Outcome, Trainer, TrainingState};
use crate::backend::LiveTensors;

/// The timer waits at least this many times as long as the last save took, however slow the disk is.
const WORK_PER_SAVE: u32 = 100;

#[derive(Clone, Copy, Debug)]
pub struct Saving<'a> {
    /// Saves after each multiple of this many steps.
    pub every: Option<NonZeroUsize>,
    /// Saves once this long has passed without a save.
    pub period: Duration,
    /// Once this is set, saves and stops.
    pub stop: &'a AtomicBool,
}

impl Saving<'_> {
    pub const USUAL_PERIOD: Duration = Duration::from_secs(300);
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Occasion {
    Steps,
    Timer,
    Stop,
}

/// The error of a run that was asked to stop, and has saved its state.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stopped {
    pub step: usize,
}

impl fmt::Display for Stopped {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "stopped after step {}", self.step)
    }
}

impl std::error::Error for Stopped {}

impl Trainer<'_> {
    /// Like [`Self::run`], and hands `save` the state between steps. Saving changes no result. After the
    /// last step nothing is saved and a stop comes too late: the run finishes. Of several ranks only rank 0 saves, and
    /// any one stops them all.
    pub fn run_saving(
        self,
        saving: Saving,
        report: impl FnMut(Event) -> Result<()>,
        mut save: impl FnMut(TrainingState, Occasion) -> Result<()>,
    ) -> Result<Outcome> {
        self.run_lending(saving, report, |state, occasion| save(state.copied()?, occasion))
    }

    /// Like [`Self::run_saving`], with a state whose tensors stay on the device until they are written.
    pub fn run_lending(
        mut self,
        saving: Saving,
        mut report: impl FnMut(Event) -> Result<()>,
        mut save: impl FnMut(TrainingState<LiveTensors>, Occasion) -> Result<()>,
    ) -> Result<Outcome> {
        let (mut saved, mut period) = (Instant::now(), saving.period);
        loop {
            let due =
                saving.every.map_or(usize::MAX, |every| (self.taken() + 1).next_multiple_of(every.get()));
            self.advance(due, &mut report)?;
            let occasion = match self.taken() {
                step if step == self.steps() => return self.run(report),
                _ if self.team().any(saving.stop.load(Ordering::Relaxed))? => Occasion::Stop,
                step if step == due => Occasion::Steps,
                _ if saved.elapsed() >= period => Occasion::Timer,
                _ => continue,
            };
            let started = Instant::now();
            if self.team().rank().leads() {
                save(self.lend()?, occasion)?;
            }
            if occasion == Occasion::Stop {
                return Err(Stopped { step: self.taken() }.into());
            }
            (saved, period) = (Instant::now(), saving.period.max(WORK_PER_SAVE * started.elapsed()));
        }
    }
}
