//! The folder that a run writes to.

use std::fs::{self, File, TryLockError};
use std::io::{self, BufReader, BufWriter, ErrorKind, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::metrics::json_lines;
use super::{Checkpoint, Flags, Metrics, ModelFile};
use crate::backend::Tensors;
use crate::data::{Dataset, Listed, Manifest, Split};
use crate::files::tensor_file::UnknownVersion;
use crate::files::{FileTensors, whole_file};
use crate::tape::Loss;

/// Written first: a folder that has it holds a run.
pub(crate) const CONFIG: &str = "config.toml";
const IMAGES: &str = "images.jsonl";
pub(crate) const METRICS: &str = "metrics.jsonl";
pub(crate) const TIMINGS: &str = "timings.jsonl";
pub(crate) const MISNAMED: &str = "misnamed.json";
pub(crate) const REPORT: &str = "report.html";
const CHECKPOINT: &str = "checkpoint.safetensors";
const PREVIOUS: &str = "checkpoint-previous.safetensors";
const RESULT: &str = "finished.json";
/// Written last: a run that has it is finished.
pub(crate) const MODEL: &str = "model.safetensors";
/// Marks the folder of an experiment, which has a report and a checkpoint of its own.
pub(crate) const STUDY: &str = "runs.json";
const LOCK: &str = ".lock";

pub struct RunFolder {
    path: PathBuf,
    /// Receives each message for the user.
    report: fn(&str),
    /// The system frees it however the process ends. A finished run is only read, and needs none.
    _lock: Option<File>,
}

impl RunFolder {
    /// Fails if `path` is a file or holds a run. It writes nothing, so it can come before slow work.
    pub fn check_free(path: &Path) -> Result<()> {
        check_no_file(path)?;
        ensure!(
            !path.join(STUDY).exists(),
            "{path:?} holds an experiment ({STUDY} is there): give another --out"
        );
        for name in [MODEL, CONFIG, METRICS, IMAGES, CHECKPOINT, PREVIOUS, RESULT, TIMINGS, MISNAMED] {
            let or_resume = if name == CONFIG { ", or add --resume to go on with it" } else { "" };
            let is_taken = path.join(name).symlink_metadata().is_ok();
            ensure!(
                !is_taken,
                "{path:?} already holds a run ({name} is there): give another --out{or_resume}"
            );
        }
        Ok(())
    }

    /// Starts a run in `path`. Of several processes that try at once, one succeeds.
    pub fn claim(path: &Path, config: &str, report: fn(&str)) -> Result<Self> {
        Self::check_free(path)?;
        fs::create_dir_all(path).with_context(|| format!("cannot write to {path:?}"))?;
        let folder = Self::lock(path, report)?;
        Self::check_free(path)?;
        whole_file::create(&folder.config_path(), config.as_bytes())?;
        Ok(folder)
    }

    /// The run in `path`, finished or not, if one was started there. Fails if another process has it.
    pub fn reopen(path: &Path, report: fn(&str)) -> Result<Option<Self>> {
        let unlocked = Self { path: path.into(), report, _lock: None };
        if !unlocked.config_path().exists() {
            let no_settings = || format!("cannot resume without {:?}", unlocked.config_path());
            return Self::check_free(path).map(|()| None).with_context(no_settings);
        }
        if unlocked.is_finished() { Ok(Some(unlocked)) } else { Self::lock(path, report).map(Some) }
    }

    /// Whether a run was started in `path`.
    pub fn is_begun(path: &Path) -> bool {
        path.join(CONFIG).exists()
    }

    /// The run in `path`, if one was started there, for a rank that only reads it.
    pub fn visit(path: &Path) -> Option<Self> {
        Self::is_begun(path).then(|| Self { path: path.into(), report: |_| {}, _lock: None })
    }

    fn lock(path: &Path, report: fn(&str)) -> Result<Self> {
        let file = lock_folder(path, report)?;
        Ok(Self { path: path.into(), report, _lock: Some(file) })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn config_path(&self) -> PathBuf {
        self.path.join(CONFIG)
    }

    pub fn model_path(&self) -> PathBuf {
        self.path.join(MODEL)
    }

    /// The latest checkpoint's file, if there is one.
    pub fn checkpoint_path(&self) -> Option<PathBuf> {
        self.checkpoint_paths().next()
    }

    fn checkpoint_paths(&self) -> impl Iterator<Item = PathBuf> {
        [CHECKPOINT, PREVIOUS].into_iter().map(|name| self.path.join(name)).filter(|path| path.exists())
    }

    pub fn is_finished(&self) -> bool {
        self.model_path().exists()
    }

    /// How the set and its split differ from those that the run recorded, if it did.
    pub fn changed_images(&self, data: &Dataset, split: &Split) -> Result<Option<String>> {
        let Some(recorded) = lines::<Listed>(&self.path.join(IMAGES))? else { return Ok(None) };
        if recorded.map(Result::ok).eq(Manifest::lines(data, split).map(Some)) {
            return Ok(None);
        }
        Ok(self.images()?.and_then(|images| images.difference(&Manifest::new(data, split))))
    }

    pub fn images(&self) -> Result<Option<Manifest>> {
        Self::images_in(&self.path)
    }

    /// The images that the run in `path` recorded, if it did.
    pub fn images_in(path: &Path) -> Result<Option<Manifest>> {
        Ok(read_lines(&path.join(IMAGES))?.map(|images| Manifest { images }))
    }

    /// The same, one at a time.
    pub(crate) fn each_image_in(path: &Path) -> Result<Option<impl Iterator<Item = Result<Listed>> + use<>>> {
        lines(&path.join(IMAGES))
    }

    /// The model that the run in `path` started from. Another program's `config.toml` has none.
    pub fn init_in(path: &Path) -> Option<PathBuf> {
        Flags::default().over_file(&path.join(CONFIG)).ok()?.init
    }

    /// Leaves an earlier record as it is.
    pub fn record_images(&self, data: &Dataset, split: &Split) -> Result<()> {
        let path = self.path.join(IMAGES);
        let fill = |file: &mut File| {
            let mut file = BufWriter::new(file);
            for image in Manifest::lines(data, split) {
                file.write_all(&json_lines([image])?)?;
            }
            Ok(file.flush()?)
        };
        if path.exists() { Ok(()) } else { whole_file::create_with(&path, fill, || Ok(())) }
    }

    /// The metrics, cut back to the first `steps`.
    pub fn metrics(&self, loss: Loss, steps: usize) -> Result<Metrics> {
        let path = self.path.join(METRICS);
        let (metrics, kept) = Metrics::open(path.clone(), loss, steps)?;
        if kept < steps {
            (self.report)(&format!(
                "{path:?} has lost steps {} to {steps}, and goes on without them",
                kept + 1
            ));
        }
        Ok(metrics)
    }

    /// The latest checkpoint that is whole. Where there are only damaged ones it fails, since starting again
    /// would write over what a copy could still restore.
    pub fn checkpoint(&self) -> Result<Option<Checkpoint<FileTensors>>> {
        let mut damaged = Vec::new();
        for path in self.checkpoint_paths() {
            let cannot_resume = || format!("cannot resume from {path:?}");
            match Checkpoint::open(&path) {
                Ok(checkpoint) => {
                    if let Some(cause) = damaged.first() {
                        (self.report)(&format!("{cause}. The checkpoint before it takes its place"));
                        // Or the next save would keep the damaged one in reserve.
                        fs::rename(&path, self.path.join(CHECKPOINT)).with_context(cannot_resume)?;
                    }
                    return Ok(Some(checkpoint));
                }
                Err(error) if error.is::<UnknownVersion>() || error.is::<io::Error>() => {
                    return Err(error.context(cannot_resume()));
                }
                Err(error) => damaged.push(format!("{}: {error:#}", cannot_resume())),
            }
        }
        ensure!(
            damaged.is_empty(),
            "{}. Restore a copy, or delete what is damaged to start again",
            damaged.join("; ")
        );
        Ok(None)
    }

    /// The checkpoint before it stays in reserve. A failure leaves both as they were.
    pub fn save(&self, checkpoint: &Checkpoint<impl Tensors>) -> Result<()> {
        let path = self.path.join(CHECKPOINT);
        let make_way = || unless_absent(fs::rename(&path, self.path.join(PREVIOUS))).map(drop);
        whole_file::create_with(&path, |file| checkpoint.write(file), make_way)
    }

    /// Saves the result and the model, and then removes the checkpoint that was in reserve.
    pub fn finish(&self, result: &impl Serialize, model: &ModelFile) -> Result<()> {
        let path = self.path.join(RESULT);
        whole_file::create_after(&path, &json_lines([result])?, || {
            unless_absent(fs::remove_file(&path)).map(drop)
        })?;
        model.save(&self.model_path())?;
        for spent in self.checkpoint_paths().skip(1) {
            _ = fs::remove_file(spent);
        }
        Ok(())
    }

    /// What [`Self::finish`] was given, if the folder has it.
    pub fn result<T: DeserializeOwned>(&self) -> Result<Option<T>> {
        Ok(read_lines(&self.path.join(RESULT))?.and_then(|mut lines| lines.pop()))
    }
}

/// It takes one look, since another process may make the folder between two.
pub(crate) fn check_no_file(path: &Path) -> Result<()> {
    ensure!(
        path.metadata().ok().is_none_or(|found| found.is_dir()),
        "{path:?} is not a folder: give another --out"
    );
    Ok(())
}

/// Keeps other processes out of the folder for as long as the file is open.
pub(crate) fn lock_folder(path: &Path, report: fn(&str)) -> Result<File> {
    let file = File::options().write(true).create(true).truncate(false).open(path.join(LOCK));
    let file = file.with_context(|| format!("cannot write to {path:?}"))?;
    match file.try_lock() {
        Ok(()) => whole_file::sweep(path),
        Err(TryLockError::WouldBlock) => {
            bail!(
                "{path:?} already holds a run, and another process has it locked: wait for that one, or stop it"
            )
        }
        Err(TryLockError::Error(error)) => {
            report(&format!("cannot lock {path:?} ({error}): see to it that no other process uses this run"));
        }
    }
    Ok(file)
}

fn read_lines<T: DeserializeOwned>(path: &Path) -> Result<Option<Vec<T>>> {
    lines(path)?.map(Iterator::collect).transpose()
}

fn lines<T: DeserializeOwned>(path: &Path) -> Result<Option<impl Iterator<Item = Result<T>> + use<T>>> {
    let file = unless_absent(File::open(path)).with_context(|| format!("cannot read {path:?}"))?;
    let damaged = format!("{path:?} is damaged, and may be deleted");
    let values = file.map(|file| serde_json::Deserializer::from_reader(BufReader::new(file)).into_iter());
    Ok(values.map(|values| values.map(move |value| value.with_context(|| damaged.clone()))))
}

fn unless_absent<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Barrier;
    use std::thread;

    use super::*;

    #[test]
    fn one_of_many_claims_at_once_wins_and_keeps_its_config() {
        for _ in 0..20 {
            let (parent, barrier) = (tempfile::tempdir().unwrap(), Barrier::new(4));
            let path = parent.path().join("runs/first");
            let claim = |config: &'static str| {
                barrier.wait();
                RunFolder::claim(&path, config, |_| {}).map(|_| config)
            };
            let claims = thread::scope(|scope| {
                ["a", "b", "c", "d"]
                    .map(|config| scope.spawn(move || claim(config)))
                    .map(|it| it.join().unwrap())
            });
            let winners: Vec<&str> = claims.iter().flatten().copied().collect();
            assert_eq!(winners, [fs::read_to_string(path.join(CONFIG)).unwrap()]);
            for error in claims.iter().filter_map(|claim| claim.as_ref().err()) {
                assert!(error.to_string().contains("already holds a run"), "{error}");
            }
        }
    }
}
