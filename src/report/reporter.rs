//! Keeping a run's page, timings and events up to date while it trains.

use std::fs::File;
use std::io::Write;
use std::path::PathBuf;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};
use std::{mem, slice};

use anyhow::{Context, Result, ensure};

use super::run::{Face, Mistakes, Timing};
use super::tensorboard::Events;
use super::{Run, page};
use crate::data::Dataset;
use crate::files::whole_file;
use crate::page::{Picture, is_page};
use crate::tape::Loss;
use crate::train::run_folder::{MISNAMED, REPORT, TIMINGS};
use crate::train::{
    Event, Line, Misnamed, Outcome, RunFolder, Stopped, Trainer, Verified, json_lines, open_after,
};

/// The page waits at least this long, and this many times as long as it last took, however short an epoch is.
const LEAST_PAUSE: Duration = Duration::from_secs(2);
const WORK_PER_DRAWING: u32 = 200;
const MOST_FACES: usize = 24;

/// Nothing that goes wrong here stops a run: `warn` hears of the first failure of each file.
pub struct Reporter<'a> {
    folder: PathBuf,
    data: &'a Dataset,
    loss: Loss,
    batch: usize,
    steps: usize,
    held_out: usize,
    warn: &'a dyn Fn(String),
    run: Run,
    /// `None` once it has failed.
    events: Option<Events>,
    timings: Option<File>,
    /// The thread that is writing the page, so that training does not wait for the disk.
    writing: Option<JoinHandle<Result<()>>>,
    has_page_failed: bool,
    /// Of the epoch that is under way.
    timing: Timing,
    epoch_started: Instant,
    /// Those of the last epoch, until they are drawn.
    misnamed: Option<Vec<Misnamed>>,
    drawing_due: Instant,
}

impl<'a> Reporter<'a> {
    /// Draws the run so far, so it comes after [`RunFolder::metrics`] has cut that back to the trainer's step.
    pub fn open(
        folder: &RunFolder,
        trainer: &Trainer,
        data: &'a Dataset,
        loss: Loss,
        warn: &'a dyn Fn(String),
    ) -> Self {
        let (folder, started) = (folder.path().to_owned(), Instant::now());
        let path = folder.join(TIMINGS);
        let timings = open_after(&path, trainer.taken()).map(|(file, _)| file);
        let mut run = tolerate(Run::read(&folder), "the earlier curves", warn).unwrap_or_default();
        run.name = folder
            .canonicalize()
            .ok()
            .and_then(|it| Some(it.file_name()?.display().to_string()))
            .unwrap_or(run.name);
        let mut reporter = Self {
            events: tolerate(Events::create(&folder, trainer.taken()), "events for TensorBoard", warn),
            timings: tolerate(timings, "timings", warn),
            folder,
            data,
            loss,
            batch: trainer.step_images(),
            steps: trainer.steps(),
            held_out: trainer.split().holdout.len(),
            warn,
            run,
            writing: None,
            has_page_failed: false,
            timing: Timing::default(),
            epoch_started: started,
            misnamed: None,
            drawing_due: started,
        };
        reporter.draw_if_due();
        reporter.timing.reporting = started.elapsed().as_secs_f64();
        reporter
    }

    pub fn record(&mut self, event: Event) {
        let started = Instant::now();
        for line in Line::all_of(event, self.loss) {
            self.run.add(&line);
            self.events.iter_mut().for_each(|events| add_line(events, &line));
        }
        match event {
            Event::Steps(_) | Event::LeftOut(_) | Event::Verified(_) => {}
            Event::Review(review) => {
                self.misnamed = (self.held_out > 0).then(|| review.misnamed.to_vec());
                self.timing.images = review.steps * self.batch;
                self.timing.stepping = review.stepping.as_secs_f64();
                self.timing.waiting = review.waiting.as_secs_f64();
                // They belong to the epoch that the next event ends.
                return;
            }
            Event::Epoch(_) => self.end_epoch(started),
        }
        let flushed = |mut events: Events| events.flush().map(|()| events);
        self.events =
            self.events.take().and_then(|it| tolerate(flushed(it), "events for TensorBoard", self.warn));
        self.draw_if_due();
        self.timing.reporting += started.elapsed().as_secs_f64();
    }

    /// Draws the page for the last time, with how the run ended.
    pub fn close(mut self, ending: &Result<Outcome>) {
        self.draw(match ending {
            Ok(_) => "finished".into(),
            Err(error) if error.is::<Stopped>() => format!("{error} of {}", self.steps),
            Err(error) => format!("failed: {error:#}"),
        });
        if let Some(mistakes) = &self.run.mistakes {
            let path = self.folder.join(MISNAMED);
            let saved = json_lines([mistakes]).and_then(|line| whole_file::replace(&path, &line));
            tolerate(saved, "the misnamed faces", self.warn);
        }
        self.wait_for_the_page();
    }

    fn end_epoch(&mut self, now: Instant) {
        let seconds = (now - mem::replace(&mut self.epoch_started, now)).as_secs_f64();
        let timing =
            Timing { epoch: self.run.epochs, steps: self.run.steps, seconds, ..mem::take(&mut self.timing) };
        self.run.add_timing(timing);
        if let Some(events) = &mut self.events {
            let (speed, waiting) = (timing.images_per_second() as f32, timing.share_waiting() as f32);
            events.add(
                timing.steps,
                &[("speed/images_per_second", Some(speed)), ("speed/wait_for_input", Some(waiting))],
            );
        }
        let append = |mut file: File| {
            let written = file.write_all(&json_lines([timing])?);
            written.map(|()| file).with_context(|| format!("cannot write {:?}", self.folder.join(TIMINGS)))
        };
        self.timings = self.timings.take().and_then(|file| tolerate(append(file), "timings", self.warn));
    }

    fn draw_if_due(&mut self) {
        let started = Instant::now();
        if started >= self.drawing_due && self.writing.as_ref().is_none_or(JoinHandle::is_finished) {
            self.draw(format!("training, at step {} of {}", self.run.steps, self.steps));
            self.drawing_due = Instant::now() + LEAST_PAUSE.max(WORK_PER_DRAWING * started.elapsed());
        }
    }

    fn draw(&mut self, state: String) {
        self.run.state = state;
        if let Some(misnamed) = self.misnamed.take() {
            self.run.mistakes = Some(self.mistakes(&misnamed));
        }
        let (path, page) = (self.folder.join(REPORT), page(slice::from_ref(&self.run)));
        self.wait_for_the_page();
        self.writing = Some(thread::spawn(move || {
            ensure!(is_page(&path) || !path.exists(), "{path:?} is someone else's file");
            whole_file::replace(&path, page.as_bytes())
        }));
    }

    /// A page that has failed is tried again, since a disk may be full only for a while.
    fn wait_for_the_page(&mut self) {
        let written = self.writing.take().and_then(|thread| thread.join().ok());
        if let Some(written) = written.filter(|_| !self.has_page_failed) {
            self.has_page_failed = tolerate(written, "a new report", self.warn).is_none();
        }
    }

    fn mistakes(&self, misnamed: &[Misnamed]) -> Mistakes {
        let Dataset { classes, labels, origins, framing, .. } = self.data;
        let face = |&Misnamed { image, named }: &Misnamed| {
            Some(Face {
                name: origins[image].name.clone(),
                person: classes[labels[image]].clone(),
                named: classes[named].clone(),
                jpeg: Picture::new(&self.data.image(image).ok()?, framing.stored).ok()?,
            })
        };
        let shown = misnamed.len().min(MOST_FACES);
        Mistakes {
            epoch: self.run.epochs,
            steps: self.run.epoch_ended,
            misnamed: misnamed.len(),
            held_out: self.held_out,
            faces: (0..shown).filter_map(|place| face(&misnamed[place * misnamed.len() / shown])).collect(),
        }
    }
}

fn tolerate<T>(result: Result<T>, what: &str, warn: &dyn Fn(String)) -> Option<T> {
    result.inspect_err(|error| warn(format!("warning: going on without {what}: {error:#}"))).ok()
}

fn add_line(events: &mut Events, line: &Line) {
    let narrow = |value: Option<f64>| value.map(|value| value as f32);
    match *line {
        Line::Step { step, loss, softmax, center, triplet, penalty, lr, .. } => events.add(
            step,
            &[
                ("train/loss", Some(loss)),
                ("train/softmax", softmax),
                ("train/center", center),
                ("train/triplet", triplet),
                ("train/penalty", penalty),
                ("train/lr", narrow(Some(lr))),
            ],
        ),
        Line::Verify(Verified { step, ref set, accuracy, .. }) => {
            events.add(step, &[(&format!("verify/{set}"), Some(accuracy as f32))]);
        }
        Line::Epoch { steps, loss, accuracy, holdout_loss, .. } => events.add(
            steps,
            &[
                ("train/epoch_loss", narrow(Some(loss))),
                ("holdout/accuracy", narrow(accuracy)),
                ("holdout/loss", narrow(holdout_loss)),
            ],
        ),
    }
}
