//! Evaluation, calibration and reports, as a user runs them.

#[path = "../common/mod.rs"]
mod common;

mod calibration;
#[cfg(target_os = "linux")]
mod fuzz;
mod identification;
mod parity;
mod reports;
mod verification;
mod while_training;

use std::fs;
use std::sync::LazyLock;

use common::{Finished, Workspace};
use serde_json::Value;

const MODEL: &str = "run/model.safetensors";
const HOSTILE: &str = "<script>alert(1)";

/// Six images each of `faces/p0` to `p2`, whom the model in `run` was trained on, and of `others/p3` to `p7`.
fn trained() -> Workspace {
    fn faces() -> Workspace {
        let workspace = Workspace::with_faces(&[6; 8]);
        fs::create_dir(workspace.path("others")).unwrap();
        (3..8)
            .for_each(|person| rename(&workspace, &format!("faces/p{person}"), &format!("others/p{person}")));
        workspace
    }
    static RUN: LazyLock<[(&str, Vec<u8>); 3]> = LazyLock::new(|| {
        let workspace = faces();
        workspace.train("faces --out run --input 16x16x1 --steps 30 --holdout 2 --augment none --model lmrn --loss triplet").json();
        [MODEL, "run/images.jsonl", "run/finished.json"].map(|name| (name, workspace.read(name)))
    });
    let workspace = faces();
    RUN.iter().for_each(|(name, bytes)| workspace.write(name, bytes));
    workspace
}

fn rename(workspace: &Workspace, from: &str, to: &str) {
    fs::rename(workspace.path(from), workspace.path(to)).unwrap();
}

fn text(workspace: &Workspace, name: &str) -> String {
    String::from_utf8(workspace.read(name)).unwrap()
}

/// Runs a command on the model.
fn with_model(workspace: &Workspace, command: &str, rest: &str) -> Finished {
    workspace.run(&format!("{command} {MODEL} --device cpu --json {rest}"))
}

fn eval(workspace: &Workspace, rest: &str) -> Finished {
    with_model(workspace, "eval", rest)
}

/// A result, without where its page went.
fn figures(finished: Finished) -> Value {
    let mut result = finished.json();
    result["page"].take();
    result
}

/// The embeddings of a folder, in the order of the paths.
fn embeddings(workspace: &Workspace, folder: &str, flags: &str) -> ndarray::Array2<f32> {
    with_model(workspace, "embed", &format!("{folder} --out rows.npy {flags}")).json();
    ndarray_npy::read_npy(workspace.path("rows.npy")).unwrap()
}

/// As a pickler wrote the same 20 pairs of 8 pictures.
fn fixture(name: &str) -> Vec<u8> {
    fs::read(format!("{}/tests/fixtures/pairs/{name}.bin", env!("CARGO_MANIFEST_DIR"))).unwrap()
}

const PICKLES: [&str; 7] = [
    "python2-strings",
    "python2-arrays",
    "bytes-protocol-2",
    "bytes-protocol-4",
    "arrays-protocol-2",
    "arrays-protocol-4",
    "arrays-protocol-5",
];
