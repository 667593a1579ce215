//! Ctrl-C and SIGTERM, as a request to save and stop.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::thread;
use std::time::Duration;

use anyhow::Result;
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::{flag, low_level};

use super::output::note;

const POLL: Duration = Duration::from_millis(50);
/// A wrapper such as `timeout` passes one signal on twice, which is no sign of impatience.
const ECHO: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Signals {
    pub stop: Arc<AtomicBool>,
    last: Arc<AtomicUsize>,
}

impl Signals {
    /// Until this is called, either signal ends the process at once.
    pub fn catch(&self) -> Result<()> {
        let is_impatient = Arc::<AtomicBool>::default();
        flag::register_conditional_default(SIGINT, Arc::clone(&is_impatient))?;
        for signal in [SIGINT, SIGTERM] {
            flag::register_usize(signal, Arc::clone(&self.last), signal as usize)?;
            flag::register(signal, Arc::clone(&self.stop))?;
        }
        let stop = Arc::clone(&self.stop);
        thread::Builder::new().spawn(move || {
            while !stop.load(Ordering::SeqCst) {
                thread::sleep(POLL);
            }
            thread::sleep(ECHO);
            is_impatient.store(true, Ordering::SeqCst);
            note("\nsaving after this step: Ctrl-C now quits without that");
        })?;
        Ok(())
    }

    /// Ends the process by the signal that came, if one did, so that a shell's loop of runs stops too.
    pub fn obey(&self) {
        if self.stop.load(Ordering::SeqCst) {
            _ = low_level::emulate_default_handler(self.last.load(Ordering::SeqCst) as i32);
        }
    }
}
