//! `facekiln validate`

use anyhow::{Result, anyhow};
use clap::Args;
use facekiln::tape::Precision;
use facekiln::validate::{self, Check};
use serde::Serialize;

use super::output::{note, print, print_json};
use super::{Failure, Global, announce};

#[derive(Args)]
pub struct Arguments {
    /// Run only the checks whose names contain this text
    #[arg(long, value_name = "PATTERN")]
    only: Option<String>,
}

#[derive(Serialize)]
struct Summary<'a> {
    device: String,
    precisions: &'a [Precision],
    passed: usize,
    failed: usize,
    checks: &'a [Check],
}

pub fn run(Arguments { only }: Arguments, global: &Global) -> Result<(), Failure> {
    let device = global.open_untuned(global.kernels)?;
    let precisions = match global.precision {
        Some(_) => &[device.precision(global.precision).map_err(Failure::Usage)?],
        None => device.precisions(),
    };
    announce(&device, precisions);

    // The last line is printed in the same way, and reports an output that cannot be written.
    let mut show = |check: &Check| if global.json { note(row(check)) } else { _ = print(row(check)) };
    let checks = validate::run(&device, global.precision, only.as_deref(), &mut show)?;
    let passed = checks.iter().filter(|check| check.passed()).count();
    let failed = checks.len() - passed;
    match global.json {
        true => {
            print_json(&Summary { device: device.to_string(), precisions, passed, failed, checks: &checks })?
        }
        false => print(format!("{passed} passed, {failed} failed"))?,
    }
    match failed {
        0 => Ok(()),
        _ => Err(anyhow!("{failed} of {} checks failed on {device}", checks.len()).into()),
    }
}

fn row(check: &Check) -> String {
    let Check { name, error, bound, detail } = check;
    let figures = format!("error {error:8.2e}  bound {:8.2e}  {name}", bound.abs());
    match check.passed() {
        true => format!("ok    {figures}"),
        false => detail.lines().fold(format!("FAIL  {figures}"), |row, line| row + "\n      " + line),
    }
}
