//! `facekiln report`

use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::Args;
use facekiln::files::whole_file;
use facekiln::report::{self, Run};
use serde_json::json;

use super::output::{note, print, print_json};
use super::{Global, pages};

#[derive(Args)]
pub struct Arguments {
    /// The folders that train wrote, finished or not
    #[arg(required = true, value_name = "RUN")]
    runs: Vec<PathBuf>,
    /// The page [default: runs.html]
    #[arg(long, value_name = "FILE.html")]
    out: Option<PathBuf>,
}

pub fn run(Arguments { runs: given, out }: Arguments, global: &Global) -> Result<()> {
    out.as_deref().map_or(Ok(()), pages::check_path)?;
    // A pattern such as `runs/*` also matches the page of an earlier call.
    let (files, folders): (Vec<_>, Vec<_>) = given.iter().partition(|path| given.len() > 1 && path.is_file());
    files.iter().for_each(|file| note(format!("ignoring {file:?}, which is no folder")));
    ensure!(!folders.is_empty(), "give the folders of runs, not their files");
    let runs: Vec<Run> = folders.into_iter().map(|folder| Run::read(folder)).collect::<Result<_>>()?;
    runs.iter().flat_map(Run::warnings).for_each(|warning| note(format!("warning: {warning}")));
    let page = report::page(&runs);
    let saved = match out {
        Some(out) => whole_file::replace(&out, page.as_bytes()).map(|()| out),
        None => pages::save_as_free("runs".as_ref(), &page),
    }?;
    match global.json {
        true => print_json(&json!({ "runs": runs.len(), "page": saved.to_string_lossy() })),
        false => print(format!("saved {saved:?}")),
    }
}
