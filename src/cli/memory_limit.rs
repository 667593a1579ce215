//! Ends the program before a crafted file exhausts the machine's memory.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;
use std::{process, thread};

use sysinfo::{Pid, ProcessRefreshKind, ProcessesToUpdate, System};

use super::output::note;

const POLL: Duration = Duration::from_millis(5);

/// Exits with `error` and status 1 if the process comes to hold more than `bytes` during `work`, which must leave
/// nothing half done. It is for code that cannot be given a limit of its own.
pub fn within<T>(bytes: u64, error: &str, work: impl FnOnce() -> T) -> T {
    thread::scope(|scope| {
        let (_working, ended) = mpsc::channel::<()>();
        scope.spawn(move || {
            let (mut system, own) = (System::new(), Pid::from_u32(process::id()));
            let memory = ProcessRefreshKind::nothing().without_tasks().with_memory();
            while ended.recv_timeout(POLL) == Err(RecvTimeoutError::Timeout) {
                system.refresh_processes_specifics(ProcessesToUpdate::Some(&[own]), false, memory);
                if system.process(own).is_some_and(|it| it.memory() > bytes) {
                    note(format!("error: {error}"));
                    process::exit(1);
                }
            }
        });
        work()
    })
}
