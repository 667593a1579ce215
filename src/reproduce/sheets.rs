//! A study's CSV files. Accuracies are fractions.

use anyhow::Result;

use super::folder::{CLAIMS, Folder, MISNAMED, RESULTS};
use super::record::Record;
use super::{Findings, Judgement, Measure, Study};
use crate::page::csv::{self, Cell};

const BY_EPOCH: [Measure; 4] = [Measure::Loss, Measure::Softmax, Measure::HoldoutLoss, Measure::Accuracy];

pub fn write(study: &Study, findings: &Findings, folder: &Folder) -> Result<()> {
    let headings =
        ["claim", "paper", "measure", "arm", "baseline", "seeds", "mean", "low", "high", "verdict", "reason"];
    folder.write(CLAIMS, csv::file(&headings, findings.claims.iter().map(claim))?)?;
    if study.epochs.is_none() {
        let times = |run: &Record| vec![study.table.columns.iter().map(|it| it.of(run).into()).collect()];
        let headings: Vec<String> = study.table.columns.iter().map(|it| it.key()).collect();
        return folder.write(RESULTS, by_run(findings, headings, times)?);
    }

    let epochs = |run: &Record| {
        let row = |(epoch, point): (usize, _)| {
            let values = BY_EPOCH.map(|it| it.at(point).into());
            [epoch.into()].into_iter().chain(values).chain([run.diverged.into()]).collect()
        };
        (1..).zip(&run.epochs).map(row).collect()
    };
    let headings = [vec!["epoch".into()], BY_EPOCH.map(Measure::key).into(), vec!["diverged_by_step".into()]];
    folder.write(RESULTS, by_run(findings, headings.concat(), epochs)?)?;

    let misnamed = |run: &Record| {
        let names = run.misnamed.iter().filter_map(|&pair| study.names(pair));
        names.map(|names| names.map(Cell::from).into()).collect()
    };
    folder.write(MISNAMED, by_run(findings, ["image", "person", "named"].map(String::from).into(), misnamed)?)
}

/// The rows of each reported run, behind its arm and seed.
fn by_run(
    findings: &Findings,
    headings: Vec<String>,
    rows: impl Fn(&Record) -> Vec<Vec<Cell>>,
) -> Result<Vec<u8>> {
    let mut all = Vec::new();
    for arm in &findings.arms {
        for (seed, run) in arm.runs.iter().enumerate() {
            all.extend(
                rows(run).into_iter().map(|row| [vec![arm.name.as_str().into(), seed.into()], row].concat()),
            );
        }
    }
    csv::file(&[vec!["arm".into(), "seed".into()], headings].concat(), all)
}

fn claim(it: &Judgement) -> Vec<Cell> {
    let bound = |side: usize| it.ours.and_then(|ours| Some(ours.interval?[side])).into();
    vec![
        it.claim.as_str().into(),
        it.paper.into(),
        it.measure.key().into(),
        it.arm.as_str().into(),
        it.baseline.as_deref().into(),
        it.ours.map(|ours| ours.seeds).into(),
        it.ours.map(|ours| ours.mean).into(),
        bound(0),
        bound(1),
        it.verdict.name().into(),
        it.reason.into(),
    ]
}
