//! `facekiln doctor`

use anyhow::{Result, ensure};
use facekiln::backend::{Finding, Health, checkup};
use serde_json::json;

use super::Global;
use super::output::{print, print_json};

pub fn run(global: &Global) -> Result<()> {
    let (version, findings) = (env!("CARGO_PKG_VERSION"), checkup());
    let problems = findings.iter().filter(|it| it.status == Health::Problem).count();
    if global.json {
        print_json(&json!({ "version": version, "problems": problems, "findings": findings }))?;
    } else {
        print(format!("facekiln {version}"))?;
        findings.iter().map(line).try_for_each(print)?;
    }
    ensure!(problems == 0, "{problems} of the {} checks found a problem", findings.len());
    Ok(())
}

fn line(Finding { topic, status, detail }: &Finding) -> String {
    let status = match status {
        Health::Ok => "ok",
        Health::Note => "note",
        Health::Problem => "PROBLEM",
    };
    format!("{status:<8} {topic:<8} {detail}")
}
