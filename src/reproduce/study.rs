//! An experiment on one set: which runs it takes, in what order, and how far it has come.

use std::collections::HashSet;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use super::folder::{self, Folder, Terms};
use super::interval::mean;
use super::record::Key;
use super::table::{self, Arm, Table};
use super::trial::{self, Trial};
use super::{Findings, Measure, Options, report, sheets};
use crate::backend::Device;
use crate::data::{Dataset, Manifest, Split};
use crate::tape::Precision;
use crate::train::Stopped;

/// One seed chooses the rates for every so many that are reported.
const REPORTED_PER_TUNING_SEED: u32 = 3;

pub struct Study {
    pub(super) options: Options,
    pub(super) table: Table,
    pub(super) data: Dataset,
    /// Where the set brings its own split, rates are chosen within its training side.
    for_tuning: Option<Dataset>,
    /// The people and images of the set before a subset was taken.
    pub(super) whole: [usize; 2],
    /// That of seed 0. All have the same size, unless the set holds copies.
    pub(super) split: Split,
    pub(super) holdout: usize,
    pub(super) epochs: Option<u32>,
}

#[derive(Clone, Copy, Debug)]
pub struct Progress<'a> {
    /// The arm and seed of the run that is under way.
    pub run: &'a str,
    /// Counted from 1, with the runs that the folder already had.
    pub number: usize,
    /// It falls if an arm's best rate turns out to be one that another arm runs at.
    pub runs: usize,
    /// The share of this run that is done.
    pub done: f64,
    /// For the whole study.
    pub left: Option<Duration>,
    /// How the run came out, once it has.
    pub outcome: Option<&'a str>,
}

struct Planned {
    name: String,
    key: Key,
    is_tuning: bool,
}

impl Planned {
    /// Relative to the other runs of its study.
    fn work(&self) -> f64 {
        let augment = table::parse(&self.key.flags).ok().and_then(|flags| flags.augment);
        if augment.is_some_and(|it| it.noise) { 3.0 } else { 1.0 }
    }
}

impl Study {
    /// The names of the page and of the table of all runs, in the study's folder.
    pub const REPORT: &str = folder::REPORT;
    pub const RESULTS: &str = folder::RESULTS;

    /// `data` is what [`Options::reading`] reads.
    pub fn new(options: Options, data: Dataset) -> Result<Self> {
        ensure!(
            data.framing == options.reading()?.framing(),
            "the set is not framed as the experiment needs"
        );
        let (table, whole) = (options.experiment.table(), [data.classes.len(), data.labels.len()]);
        let data = options.subset(data);
        ensure!(
            data.classes.len() >= 2,
            "an experiment needs at least two people, and found only {:?}",
            data.classes
        );
        let mut counts: Vec<usize> = data.by_person(0..data.labels.len()).iter().map(Vec::len).collect();
        counts.sort();
        let usual = (counts[counts.len() / 2] as f64 * table.held_out).round_ties_even().max(1.0) as usize;
        let holdout = options.holdout.map_or(usual, |it| it as usize);
        let split = Split::new(&data, holdout, 0);
        let epochs = table.epochs.map(|usual| options.epochs.unwrap_or(usual));
        ensure!(
            epochs.is_none() || !split.holdout.is_empty(),
            "nobody has more than {holdout} different images, so none can be held out"
        );
        let tunes = table.arms.iter().any(|arm| !arm.rates.is_empty());
        let for_tuning = (tunes && data.has_own_split()).then(|| {
            let mut side = data.clone();
            side.retain(&data.origins.iter().map(|origin| !origin.held_out).collect::<Vec<_>>());
            side
        });
        ensure!(
            for_tuning.iter().all(|side| !Split::new(side, holdout, 0).holdout.is_empty()),
            "nobody has more than {holdout} different training images, so none can be held out to choose rates"
        );
        Ok(Self { options, table, data, for_tuning, whole, split, holdout, epochs })
    }

    /// Takes the runs that `out` still lacks, and brings its report and tables up to date after each. Once `stop`
    /// is set it saves, and fails with [`Stopped`].
    pub fn run(
        &self,
        device: &Device,
        precision: Precision,
        out: &Path,
        stop: &AtomicBool,
        mut progress: impl FnMut(Progress),
    ) -> Result<Findings> {
        let tuning_seeds = self.options.seeds.div_ceil(REPORTED_PER_TUNING_SEED);
        let mut folder = Folder::open(out, self.terms(device, precision), tuning_seeds)?;
        let has_clock = self.epochs.is_none() && trial::has_clock(device, &self.data)?;
        let (started, mut worked) = (Instant::now(), 0.0);
        loop {
            let (done, pending): (Vec<_>, Vec<_>) =
                self.plan(&folder).into_iter().partition(|it| folder.run(&it.key).is_some());
            let findings = Findings::new(self, &folder, precision, pending.len());
            sheets::write(self, &findings, &folder)?;
            report::write(self, &findings, &folder)?;
            let Some(next) = pending.first() else { return Ok(findings) };
            ensure!(!stop.load(Ordering::Relaxed), Stopped { step: 0 });

            let work = next.work();
            let (ahead, mut before) = (pending.iter().map(Planned::work).sum::<f64>(), None);
            let mut tell = |share: f64, outcome: Option<&str>| {
                worked += work * (share - before.replace(share).unwrap_or(share));
                let seconds = started.elapsed().as_secs_f64() / worked * (ahead - work * share);
                let (number, runs) = (done.len() + 1, done.len() + pending.len());
                let left = Duration::try_from_secs_f64(seconds).ok();
                progress(Progress { run: &next.name, number, runs, done: share, left, outcome });
            };
            let data = self.for_tuning.as_ref().filter(|_| next.is_tuning).unwrap_or(&self.data);
            let trial = Trial::new(&next.key, device, precision, data)?;
            let record = if self.epochs.is_some() {
                trial.train(&folder, stop, |share| tell(share, None))?
            } else {
                tell(0.0, None);
                trial.time(has_clock)?
            };
            let measure = self.table.columns[0];
            let outcome = match record.diverged {
                Some(step) => format!("diverged by step {step}"),
                None => format!("{} {}", measure.describe().0, measure.show_run(&record)),
            };
            folder.add(next.key.clone(), record)?;
            tell(1.0, Some(&outcome));
        }
    }

    /// The seeds are left out, since more of them only add runs.
    fn terms(&self, device: &Device, precision: Precision) -> Terms {
        let names = Manifest::new(&self.data, &Split::new(&self.data, 0, 0)).digest();
        // Other landmarks give other pixels from the same files.
        let checksum = xxh3_64_with_seed(&self.data.pixels, xxh3_64(names.as_bytes()));
        let [people, count] = [self.data.classes.len(), self.data.labels.len()];
        let mut terms = vec![
            ("the experiment", self.options.experiment.to_string()),
            ("the data", format!("{count} images of {people} people with checksum {checksum:016x}")),
            ("--input", self.data.framing.input.to_string()),
            ("--precision", precision.to_string()),
        ];
        match self.epochs {
            Some(epochs) => {
                terms.extend([("--epochs", epochs.to_string()), ("--holdout", self.holdout.to_string())])
            }
            None => terms.push(("the device", timed_device(device))),
        }
        terms.into_iter().map(|(name, value)| (name.into(), value)).collect()
    }

    /// The runs that choose rates, and then seed after seed, so that a study that is cut short has whole pairs.
    fn plan(&self, folder: &Folder) -> Vec<Planned> {
        let mut plan = Vec::new();
        for arm in &self.table.arms {
            for (rate, seed) in
                arm.rates.iter().flat_map(|rate| folder.tuning_seeds().map(move |seed| (rate, seed)))
            {
                plan.push(Planned {
                    name: format!("{}, trying {rate}, seed {seed}", arm.name),
                    key: self.key(arm, Some(rate), seed),
                    is_tuning: true,
                });
            }
        }
        let rates: Vec<_> = self
            .table
            .arms
            .iter()
            .map(|arm| self.best_rate(arm, folder).or(arm.rates.first().copied()))
            .collect();
        for seed in 0..self.options.seeds {
            for (arm, &rate) in self.table.arms.iter().zip(&rates) {
                plan.push(Planned {
                    name: format!("{}, seed {seed}", arm.name),
                    key: self.key(arm, rate, seed),
                    is_tuning: false,
                });
            }
        }
        let mut seen = HashSet::new();
        plan.retain(|run| seen.insert(run.key.clone()));
        plan
    }

    /// Of a misnamed image, its person, and the one it was taken for.
    pub(super) fn names(&self, (image, named): (usize, usize)) -> Option<[&str; 3]> {
        let Dataset { origins, classes, labels, .. } = &self.data;
        Some([&origins.get(image)?.name, &classes[labels[image]], classes.get(named)?])
    }

    pub(super) fn key(&self, arm: &Arm, rate: Option<&str>, seed: u32) -> Key {
        let length = self.epochs.map(|epochs| format!("--epochs {epochs} --holdout {}", self.holdout));
        let [length, rate] = [length, rate.map(|rate| format!("--lr {rate}"))].map(Option::unwrap_or_default);
        let own = format!("{} {length} {rate} --seed {seed}", self.options.input_flag());
        Key { flags: table::merge(&[&self.table.shared, &arm.flags, &own]), build: arm.build }
    }

    /// The mean accuracy and held-out loss at `rate` over the tuning seeds, once those are done.
    pub(super) fn tried(&self, arm: &Arm, rate: &str, folder: &Folder) -> Option<(f64, f64)> {
        let runs = folder.tuning_seeds().map(|seed| folder.run(&self.key(arm, Some(rate), seed)));
        let runs: Vec<_> = runs.collect::<Option<_>>()?;
        let over = |measure: Measure| mean(runs.iter().map(|run| measure.of(run).unwrap_or(f64::INFINITY)));
        over(Measure::Accuracy).zip(over(Measure::HoldoutLoss))
    }

    /// The most accurate of the arm's rates, and of those the one with the lowest held-out loss.
    pub(super) fn best_rate(&self, arm: &Arm, folder: &Folder) -> Option<&'static str> {
        let tried = arm.rates.iter().map(|&rate| Some((rate, self.tried(arm, rate, folder)?)));
        // As f32, means of the same counts in another order tie.
        let best = tried
            .collect::<Option<Vec<_>>>()?
            .into_iter()
            .min_by(|(_, a), (_, b)| (b.0 as f32).total_cmp(&(a.0 as f32)).then(a.1.total_cmp(&b.1)));
        best.map(|(rate, _)| rate)
    }
}

/// Times compare only on one device, and on the CPU only with as many threads.
fn timed_device(device: &Device) -> String {
    match device.is_cpu() {
        true => format!("{device} with --threads {}", rayon::current_num_threads()),
        false => device.to_string(),
    }
}
