//! `metrics.jsonl`: a line for each step, each epoch and each score on pairs.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use super::{Epoch, Event, Step, Verified};
use crate::tape::Loss;

pub struct Metrics {
    path: PathBuf,
    file: File,
    loss: Loss,
}

/// A term that the loss does not measure is null.
#[derive(Serialize, Deserialize)]
#[serde(tag = "event", rename_all = "lowercase")]
pub(crate) enum Line {
    Step {
        step: usize,
        epoch: usize,
        loss: f32,
        softmax: Option<f32>,
        center: Option<f32>,
        triplet: Option<f32>,
        penalty: Option<f32>,
        triplets: Option<u32>,
        lr: f64,
    },
    Epoch {
        epoch: usize,
        steps: usize,
        loss: f64,
        accuracy: Option<f64>,
        holdout_loss: Option<f64>,
    },
    Verify(Verified),
}

impl Line {
    pub fn all_of(event: Event, loss: Loss) -> Vec<Self> {
        match event {
            Event::Steps(steps) => steps.iter().map(|step| Self::of_step(step, loss)).collect(),
            Event::Review(_) | Event::LeftOut(_) => Vec::new(),
            Event::Verified(scores) => scores.iter().cloned().map(Self::Verify).collect(),
            Event::Epoch(Epoch { epoch, steps, loss, accuracy, holdout_loss }) => {
                vec![Self::Epoch { epoch, steps, loss, accuracy, holdout_loss }]
            }
        }
    }

    fn of_step(&Step { step, epoch, rate, terms }: &Step, loss: Loss) -> Self {
        let distances = loss.uses_embedding().then_some(terms);
        Self::Step {
            step,
            epoch,
            loss: terms.total,
            softmax: loss.uses_logits().then_some(terms.softmax),
            center: distances.map(|terms| terms.center),
            triplet: distances.map(|terms| terms.triplet),
            penalty: distances.map(|terms| terms.penalty),
            triplets: distances.map(|terms| terms.triplets),
            lr: rate,
        }
    }
}

/// Where a line of any kind lies in the run.
#[derive(Deserialize)]
struct Position {
    #[serde(alias = "steps")]
    step: usize,
}

impl Metrics {
    /// See [`open_after`].
    pub(super) fn open(path: PathBuf, loss: Loss, step: usize) -> Result<(Self, usize)> {
        let (file, last) = open_after(&path, step)?;
        Ok((Self { path, file, loss }, last))
    }

    /// Appends in one write, so that a reader sees whole lines.
    pub fn record(&self, event: Event) -> Result<()> {
        let lines = Line::all_of(event, self.loss);
        (&self.file).write_all(&json_lines(lines)?).with_context(|| self.cannot_write())
    }

    /// Waits for the disk, so that no checkpoint or model outlives the lines before it.
    pub fn sync(&self) -> Result<()> {
        self.file.sync_all().with_context(|| self.cannot_write())
    }

    fn cannot_write(&self) -> String {
        format!("cannot write {:?}", self.path)
    }
}

/// Opens a file of JSON lines to append to. It drops the lines after `step`, which are about to be written again.
/// Also returns the last step that is left, which for metrics is an earlier one only if they have lost lines.
pub(crate) fn open_after(path: &Path, step: usize) -> Result<(File, usize)> {
    let open = || -> io::Result<(File, usize)> {
        let file = File::options().read(true).append(true).create(true).open(path)?;
        let (mut lines, mut line) = (BufReader::new(&file), Vec::new());
        let (mut end, mut kept, mut last) = (0, 0, 0);
        while lines.read_until(b'\n', &mut line)? > 0 && line.ends_with(b"\n") {
            end += line.len() as u64;
            match serde_json::from_slice::<Position>(&line) {
                Ok(found) if found.step <= step => (kept, last) = (end, found.step),
                _ => {}
            }
            line.clear();
        }
        File::options().write(true).open(path)?.set_len(kept)?;
        Ok((file, last))
    };
    open().with_context(|| format!("cannot write {path:?}"))
}

pub(crate) fn json_lines(values: impl IntoIterator<Item: Serialize>) -> Result<Vec<u8>> {
    let mut text = Vec::new();
    for value in values {
        serde_json::to_writer(&mut text, &value)?;
        text.push(b'\n');
    }
    Ok(text)
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn reopening_keeps_the_whole_lines_up_to_a_step() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("metrics.jsonl");
        let lines = [
            "{\"step\":1}\r\n",
            "{\"step\":2}\n",
            "{\"steps\":2}\n",
            "\0\0\n",
            "{\"step\":3}\n",
            "{\"step\":4}",
        ];
        for (step, kept, last) in [(0, 0, 0), (1, 1, 1), (2, 3, 2), (3, 5, 3), (4, 5, 3)] {
            fs::write(&path, lines.concat()).unwrap();
            assert_eq!(Metrics::open(path.clone(), Loss::JOINT, step).unwrap().1, last);
            assert_eq!(fs::read_to_string(&path).unwrap(), lines[..kept].concat());
        }
    }
}
