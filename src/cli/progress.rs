//! A training run's progress on standard error: a line an epoch, and in a terminal a bar below them.

use std::cell::Cell;
use std::time::{Duration, Instant};

use anyhow::Result;
use facekiln::train::{Epoch, Event, Review, Trainer, Verified};
use indicatif::{FormattedDuration, ProgressBar, ProgressFinish, ProgressStyle};

use super::data::note_left_out;
use super::output::note;

/// A log has no bar, so it gets a line this often within a long epoch.
const LONGEST_SILENCE: Duration = Duration::from_secs(60);
/// A longer wait for input, in time and as a share of an epoch's steps, is worth a word.
const NOTABLE_WAIT: (Duration, f64) = (Duration::from_secs(5), 0.1);

pub struct Progress {
    bar: ProgressBar,
    started: Instant,
    last_line: Cell<Instant>,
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
        let (batch, steps, epochs) = (trainer.step_images(), trainer.steps(), trainer.epochs());
        Ok(Self {
            bar,
            started: Instant::now(),
            last_line: Instant::now().into(),
            earlier: trainer.taken(),
            batch,
            steps,
            epochs,
        })
    }

    pub fn show(&self, event: Event) {
        match event {
            Event::Steps(steps @ [.., last]) => {
                let loss = steps.iter().map(|step| step.terms.total).sum::<f32>() / steps.len() as f32;
                self.bar.set_position(last.step as u64);
                self.bar.set_message(format!("loss {loss:.4}  {}", self.pace(last.step)));
                if self.bar.is_hidden() && self.last_line.get().elapsed() >= LONGEST_SILENCE {
                    self.note(format!("step {}/{}  {}", last.step, self.steps, self.bar.message()));
                }
            }
            Event::Review(Review { stepping, waiting, .. }) => {
                let share = waiting.div_duration_f64(stepping + waiting);
                if waiting > NOTABLE_WAIT.0 && share > NOTABLE_WAIT.1 {
                    let percent = 100.0 * share;
                    self.note(format!("{percent:.0}% of the time went on waiting for images: `facekiln pack` decodes them once"));
                }
            }
            Event::LeftOut(images) => self.bar.suspend(|| note_left_out(images)),
            Event::Verified(scores) => {
                scores
                    .iter()
                    .for_each(|score| self.note(format!("step {}  pairs {}", score.step, verified(score))));
            }
            Event::Epoch(Epoch { epoch, steps, loss, accuracy, .. }) => {
                let accuracy =
                    accuracy.map(|share| format!("  accuracy {:.1}%", 100.0 * share)).unwrap_or_default();
                let line =
                    format!("epoch {epoch}/{}  loss {loss:.4}{accuracy}  {}", self.epochs, self.pace(steps));
                self.note(line);
            }
            _ => {}
        }
    }

    pub fn note(&self, line: String) {
        self.last_line.set(Instant::now());
        self.bar.suspend(|| note(line));
    }

    fn pace(&self, taken: usize) -> String {
        let step_seconds = self.started.elapsed().as_secs_f64() / (taken - self.earlier) as f64;
        let left = FormattedDuration(Duration::from_secs_f64(step_seconds * (self.steps - taken) as f64));
        format!("{:.1} images/s  {left} left", self.batch as f64 / step_seconds)
    }
}

pub fn verified(Verified { set, accuracy, deviation, pairs, .. }: &Verified) -> String {
    format!("{:.2}% ± {:.2}% on {pairs} of {set:?}", 100.0 * accuracy, 100.0 * deviation)
}
