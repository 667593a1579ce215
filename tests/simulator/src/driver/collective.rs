//! Collectives between processes on one machine, which trade files in a folder.

use std::collections::HashSet;
use std::path::PathBuf;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use std::{fs, thread};

use crate::error::{Result, Status, ensure};
use crate::machine::global::GlobalMemory;

/// NCCL would wait for ever. This only keeps a failed test from leaving a process behind for good.
const PATIENCE: Duration = Duration::from_secs(600);

pub struct Group {
    pub folder: PathBuf,
    pub rank: usize,
    pub ranks: usize,
    /// The collectives that have run outside a graph.
    pub connected: Mutex<HashSet<(Operation, usize)>>,
    pub trades: AtomicUsize,
}

impl Group {
    /// Every rank's bytes. All have to give the same `purpose`.
    pub fn trade(&self, purpose: &str, own: &[u8]) -> Result<Vec<Vec<u8>>> {
        let trade = self.trades.fetch_add(1, Ordering::SeqCst);
        let file = |trade: usize, rank: usize| self.folder.join(format!("{trade}-{rank}"));
        let draft = self.folder.join(format!("draft-{}", self.rank));
        fs::write(&draft, [purpose.as_bytes(), b"\n", own].concat())
            .and_then(|()| fs::rename(&draft, file(trade, self.rank)))
            .map_err(|error| Status::OperatingSystem.because(format!("{draft:?}: {error}")))?;

        let (started, mut all) = (Instant::now(), Vec::new());
        while all.len() < self.ranks {
            let rank = all.len();
            let Ok(mut bytes) = fs::read(file(trade, rank)) else {
                ensure!(started.elapsed() < PATIENCE, LaunchFailed, "rank {rank} never came to {purpose}");
                thread::sleep(Duration::from_millis(2));
                continue;
            };
            let line: Vec<u8> =
                bytes.drain(..=bytes.iter().position(|&it| it == b'\n').unwrap_or(0)).collect();
            let theirs = String::from_utf8_lossy(line.trim_ascii_end());
            ensure!(
                theirs == purpose,
                LaunchFailed,
                "rank {rank} calls {theirs}, and rank {} {purpose}",
                self.rank
            );
            all.push(bytes);
        }
        // All have come to this trade, so all have read the one before.
        _ = trade.checked_sub(1).map(|earlier| fs::remove_file(file(earlier, self.rank)));
        Ok(all)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Operation {
    SumOfF32,
    LargestOfU32,
    Gather,
    Broadcast { root: usize },
}

pub struct Collective {
    pub group: Arc<Group>,
    pub operation: Operation,
    pub from: u64,
    pub to: u64,
    /// What one rank gives.
    pub bytes: usize,
    pub is_captured: bool,
}

impl Collective {
    pub fn run(&self, memory: &GlobalMemory) -> Result {
        let Self { ref group, operation, from, to, bytes, is_captured } = *self;
        let gives = !matches!(operation, Operation::Broadcast { root } if root != group.rank);
        let mut own = vec![0; if gives { bytes } else { 0 }];
        if gives {
            memory.read(from, &mut own)?;
        }
        let place = if is_captured { "in" } else { "outside" };
        let all = group.trade(&format!("{operation:?} of {bytes} bytes {place} a graph"), &own)?;
        let result = match operation {
            Operation::SumOfF32 => reduce(all, |left: f32, right| left + right),
            Operation::LargestOfU32 => reduce(all, u32::max),
            Operation::Gather | Operation::Broadcast { .. } => all.concat(),
        };
        memory.write(to, result.into_iter())
    }
}

/// In the order of the ranks.
fn reduce<T: bytemuck::Pod>(all: Vec<Vec<u8>>, combine: fn(T, T) -> T) -> Vec<u8> {
    let each = all.iter().map(|bytes| bytemuck::pod_collect_to_vec::<u8, T>(bytes));
    let result = each.reduce(|left, right| left.into_iter().zip(right).map(|(l, r)| combine(l, r)).collect());
    bytemuck::pod_collect_to_vec(&result.unwrap_or_default())
}
