//! Checks by other programs. `make parity` runs these.

use std::path::Path;

use facekiln::data::{Framing, generated_faces};
use facekiln::tape::Shape;

use super::common::{assert_success, python};
use super::{MODEL, trained};

#[test]
#[ignore = "needs Python: run `make parity`"]
fn the_verification_figures_equal_those_of_scikit_learn() {
    let workspace = trained();
    // At the input's size nothing is scaled, so a mirrored file gives just the mirrored input.
    let faces = generated_faces(30, 6, Framing::exact(Shape::new(16, 16, 1)), 2);
    for (at, pixels) in faces.images().enumerate() {
        workspace.write(
            &format!("test/q{0}/q{0}_{1:04}.pgm", at / 6, at % 6 + 1),
            [b"P5 16 16 255\n", pixels].concat(),
        );
    }
    let facekiln = Path::new(env!("CARGO_BIN_EXE_facekiln"));
    assert_success(&python("verification.py", &[facekiln, &workspace.path(MODEL), &workspace.path("test")]));
}

#[test]
#[ignore = "needs Python: run `make parity`"]
fn tensorboard_reads_a_resumed_runs_events_as_one_run() {
    assert_success(&python("events.py", &[&super::reports::resumed().path("run")]));
}
