//! `FACEKILN_VECTORS`, which holds the CPU to narrower vectors. A process reads it once.

mod common;

use common::{Finished, QUICK, Workspace};

fn with_vectors(workspace: &Workspace, vectors: &str, line: &str) -> Finished {
    Finished::from(workspace.command(line).env("FACEKILN_VECTORS", vectors))
}

fn assert_validates(vectors: &str) {
    for only in ["conv", "step/resnet18-new-joint", "step/lmrn-levels2"] {
        let line = format!("validate --device cpu --only {only} --json");
        let result = with_vectors(&Workspace::new(), vectors, &line).json();
        assert!(result["passed"].as_u64().unwrap() > 0 && result["failed"] == 0, "{result}");
    }
}

#[test]
fn convolutions_and_whole_steps_are_right_with_avx2() {
    assert_validates("avx2");
}

#[test]
fn convolutions_and_whole_steps_are_right_without_vectors() {
    assert_validates("none");
}

#[test]
fn unknown_vectors_are_refused_before_any_work() {
    let workspace = Workspace::with_faces(&[3, 3]);
    for command in [
        format!("train faces {QUICK} --out run"),
        format!("profile {QUICK} --batch-size 1"),
        "validate --device cpu --only dropout".into(),
    ] {
        let finished = with_vectors(&workspace, "sse", &command);
        finished.assert_ends(1, &["FACEKILN_VECTORS is avx2 or none, not \"sse\""]);
        assert_eq!(finished.stdout, "", "{command}");
    }
    assert!(!workspace.path("run").exists());
}
