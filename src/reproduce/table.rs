//! What an experiment is made of.

use std::collections::BTreeMap;

use anyhow::Result;
use clap::Parser;
use serde::{Deserialize, Serialize};

use super::Measure;
use super::claim::Claim;
use crate::train::{Flags, Settings};

pub struct Table {
    pub title: &'static str,
    pub paper: &'static str,
    /// What the paper ran it on.
    pub paper_sets: &'static str,
    /// What a reader has to know, and the choices that the paper leaves open.
    pub method: &'static str,
    /// The flags that all arms share. They pin whatever has a default by model, so that no such default matters.
    pub shared: String,
    /// `None` where steps are timed, and nothing is trained.
    pub epochs: Option<u32>,
    /// The share of a person's images that is held out, which is at least one image.
    pub held_out: f64,
    pub arms: Vec<Arm>,
    pub claims: Vec<Claim>,
    /// What is listed for each arm.
    pub columns: &'static [Measure],
    /// Each group of arms gets a chart for each of these lists. Measures after the first are dashed.
    pub charts: &'static [&'static [Measure]],
}

pub struct Arm {
    pub name: String,
    /// Arms of one group share their charts.
    pub group: String,
    /// These override the shared flags.
    pub flags: String,
    pub build: Build,
    /// The rates that it picks its best from, on other seeds than the reported ones.
    pub rates: &'static [&'static str],
}

impl Arm {
    pub fn new(name: impl Into<String>, flags: impl Into<String>) -> Self {
        Self {
            name: name.into(),
            group: String::new(),
            flags: flags.into(),
            build: Build::AsFlagged,
            rates: &[],
        }
    }

    pub fn within(self, group: impl Into<String>) -> Self {
        Self { group: group.into(), ..self }
    }
}

/// How an arm's network differs from the one that its flags name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Build {
    AsFlagged,
    /// The layers that it shares with `lightcnn29` start as that model's do.
    DampedStart,
    /// The small network whose embedding is a point in the plane takes its place.
    Plane,
}

impl Build {
    pub fn describe(self) -> Option<&'static str> {
        match self {
            Self::AsFlagged => None,
            Self::DampedStart => Some("from the starting weights of lightcnn29"),
            Self::Plane => Some("the small 2-D network in place of --model"),
        }
    }
}

/// Joins lists of `--flag value` into one line of `--flag=value`, in a fixed order. The last value of a flag counts.
pub fn merge(lists: &[&str]) -> String {
    let words: Vec<&str> = lists.iter().flat_map(|list| list.split_whitespace()).collect();
    let mut flags = BTreeMap::new();
    for [flag, value] in words.as_chunks().0 {
        flags.insert(flag, format!("{flag}={value}"));
    }
    flags.into_values().collect::<Vec<_>>().join(" ")
}

/// What `train` makes of a line of flags, before any data is named.
pub fn parse(line: &str) -> Result<Flags> {
    #[derive(Parser)]
    #[command(no_binary_name = true)]
    struct Line {
        #[command(flatten)]
        flags: Flags,
    }
    Ok(Line::try_parse_from(line.split(' '))?.flags)
}

pub fn settings(line: &str) -> Result<Settings> {
    Settings::new(parse(line)?)
}
