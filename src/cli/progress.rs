//! A training run's progress on standard error: a line an epoch, and in a terminal a bar below them.

use std::time::{Duration, Instant};

use anyhow::Result;
use facekiln::train::{Epoch, Event, Trainer};
use indicatif::{FormattedDuration, ProgressBar, ProgressFinish, ProgressStyle};

use super::output::note;

pub struct Progress {
    bar: ProgressBar,
    started: Instant,
    /// The steps that were taken before this process started.
    earlier: usize,
    batch: usize,
    steps: usize,
    epochs: usize,
}

impl Progress {
    pub fn new(trainer: &Trainer) -> Result<Self> {
        let bar = ProgressBar::new(trainer.steps() as u64)
            .with_style(ProgressStyle::with_template("{wide_bar} {pos}/{len}  {msg}")?)
            .with_position(trainer.taken() as u64)
            .with_finish(ProgressFinish::AndClear);
        bar.tick();
        let (batch, steps, epochs) = (trainer.batch(), trainer.steps(), trainer.epochs());
        Ok(Self { bar, started: Instant::now(), earlier: trainer.taken(), batch, steps, epochs })
    }

    pub fn show(&self, event: Event) {
        match event {
            Event::Steps([]) | Event::Review(_) => {}
            Event::Steps(steps @ [.., last]) => {
                let loss = steps.iter().map(|step| step.terms.total).sum::<f32>() / steps.len() as f32;
                self.bar.set_position(last.step as u64);
                self.bar.set_message(format!("loss {loss:.4}  {}", self.pace(last.step)));
            }
            Event::Epoch(Epoch { epoch, steps, loss, accuracy, .. }) => {
                let accuracy =
                    accuracy.map(|share| format!("  accuracy {:.1}%", 100.0 * share)).unwrap_or_default();
                let line =
                    format!("epoch {epoch}/{}  loss {loss:.4}{accuracy}  {}", self.epochs, self.pace(steps));
                self.note(line);
            }
        }
    }

    pub fn note(&self, line: String) {
        self.bar.suspend(|| note(line));
    }

    fn pace(&self, taken: usize) -> String {
        let step_seconds = self.started.elapsed().as_secs_f64() / (taken - self.earlier) as f64;
        let left = FormattedDuration(Duration::from_secs_f64(step_seconds * (self.steps - taken) as f64));
        format!("{:.1} images/s  {left} left", self.batch as f64 / step_seconds)
    }
}
