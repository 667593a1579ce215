//! One run of an arm: the ordinary trainer or profiler, and a record of what it reports.

use std::cell::RefCell;
use std::fs;
use std::mem;
use std::sync::atomic::AtomicBool;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::folder::{CHECKPOINT, Folder};
use super::plane;
use super::record::{Key, Point, Record, Times};
use super::table::{self, Build};
use crate::backend::{Device, Untimed};
use crate::data::Dataset;
use crate::models::Model;
use crate::tape::{Network, Precision, Role, Weights};
use crate::train::{
    Checkpoint, Diverged, Epoch, Event, Probe, Recipe, Review, RunIdentity, Saving, Settings, Trainer,
    TrainingState, profile,
};

pub struct Trial<'a> {
    device: &'a Device,
    data: &'a Dataset,
    settings: Settings,
    network: Network,
    log: Log,
}

/// A record in the making. A checkpoint holds it as its run's settings, so that the two are saved as one.
#[derive(Clone, Serialize, Deserialize)]
struct Log {
    key: Key,
    record: Record,
    steps: usize,
    /// The sum of the softmax term over this epoch's steps, and their number.
    softmax: (f64, f64),
}

impl<'a> Trial<'a> {
    pub fn new(key: &Key, device: &'a Device, precision: Precision, data: &'a Dataset) -> Result<Self> {
        let mut settings = table::settings(&key.flags)?;
        settings.recipe.precision = Some(precision);
        let network = match key.build {
            Build::Plane => plane::network(data.framing.input, data.classes.len(), settings.dropout)?,
            Build::AsFlagged | Build::DampedStart => settings.network(data.classes.len())?,
        };
        let trained = network.parameters().iter().filter(|parameter| parameter.role != Role::Statistic);
        let parameters = trained.map(|parameter| parameter.elements()).sum();
        let record = Record { device: device.to_string(), parameters, ..Record::default() };
        let log = Log { key: key.clone(), record, steps: 0, softmax: (0.0, 0.0) };
        Ok(Self { device, data, settings, network, log })
    }

    pub fn time(self, has_clock: bool) -> Result<Record> {
        if !has_clock {
            return Ok(self.log.record);
        }
        let timing = profile(self.device, &self.network, self.data, &self.settings.recipe, Probe::default())?;
        let backward = [timing.backward_ms, timing.update_ms].into_iter().flatten().sum();
        let [forward, backward, step] =
            [timing.forward_ms, backward, timing.step_ms].map(|ms| ms / timing.batch_size as f64);
        Ok(Record { times: Some(Times { forward, backward, step, watts: timing.watts }), ..self.log.record })
    }

    /// `progress` gets the share of the steps that is done, first before any step is taken.
    pub fn train(self, folder: &Folder, stop: &AtomicBool, mut progress: impl FnMut(f64)) -> Result<Record> {
        let mut trainer = Trainer::new(self.device, &self.network, self.data, &self.settings.recipe)?;
        let log = match self.saved(folder) {
            Some((log, state)) => trainer.restore(state).map(|()| log)?,
            None if self.log.key.build == Build::DampedStart => {
                trainer.start_from(&self.damped_start()?).map(|()| self.log.clone())?
            }
            None => self.log.clone(),
        };
        let (steps, epochs, log) = (trainer.steps() as f64, trainer.epochs(), RefCell::new(log));
        let held_out: Vec<usize> =
            trainer.split().holdout.iter().map(|&image| self.data.labels[image]).collect();
        progress(trainer.taken() as f64 / steps);
        let report = |event: Event| {
            let mut log = log.borrow_mut();
            log.note(event, &held_out);
            progress(log.steps as f64 / steps);
            Ok(())
        };
        let save = |state, _| {
            let run =
                RunIdentity { settings: serde_json::to_string(&*log.borrow())?, ..RunIdentity::default() };
            folder.write(CHECKPOINT, Checkpoint { run, state }.to_bytes()?)
        };
        let outcome =
            trainer.run_saving(Saving { every: None, period: Saving::USUAL_PERIOD, stop }, report, save);
        let log = log.into_inner();
        match outcome {
            Err(error) if Diverged::explains(&error) => Ok(log.diverged(epochs, self.data.classes.len())),
            outcome => outcome.map(|_| log.record),
        }
    }

    /// A checkpoint that is damaged or another run's costs only time, since the run then starts again.
    fn saved(&self, folder: &Folder) -> Option<(Log, TrainingState)> {
        let Checkpoint { run, state } =
            Checkpoint::from_bytes(&fs::read(folder.path(CHECKPOINT)).ok()?).ok()?;
        let log: Log = serde_json::from_str(&run.settings).ok()?;
        (log.key == self.log.key).then_some((log, state))
    }

    fn damped_start(&self) -> Result<Weights> {
        let (mut plain, seed) = (self.settings.architecture, self.settings.recipe.seed);
        plain.model = Model::Lightcnn29;
        let plain = plain.network(self.data.classes.len(), self.settings.dropout)?;
        let mut weights = self.network.starting_weights(seed);
        for (shared, values) in plain.parameters().iter().zip(plain.starting_weights(seed)) {
            if let Some(index) = self.network.parameters().iter().position(|own| own.name == shared.name) {
                weights[index] = values;
            }
        }
        Ok(weights)
    }
}

/// Asks with a small network, since the simulator would take minutes over a step of a real one.
pub fn has_clock(device: &Device, data: &Dataset) -> Result<bool> {
    if device.is_cpu() {
        return Ok(true);
    }
    let network = plane::network(data.framing.input, data.classes.len(), 0.0)?;
    match profile(
        &device.untuned(),
        &network,
        data,
        &Recipe { batch: 2, ..Recipe::default() },
        Probe::default(),
    ) {
        Err(error) if error.is::<Untimed>() => Ok(false),
        timed => timed.map(|_| true),
    }
}

impl Log {
    /// `held_out` has the class of each held-out image.
    fn note(&mut self, event: Event, held_out: &[usize]) {
        match event {
            Event::Steps(steps) => {
                for step in steps {
                    self.steps = step.step;
                    self.softmax = (self.softmax.0 + f64::from(step.terms.softmax), self.softmax.1 + 1.0);
                }
            }
            Event::LeftOut(_) | Event::Verified(_) => {}
            Event::Review(Review { misnamed, embeddings, .. }) => {
                self.record.misnamed = misnamed.iter().map(|it| (it.image, it.named)).collect();
                if self.key.build == Build::Plane {
                    self.record.plane =
                        held_out.iter().copied().zip(embeddings.as_chunks().0.iter().copied()).collect();
                }
            }
            Event::Epoch(Epoch { loss, accuracy, holdout_loss, .. }) => {
                let (sum, steps) = mem::take(&mut self.softmax);
                let softmax = holdout_loss.map(|_| sum / steps);
                self.record.epochs.push(Point { loss: Some(loss), softmax, holdout_loss, accuracy });
            }
        }
    }

    /// Such a run leaves no model, so it can only guess.
    fn diverged(self, epochs: usize, classes: usize) -> Record {
        let Record { epochs: mut points, device, parameters, .. } = self.record;
        points.truncate(epochs - 1);
        points.resize(epochs, Point { accuracy: Some(1.0 / classes as f64), ..Point::default() });
        Record { device, parameters, epochs: points, diverged: Some(self.steps + 1), ..Record::default() }
    }
}

#[cfg(test)]
mod tests {
    use super::super::Measure;
    use super::super::folder::Terms;
    use super::*;
    use crate::backend::DeviceChoice;

    fn with_trial<T>(flags: &str, build: Build, work: impl FnOnce(Trial) -> T) -> T {
        let key = Key { flags: format!("--model=lmrn --input=16x16x1 {flags}"), build };
        let data = table::settings(&key.flags).unwrap().dataset().unwrap();
        work(Trial::new(&key, &Device::open(DeviceChoice::Cpu).unwrap(), Precision::F32, &data).unwrap())
    }

    #[test]
    fn a_run_that_diverges_is_recorded_as_guessing() {
        let out = tempfile::tempdir().unwrap();
        let folder = Folder::open(out.path(), Terms::new(), 1).unwrap();
        let train = |trial: Trial| trial.train(&folder, &AtomicBool::new(false), |_| {}).unwrap();
        let record = with_trial("--epochs=3 --lr=1000", Build::AsFlagged, train);
        assert_eq!((record.diverged, record.epochs.len()), (Some(2), 3));
        assert_eq!([Measure::MeanAccuracy, Measure::Loss].map(|it| it.of(&record)), [Some(1.0 / 16.0), None]);
    }

    #[test]
    fn the_damped_start_is_that_of_lightcnn29() {
        let damped = with_trial("--levels=1", Build::DampedStart, |trial| trial.damped_start().unwrap());
        let plain = table::settings("--model=lightcnn29 --input=16x16x1").unwrap().network(16).unwrap();
        assert!(damped == plain.starting_weights(0));
    }
}
