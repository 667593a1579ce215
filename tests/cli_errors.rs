//! What `facekiln train` does with bad input.

mod common;

use std::fs;
use std::thread;

use common::{Finished, Workspace};

/// Asserts a refusal that leaves no folder behind.
#[track_caller]
fn assert_refused(workspace: &Workspace, line: &str, status: i32, phrases: &[&str]) {
    let finished = workspace.run(&format!("train --device cpu --json --out run {line}"));
    finished.assert_ends(status, phrases);
    assert_eq!(finished.stdout, "");
    assert!(!workspace.path("run").exists(), "{line}");
}

#[test]
fn a_folder_without_two_people_is_refused() {
    let workspace = Workspace::with_faces(&[3]);
    workspace.write("empty/ann/notes.txt", "no photos yet");
    assert_refused(&workspace, "missing", 1, &["\"missing\"", "No such file"]);
    assert_refused(&workspace, "faces/p0/0.pgm", 1, &["0.pgm", "one image"]);
    assert_refused(&workspace, "empty", 1, &["\"empty\"", "no images"]);
    assert_refused(&workspace, "faces/p0", 1, &["at least two people, one subfolder each", "p0"]);
    assert_refused(&workspace, "faces", 1, &["at least two people", "p0"]);
}

#[test]
fn an_impossible_flag_is_a_usage_error_that_names_it() {
    let workspace = Workspace::new();
    for (line, phrase) in [
        ("--bogus", "--bogus"),
        ("--model vgg", "resnet18-new"),
        ("--levels 2", "--levels above 1 applies only with --model lmrn"),
        ("--levels 0", "1 to 4 levels"),
        ("--model lmrn --levels 5", "1 to 4 levels"),
        ("--input 64x64", "64x64x1"),
        ("--input 60x64x1", "multiples of 16"),
        ("--input 64x64x2", "1 or 3 channels"),
        ("--epochs 1 --steps 1", "cannot be used with"),
        ("--epochs -1", "--epochs"),
        ("--steps 4000000000", "--steps"),
        ("--batch-size 0", "--batch-size"),
        ("--batch-size 99999", "--batch-size"),
        ("--seed 18446744073709551615", "--seed"),
        ("--dropout 1", "--dropout"),
        ("--lr -1", "--lr"),
        ("--lr nan", "--lr"),
        ("--lr inf", "--lr"),
        ("--weight-decay -1", "--weight-decay"),
        ("--decay-rates 0.9,1,0.9", "--decay-rates"),
        ("--decay-rates 0.9", "three numbers"),
        ("--delta 0", "--delta"),
        ("--momentum 1", "--momentum"),
        ("--optimizer adam --momentum 2", "--momentum must be"),
        ("--center-weight -1", "--center-weight"),
        ("--triplet-weight -1", "--triplet-weight"),
        ("--center-rate 2", "--center-rate"),
        ("--margin -1", "--margin"),
        ("--loss center --margin -1", "--margin must be"),
        ("--augment blur", "noise, crop and mirror"),
        ("--augment none,crop", "noise, crop and mirror"),
        ("--augment crop --noise-sigma 2", "--noise-sigma must be"),
        ("--noise-sigma -1", "--noise-sigma"),
        ("--noise-fraction 1.5", "--noise-fraction"),
        ("--kernels plain", "--kernels applies only to a GPU"),
        ("--checkpoint-every 0", "--checkpoint-every"),
        ("--threads 0", "--threads"),
        ("--precision bf16", "--precision f32"),
        ("--config missing.toml", "missing.toml"),
    ] {
        assert_refused(&workspace, line, 2, &[phrase]);
    }
    workspace.run("train --out run --device tpu").assert_ends(2, &["auto, cpu, cuda or cuda:N"]);
    workspace.run("train").assert_ends(2, &["--out"]);
}

#[test]
fn a_gpu_that_is_not_there_is_a_failure() {
    Workspace::new().run("train --out run --device cuda:99").assert_ends(1, &["GPU"]);
}

#[cfg(target_os = "linux")]
#[test]
fn too_little_memory_is_a_failure_that_leaves_nothing() {
    let workspace = Workspace::new();
    let line = "train --device cpu --threads 2 --out run --input 512x512x1 --batch-size 99";
    let mut limited = workspace.limited("ulimit -v 2000000 &&", env!("CARGO_BIN_EXE_facekiln"), line);
    Finished::from(&mut limited).assert_ends(1, &["memory"]);
    assert!(!workspace.path("run").exists());
}

#[test]
fn a_run_is_never_overwritten() {
    let workspace = Workspace::with_faces(&[2, 2]);
    let train = |seed| workspace.train(&format!("faces --out run --steps 1 --seed {seed}"));
    let mut both = thread::scope(|scope| {
        [1, 2].map(|seed| scope.spawn(move || train(seed))).map(|it| it.join().unwrap())
    });
    both.sort_by_key(|finished| finished.status);
    both[0].assert_ends(0, &[]);
    both[1].assert_ends(1, &["\"run\" already holds a run"]);

    // A model alone is enough to protect a folder.
    let model = workspace.read("run/model.safetensors");
    let files = fs::read_dir(workspace.path("run")).unwrap().map(|entry| entry.unwrap().path());
    for path in files.filter(|path| !path.ends_with("model.safetensors")).collect::<Vec<_>>() {
        fs::remove_file(path).unwrap();
        train(3).assert_ends(1, &["already holds a run"]);
    }
    assert!(workspace.read("run/model.safetensors") == model);
    assert_eq!(fs::read_dir(workspace.path("run")).unwrap().count(), 1);
}

#[test]
fn an_output_that_cannot_be_a_folder_is_named() {
    let workspace = Workspace::new();
    workspace.write("file", "mine");
    workspace.train("--out file").assert_ends(1, &["\"file\" is not a folder"]);
    workspace.train("--out file/run").assert_ends(1, &["cannot write to \"file/run\""]);
    assert_eq!(workspace.read("file"), b"mine");
}

#[test]
fn a_rate_of_1000_stops_at_the_first_non_finite_step_and_saves_no_model() {
    let workspace = Workspace::with_faces(&[2, 2]);
    let finished = workspace.train("faces --out run --model lmrn --lr 1000 --steps 30 --holdout 0");
    let sound = workspace.metrics("run", "step");
    assert!(!sound.is_empty() && sound.iter().all(|step| step["loss"].is_f64()), "{sound:?}");
    finished.assert_ends(1, &[&format!("not finite at step {}:", sound.len() + 1)]);
    assert!(!workspace.path("run/model.safetensors").exists());
}

#[test]
fn an_overflow_in_the_last_update_saves_no_model() {
    let workspace = Workspace::with_faces(&[2, 2]);
    let finished = workspace.train("faces --out run --optimizer sgd --lr 1e30 --weight-decay 1e30 --steps 1");
    finished.assert_ends(1, &["not finite at step 1:"]);
    assert!(!workspace.path("run/model.safetensors").exists());
}

#[test]
fn control_characters_in_a_file_do_not_reach_the_terminal() {
    let workspace = Workspace::new();
    workspace.write("odd.toml", "lr = \x1b[2J");
    let finished = workspace.train("--out run --config odd.toml");
    finished.assert_ends(2, &["odd.toml", "line 1"]);
    assert!(!finished.stderr.contains('\x1b'));
}

#[test]
fn a_last_step_that_leaves_scores_that_are_not_finite_saves_no_model() {
    let workspace = Workspace::with_faces(&[2, 2]);
    for (run, flags) in ["--holdout 1", "--holdout 0", "--holdout 0 --loss triplet"].into_iter().enumerate() {
        let finished =
            workspace.train(&format!("faces --out {run} --model lmrn --lr 1000 --steps 1 {flags}"));
        finished.assert_ends(1, &["the scores have overflowed", "at step 1:", "give another --out"]);
        assert!(!workspace.path(&format!("{run}/model.safetensors")).exists(), "{flags}");
    }
}
