//! What to run an experiment on, and how far to depart from its paper.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::{Args, value_parser};

use super::Experiment;
use super::table::{merge, parse};
use crate::data::Dataset;
use crate::tape::Shape;
use crate::train::{Flags, Settings};

pub(super) const MAX_SEEDS: u32 = 1000;
const MAX_EPOCHS: u32 = 10_000;
const USUAL_SEEDS: u32 = 5;

/// `None` stands for the paper's choice.
#[derive(Args, Clone, Debug, PartialEq)]
pub struct Options {
    /// The experiment
    #[arg(ignore_case = true)]
    pub experiment: Experiment,
    /// A set of faces, in any form that train takes [default: generated faces]
    pub data: Option<PathBuf>,
    /// The folder that a list's paths start from [default: the list's own]
    #[arg(long, value_name = "DIR")]
    pub root: Option<PathBuf>,
    /// Aligns the photos first, by a file of five points a face or a folder of .5pt files
    #[arg(long, value_name = "FILE")]
    pub landmarks: Option<PathBuf>,
    /// Runs each arm with the seeds 0 to N − 1
    #[arg(long, value_name = "N", default_value_t = USUAL_SEEDS)]
    pub seeds: u32,
    /// Passes over the training images [default: 100; 30 for levels]
    #[arg(long, value_name = "N")]
    pub epochs: Option<u32>,
    /// The networks' input [default: 64x64x1; 32x32x1 for losses, 128x128x1 for levels]
    #[arg(long, value_name = "HxWxC")]
    pub input: Option<Shape>,
    /// Images a person to score and not train on [default: the paper's share]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    pub holdout: Option<u32>,
    /// Keeps only the first N people
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(2..))]
    pub people: Option<u32>,
    /// Keeps at most N images of each person, evenly spaced; with a set's own split, N on each side
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(2..))]
    pub images_each: Option<u32>,
}

impl Options {
    /// The experiment as its paper has it, on generated faces.
    pub fn new(experiment: Experiment) -> Self {
        let (seeds, [epochs, holdout, people, images_each]) = (USUAL_SEEDS, [None; 4]);
        Self {
            experiment,
            data: None,
            root: None,
            landmarks: None,
            seeds,
            epochs,
            input: None,
            holdout,
            people,
            images_each,
        }
    }

    /// Checks the options, and returns the settings that read the set as every arm frames it.
    pub fn reading(&self) -> Result<Settings> {
        for (flag, value, most) in
            [("seeds", Some(self.seeds), MAX_SEEDS), ("epochs", self.epochs, MAX_EPOCHS)]
        {
            let value = value.unwrap_or(1);
            ensure!((1..=most).contains(&value), "--{flag} must be from 1 to {most}, not {value}");
        }
        let flags = parse(&merge(&[&self.experiment.table().shared, &self.input_flag()]))?;
        Settings::new(Flags {
            data: self.data.clone(),
            root: self.root.clone(),
            landmarks: self.landmarks.clone(),
            ..flags
        })
    }

    pub(super) fn input_flag(&self) -> String {
        self.input.map(|input| format!("--input {input}")).unwrap_or_default()
    }

    pub(super) fn subset(&self, mut data: Dataset) -> Dataset {
        let [people, each] =
            [self.people, self.images_each].map(|most| most.map_or(usize::MAX, |it| it as usize));
        let mut kept = vec![false; data.labels.len()];
        for own in data.by_person(0..kept.len()).iter().take(people) {
            let sides: (Vec<usize>, Vec<usize>) =
                own.iter().partition(|&&image| data.origins[image].held_out);
            for side in [sides.0, sides.1] {
                let count = side.len().min(each);
                (0..count).for_each(|number| kept[side[number * side.len() / count]] = true);
            }
        }
        data.retain(&kept);
        data.for_training()
    }
}
