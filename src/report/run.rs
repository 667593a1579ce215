//! All that a page shows of one run, in a bounded size.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{BufRead, BufReader, ErrorKind, Read};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::trace::Trace;
use crate::page::Picture;
use crate::train::run_folder::{CONFIG, METRICS, MISNAMED, MODEL, TIMINGS};
use crate::train::{Line, Verified, read_config_text};

/// Of one line.
const MAX_BYTES: u64 = 1 << 20;
/// The most files of pairs that get a chart.
const MAX_VERIFIED: usize = 32;

/// A line of `timings.jsonl`: where the time of an epoch went, or of its part since a resume.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(super) struct Timing {
    pub epoch: usize,
    /// The steps of the run so far.
    pub steps: usize,
    pub images: usize,
    /// By the clock, scoring and saving included. The others are parts of it.
    pub seconds: f64,
    pub stepping: f64,
    pub waiting: f64,
    pub reporting: f64,
}

impl Timing {
    pub fn images_per_second(&self) -> f64 {
        self.images as f64 / self.seconds
    }

    pub fn share_waiting(&self) -> f64 {
        self.waiting / self.seconds
    }
}

/// `misnamed.json`: the held-out images that were taken for someone else.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Mistakes {
    pub epoch: usize,
    pub steps: usize,
    pub misnamed: usize,
    pub held_out: usize,
    /// Some of them.
    pub faces: Vec<Face>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Face {
    pub name: String,
    pub person: String,
    pub named: String,
    pub jpeg: Picture,
}

#[derive(Clone, Debug, Default)]
pub(super) struct Curves {
    // By step.
    pub loss: Trace,
    pub softmax: Trace,
    pub center: Trace,
    pub triplet: Trace,
    pub penalty: Trace,
    pub rate: Trace,
    pub epoch_loss: Trace,
    pub holdout_loss: Trace,
    /// For each file of pairs.
    pub verified: BTreeMap<String, Trace>,
    // By epoch.
    pub accuracy: Trace,
    pub speed: Trace,
    pub waiting: Trace,
}

#[derive(Clone, Debug, Default)]
pub struct Run {
    pub name: String,
    /// How far it has come, in a few words.
    pub(super) state: String,
    pub(super) warnings: Vec<String>,
    pub(super) settings: BTreeMap<String, String>,
    pub(super) steps: usize,
    pub(super) epochs: usize,
    /// The step that ended the last of them.
    pub(super) epoch_ended: usize,
    pub(super) curves: Curves,
    /// The sums over its epochs.
    pub(super) spent: Timing,
    pub(super) mistakes: Option<Mistakes>,
}

impl Run {
    /// Reads a run's folder, finished or not. It needs only `config.toml`, and changes nothing.
    pub fn read(folder: &Path) -> Result<Self> {
        let config = folder.join(CONFIG);
        ensure!(config.is_file(), "{folder:?} is not a run's folder: it has no {CONFIG}");
        let state = if folder.join(MODEL).exists() { "finished" } else { "not finished" };
        let mut run = Self {
            name: folder.components().as_path().display().to_string(),
            state: state.into(),
            settings: read_settings(&config).with_context(|| format!("cannot read {config:?}"))?,
            ..Self::default()
        };
        run.read_lines(&folder.join(METRICS), |run, line| run.add(&line))?;
        run.read_lines(&folder.join(TIMINGS), Self::add_timing)?;
        run.read_lines(&folder.join(MISNAMED), |run, mistakes: Mistakes| {
            // A resumed run may have gone back to before them.
            run.mistakes = Some(mistakes).filter(|mistakes| mistakes.steps <= run.steps);
        })?;
        Ok(run)
    }

    /// What was wrong with its files, and was passed over.
    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }

    pub(super) fn add(&mut self, line: &Line) {
        let curves = &mut self.curves;
        match *line {
            Line::Step { step, loss, softmax, center, triplet, penalty, lr, .. } => {
                self.steps = step;
                curves.loss.add(step, Some(loss));
                curves.softmax.add(step, softmax);
                curves.center.add(step, center);
                curves.triplet.add(step, triplet);
                curves.penalty.add(step, penalty);
                curves.rate.add(step, Some(lr));
            }
            Line::Verify(Verified { step, ref set, accuracy, .. }) => {
                if curves.verified.len() < MAX_VERIFIED || curves.verified.contains_key(set) {
                    curves.verified.entry(set.clone()).or_default().add(step, Some(accuracy));
                }
            }
            Line::Epoch { epoch, steps, loss, accuracy, holdout_loss } => {
                (self.epochs, self.steps, self.epoch_ended) = (epoch, steps, steps);
                curves.epoch_loss.add(steps, Some(loss));
                curves.holdout_loss.add(steps, holdout_loss);
                curves.accuracy.add(epoch, accuracy);
            }
        }
    }

    pub(super) fn add_timing(&mut self, timing: Timing) {
        self.curves.speed.add(timing.epoch, Some(timing.images_per_second()));
        self.curves.waiting.add(timing.epoch, Some(timing.share_waiting()));
        self.spent.images = self.spent.images.saturating_add(timing.images);
        self.spent.seconds += timing.seconds;
        self.spent.waiting += timing.waiting;
    }

    /// A missing file has no lines. A last line that is not whole is still being written.
    fn read_lines<T: DeserializeOwned>(&mut self, path: &Path, add: impl Fn(&mut Self, T)) -> Result<()> {
        let cannot_read = || format!("cannot read {path:?}");
        let mut reader = match File::open(path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
            opened => BufReader::new(opened.with_context(cannot_read)?),
        };
        let (mut line, mut first_damaged) = (Vec::new(), None);
        for number in 1u64.. {
            line.clear();
            let length =
                reader.by_ref().take(MAX_BYTES).read_until(b'\n', &mut line).with_context(cannot_read)?;
            match serde_json::from_slice(&line) {
                Ok(value) => add(self, value),
                Err(_) if line.ends_with(b"\n") && line.trim_ascii().is_empty() => {}
                Err(_) if line.ends_with(b"\n") || length as u64 == MAX_BYTES => {
                    _ = first_damaged.get_or_insert(number)
                }
                Err(_) => break,
            }
            if length as u64 == MAX_BYTES {
                break;
            }
        }
        self.warnings.extend(
            first_damaged
                .map(|number| format!("{path:?} is damaged in line {number}: the curves lack a part")),
        );
        Ok(())
    }
}

/// As they are written, so that the settings of any release can be shown.
fn read_settings(path: &Path) -> Result<BTreeMap<String, String>> {
    let text = read_config_text(path)?;
    let plain = text.parse::<toml::Table>()?.into_iter().filter(|(_, value)| !value.is_table());
    let shown = plain.map(|(key, value)| (key, value.as_str().map_or(value.to_string(), String::from)));
    let engine = text.lines().next().and_then(|line| line.strip_prefix("# facekiln "));
    Ok(shown.chain(engine.map(|engine| ("facekiln".into(), engine.into()))).collect())
}
