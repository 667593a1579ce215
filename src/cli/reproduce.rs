//! `facekiln reproduce`

use std::path::PathBuf;

use anyhow::Result;
use clap::Args;
use facekiln::reproduce::{Experiment, Findings, Options, Progress, Study};
use facekiln::train::Stopped;
use indicatif::{FormattedDuration, ProgressBar, ProgressFinish, ProgressStyle};
use serde::Serialize;

use super::output::{note, print, print_json};
use super::signals::Signals;
use super::{Failure, Global};

const TICKS_A_RUN: f64 = 1000.0;

#[derive(Args)]
pub struct Arguments {
    #[command(flatten)]
    options: Options,
    /// The folder for the report and the results; the same command goes on from what it holds
    #[arg(long, value_name = "DIR")]
    out: PathBuf,
}

#[derive(Serialize)]
struct Summary {
    #[serde(flatten)]
    findings: Findings,
    report: String,
    csv: String,
}

pub fn run(Arguments { options, out }: Arguments, global: &Global) -> Result<(), Failure> {
    let reading = options.reading().map_err(Failure::Usage)?;
    if options.experiment == Experiment::Cost && options.epochs.or(options.holdout).is_some() {
        note("ignoring --epochs and --holdout: cost times steps, and trains nothing");
    }
    let (device, precision) = global.open_device(global.precision, global.kernels, None)?;
    let study = Study::new(options, super::data::for_training(&reading)?)?;

    let signals = Signals::default();
    signals.catch()?;
    let style = ProgressStyle::with_template("{bar:20} {wide_msg}").map_err(anyhow::Error::from)?;
    let bar = ProgressBar::no_length().with_style(style).with_finish(ProgressFinish::AndClear);
    let findings = study.run(&device, precision, &out, &signals.stop, move |progress| show(&bar, progress));
    if findings.as_ref().is_err_and(|error| error.is::<Stopped>()) {
        note(format!("stopped: the same command goes on with {out:?}"));
        signals.obey();
    }
    let [report, csv] = [Study::REPORT, Study::RESULTS].map(|name| out.join(name).display().to_string());
    print_summary(&Summary { findings: findings?, report, csv }, global)?;
    signals.obey();
    Ok(())
}

/// A line a run, and in a terminal a bar below them.
fn show(bar: &ProgressBar, Progress { run, number, runs, done, left, outcome }: Progress) {
    let left = left.map(|left| format!("  {} left", FormattedDuration(left))).unwrap_or_default();
    bar.set_length((runs as f64 * TICKS_A_RUN) as u64);
    bar.set_position((((number - 1) as f64 + done) * TICKS_A_RUN) as u64);
    bar.set_message(format!("run {number}/{runs}{left}  {run}"));
    if let Some(outcome) = outcome {
        bar.suspend(|| note(format!("run {number}/{runs}  {run}: {outcome}{left}")));
    }
}

fn print_summary(summary: &Summary, global: &Global) -> Result<()> {
    if global.json {
        return print_json(summary);
    }
    for it in &summary.findings.claims {
        print(format!("{:<12}  {}: {}", it.verdict.name(), it.claim, it.figure()))?;
    }
    for departure in &summary.findings.departures {
        print(format!("{:<12}  {departure}", "measured with"))?;
    }
    print(format!("{:<12}  {:?}", "report", summary.report))
}
