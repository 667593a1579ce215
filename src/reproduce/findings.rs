//! What a study's runs come to so far.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;

use super::claim::Claim;
use super::folder::Folder;
use super::record::Record;
use super::table::{Arm, merge, parse, settings};
use super::{Estimate, Experiment, Judgement, Measure, Study, Verdict};
use crate::data::Sampler;
use crate::tape::Precision;

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Findings {
    pub experiment: Experiment,
    /// All that took part, with commas between.
    pub device: String,
    pub precision: Precision,
    pub seeds: u32,
    /// `None` where steps are timed, and nothing is trained.
    pub epochs: Option<u32>,
    pub classes: usize,
    pub train_images: usize,
    pub holdout_images: usize,
    /// How the study differs from the paper's, besides its set.
    pub departures: Vec<String>,
    pub runs_left: usize,
    pub arms: Vec<ArmFindings>,
    pub claims: Vec<Judgement>,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct ArmFindings {
    pub name: String,
    /// Those of its first seed, as `train` takes them.
    pub flags: String,
    /// What the flags do not say of its network.
    pub network: Option<&'static str>,
    /// If it picks its own, and has done so.
    pub best_rate: Option<&'static str>,
    /// How many of its runs did.
    pub diverged: usize,
    /// `None` if any run lacks it.
    pub measures: BTreeMap<Measure, Option<Estimate>>,
    /// From seed 0, as far as they are done.
    #[serde(skip)]
    pub(super) runs: Vec<Record>,
}

impl Findings {
    pub(super) fn new(study: &Study, folder: &Folder, precision: Precision, runs_left: usize) -> Self {
        let arms: Vec<_> = study.table.arms.iter().map(|arm| ArmFindings::new(study, arm, folder)).collect();
        let devices: BTreeSet<&str> = arms.iter().flat_map(|arm| &arm.runs).map(|run| &*run.device).collect();
        let mut claims = Vec::<Judgement>::new();
        for claim in &study.table.claims {
            let mut found = judge(claim, &arms, study.split.holdout.len());
            if found.ours.is_some()
                && claim.premise.is_some_and(|it| claims[it].verdict != Verdict::Supported)
            {
                (found.verdict, found.reason) =
                    (Verdict::NotResolved, "the claim that it builds on is not supported");
            }
            claims.push(found);
        }
        Self {
            experiment: study.options.experiment,
            device: Vec::from_iter(devices).join(", "),
            precision,
            seeds: study.options.seeds,
            epochs: study.epochs,
            classes: study.data.classes.len(),
            train_images: study.split.train.len(),
            holdout_images: study.split.holdout.len(),
            departures: departures(study),
            runs_left,
            claims,
            arms,
        }
    }
}

impl ArmFindings {
    fn new(study: &Study, arm: &Arm, folder: &Folder) -> Self {
        let best_rate = study.best_rate(arm, folder);
        let seeds = if best_rate.is_some() || arm.rates.is_empty() { study.options.seeds } else { 0 };
        let runs: Vec<Record> =
            (0..seeds).map_while(|seed| folder.run(&study.key(arm, best_rate, seed)).cloned()).collect();
        let estimate = |measure: Measure| {
            Estimate::of(&runs.iter().map(|run| measure.of(run)).collect::<Option<Vec<_>>>()?)
        };
        Self {
            name: arm.name.clone(),
            flags: study.key(arm, best_rate, 0).flags,
            network: arm.build.describe(),
            best_rate,
            diverged: runs.iter().filter(|run| run.diverged.is_some()).count(),
            measures: study.table.columns.iter().map(|&measure| (measure, estimate(measure))).collect(),
            runs,
        }
    }
}

fn judge(claim: &Claim, arms: &[ArmFindings], held_out: usize) -> Judgement {
    let find = |name: &String| arms.iter().find(|arm| arm.name == *name);
    let (arm, baseline) = (find(&claim.arm), claim.baseline.as_ref().and_then(find));
    let values = arm.iter().flat_map(|arm| &arm.runs).map(|run| claim.measure.of(run));
    let differences: Vec<Option<f64>> = match baseline {
        Some(baseline) => {
            values.zip(&baseline.runs).map(|(own, other)| Some(own? - claim.measure.of(other)?)).collect()
        }
        None => values.collect(),
    };
    claim.judge(&differences, [arm, baseline].into_iter().flatten().any(|arm| arm.diverged > 0), held_out)
}

fn departures(Study { options, table, data, whole, epochs, split, .. }: &Study) -> Vec<String> {
    let [people, images] = [data.classes.len(), data.labels.len()];
    let input = data.framing.input;
    let usual_input = parse(&merge(&[&table.shared])).ok().and_then(|flags| flags.step.input);
    let shrunk = table.arms.iter().find_map(|arm| {
        let recipe = settings(&merge(&[&table.shared, &arm.flags])).ok()?.recipe;
        let batch = Sampler::new(data, &split.train, recipe.augment, recipe.batch, 0).ok()?.batch();
        (batch < recipe.batch && epochs.is_some())
            .then(|| format!("batches that shrink to {batch}, since the set is so small"))
    });
    let departures = [
        options.data.is_none().then(|| "generated faces, which say nothing about real ones".into()),
        (images < whole[1]).then(|| {
            format!("a subset: {images} images of {people} people, from {} of {}", whole[1], whole[0])
        }),
        usual_input
            .filter(|&usual| usual != input)
            .map(|usual| format!("an input of {input} in place of {usual}")),
        epochs
            .zip(table.epochs)
            .filter(|(ours, usual)| ours != usual)
            .map(|(ours, usual)| format!("a length of {ours} in place of {usual} epochs")),
        shrunk,
    ];
    departures.into_iter().flatten().collect()
}
