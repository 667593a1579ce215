//! The folder that a study writes to, and from which it goes on.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::ops::Range;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use super::options::MAX_SEEDS;
use super::record::{Key, Record};
use crate::files::whole_file;
use crate::train::run_folder::{CONFIG, STUDY as RUNS, check_no_file, lock_folder};

pub const REPORT: &str = "report.html";
pub const RESULTS: &str = "results.csv";
pub const CLAIMS: &str = "claims.csv";
pub const MISNAMED: &str = "misnamed.csv";
pub const PLOTS: &str = "plots";
/// Of the run that is under way.
pub const CHECKPOINT: &str = "checkpoint.safetensors";
const VERSION: u32 = 1;

/// What all runs in a folder have in common, each under the words that name it in a message.
pub type Terms = BTreeMap<String, String>;

/// Written first. All else but the checkpoint is drawn from it.
#[derive(Serialize, Deserialize)]
struct Saved {
    version: u32,
    terms: Terms,
    /// Fixed at the start, so that adding seeds cannot move a best rate.
    tuning_seeds: u32,
    runs: Vec<(Key, Record)>,
}

pub struct Folder {
    path: PathBuf,
    saved: Saved,
    _lock: File,
}

impl Folder {
    /// Starts a study in `path`, or takes up the one that is there if it has the same terms.
    pub fn open(path: &Path, terms: Terms, tuning_seeds: u32) -> Result<Self> {
        let runs = path.join(RUNS);
        for name in [REPORT, RESULTS, CLAIMS, MISNAMED, PLOTS, CHECKPOINT] {
            let is_foreign = path.join(name).symlink_metadata().is_ok() && !runs.exists();
            ensure!(!is_foreign, "{path:?} holds a {name} that belongs to no experiment: give another --out");
        }
        ensure!(!path.join(CONFIG).exists(), "{path:?} holds a run of train: give another --out");
        check_no_file(path)?;
        fs::create_dir_all(path).with_context(|| format!("cannot write to {path:?}"))?;
        let lock = lock_folder(path, |_| {})?;
        let mut folder = Self {
            path: path.into(),
            saved: Saved { version: VERSION, terms, tuning_seeds, runs: Vec::new() },
            _lock: lock,
        };
        match runs.exists() {
            true => folder.take_up(&runs)?,
            false => folder.save()?,
        }
        Ok(folder)
    }

    fn take_up(&mut self, runs: &Path) -> Result<()> {
        let bytes = fs::read(runs).with_context(|| format!("cannot read {runs:?}"))?;
        let saved: Saved = serde_json::from_slice(&bytes).with_context(|| {
            format!("{runs:?} is damaged, or belongs to no experiment: give another --out")
        })?;
        ensure!(saved.version == VERSION, "{runs:?} is from a later release of facekiln");
        let change = |(name, now): (&String, &String)| {
            saved
                .terms
                .get(name)
                .filter(|before| *before != now)
                .map(|before| format!("{name} was {before} and is now {now}"))
        };
        let changes: Vec<String> = self.saved.terms.iter().filter_map(change).collect();
        ensure!(
            changes.is_empty(),
            "{:?} holds other results ({}): repeat the command that made them, or give another --out",
            self.path,
            changes.join("; ")
        );
        self.saved = saved;
        Ok(())
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.path.join(name)
    }

    /// Past any that can be reported.
    pub fn tuning_seeds(&self) -> Range<u32> {
        MAX_SEEDS..MAX_SEEDS + self.saved.tuning_seeds.clamp(1, MAX_SEEDS)
    }

    pub fn run(&self, key: &Key) -> Option<&Record> {
        self.saved.runs.iter().find(|(saved, _)| saved == key).map(|(_, record)| record)
    }

    pub fn add(&mut self, key: Key, record: Record) -> Result<()> {
        self.saved.runs.push((key, record));
        self.save()?;
        _ = fs::remove_file(self.path(CHECKPOINT));
        Ok(())
    }

    pub fn write(&self, name: &str, bytes: impl AsRef<[u8]>) -> Result<()> {
        let path = self.path(name);
        fs::create_dir_all(path.with_file_name("")).with_context(|| format!("cannot write {path:?}"))?;
        whole_file::replace(&path, bytes.as_ref())
    }

    fn save(&self) -> Result<()> {
        self.write(RUNS, serde_json::to_vec(&self.saved)?)
    }
}
