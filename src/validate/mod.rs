//! Checks every kernel of a device, and a whole step of each model, against the reference.

mod batches;
mod chains;
mod convolutions;
mod finding;
mod heads;
mod inputs;
mod layers;
mod losses;
mod optimizers;
mod rounding;
mod steps;
#[cfg(test)]
mod tests;
mod trial;
mod winograd;

use anyhow::{Context, Result, ensure};
use serde::Serialize;

use crate::backend::Device;
use crate::tape::{Job, Objective, Optimizer, OptimizerKind, Placement, Precision, Share};
use finding::Finding;

/// One comparison. Where each element has a bound of its own, these are the figures of the element that came
/// closest to its bound or went furthest past it.
#[derive(Clone, Debug, Serialize)]
pub struct Check {
    /// `precision/family/case/aspect`.
    pub name: String,
    pub error: f64,
    pub bound: f64,
    /// Where the error lies. For a failure, a line on each tensor that is wrong.
    pub detail: String,
}

impl Check {
    pub fn passed(&self) -> bool {
        finding::within(self.error, self.bound)
    }
}

/// Runs the checks whose names contain `only`, in one precision or in all that the device has, and calls
/// `report` as each ends. A check that fails is a result. An error means that one could not be run.
pub fn run(
    device: &Device,
    precision: Option<Precision>,
    only: Option<&str>,
    report: &mut dyn FnMut(&Check),
) -> Result<Vec<Check>> {
    let device = &device.untuned();
    let precisions = match precision {
        Some(_) => vec![device.precision(precision)?],
        None => device.precisions().to_vec(),
    };
    let only = only.unwrap_or_default();
    let mut checks = Vec::new();
    for precision in precisions {
        let mut suite = Suite { bench: Bench { device, precision }, only, report, checks: &mut checks };
        convolutions::check(&mut suite)?;
        layers::check(&mut suite)?;
        chains::check(&mut suite)?;
        heads::check(&mut suite)?;
        losses::check(&mut suite)?;
        optimizers::check(&mut suite)?;
        batches::check(&mut suite)?;
        steps::check(&mut suite)?;
    }
    ensure!(
        !checks.is_empty(),
        "no check has {only:?} in its name: try conv, linear, stem, chain, norm, pool, head, loss, optimizer or step"
    );
    Ok(checks)
}

/// What is being checked.
#[derive(Clone, Copy)]
struct Bench<'a> {
    device: &'a Device,
    precision: Precision,
}

impl Bench<'_> {
    /// A job whose tensors can all be read after a step.
    fn job(&self, batch: usize, objective: Objective) -> Job {
        Job {
            batch,
            precision: self.precision,
            objective,
            optimizer: Optimizer::new(OptimizerKind::ImprovedAdam),
            images: None,
            // Both halves of the seed key the random numbers.
            seed: 0x5EED_0000_FACE,
            placement: Placement::Separate,
            share: Share::WHOLE,
        }
    }
}

struct Suite<'a> {
    bench: Bench<'a>,
    only: &'a str,
    report: &'a mut dyn FnMut(&Check),
    checks: &'a mut Vec<Check>,
}

impl Suite<'_> {
    /// Runs a case that gives one finding for each aspect, unless none of them is selected.
    fn case<const N: usize>(
        &mut self,
        case: &str,
        aspects: [&str; N],
        run: impl FnOnce(Bench) -> Result<[Finding; N]>,
    ) -> Result<()> {
        let case = format!("{}/{case}", self.bench.precision);
        let names = aspects.map(|aspect| format!("{case}/{aspect}"));
        if !names.iter().any(|name| name.contains(self.only)) {
            return Ok(());
        }
        let findings = run(self.bench).with_context(|| format!("{case} could not be checked"))?;
        for (name, finding) in names.into_iter().zip(findings).filter(|(name, _)| name.contains(self.only)) {
            let check = finding.into_check(name);
            (self.report)(&check);
            self.checks.push(check);
        }
        Ok(())
    }
}
