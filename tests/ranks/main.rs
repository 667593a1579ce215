//! Steps of several batches: in one process, and over several simulated GPUs with the stand-in NCCL.
#![cfg(unix)]

#[path = "../common/mod.rs"]
mod common;
mod one_process;

macro_rules! simulated {
    ($($test:item)*) => {$(
        #[test]
        #[cfg_attr(not(has_kernels), ignore = "built without nvcc")]
        $test
    )*};
}

mod commands;
mod library;

use std::process::Command;

use common::{Workspace, simulate};
use safetensors::SafeTensors;

/// Gives the command a machine with so many cards.
fn on_cards<'a>(command: &'a mut Command, workspace: &Workspace, cards: usize) -> &'a mut Command {
    let command = simulate(command, 80).env("FACEKILN_SIM_CARDS", cards.to_string());
    command.env_remove("CUDA_VISIBLE_DEVICES").env("TMPDIR", workspace.path(""))
}

/// All of a run's weights, in the order of their names.
fn weights(workspace: &Workspace, run: &str) -> Vec<f64> {
    let bytes = workspace.read(&format!("{run}/model.safetensors"));
    let mut tensors = SafeTensors::deserialize(&bytes).unwrap().tensors();
    tensors.sort_by(|left, right| left.0.cmp(&right.0));
    let floats = tensors.iter().flat_map(|(_, tensor)| tensor.data().as_chunks().0);
    floats.map(|&bytes| f32::from_le_bytes(bytes).into()).collect()
}

fn distance(workspace: &Workspace, runs: [&str; 2]) -> f64 {
    let [one, other] = runs.map(|run| weights(workspace, run));
    one.iter().zip(other).map(|(from, to)| (from - to).powi(2)).sum::<f64>().sqrt()
}

/// How far two runs' weights lie apart, as a share of the way that the second has come from `start`.
fn gap(workspace: &Workspace, [one, other, start]: [&str; 3]) -> f64 {
    distance(workspace, [one, other]) / distance(workspace, [start, other])
}
