//! What `facekiln train` does with bad input.

mod common;

use std::fs;
use std::io::Cursor;
use std::thread;

use common::{Finished, Workspace};
use image::{GrayImage, ImageFormat};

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
    assert_refused(&workspace, "faces/p0/0.pgm", 1, &["0.pgm", "Not a directory"]);
    assert_refused(&workspace, "empty", 1, &["\"empty\"", "no images"]);
    assert_refused(&workspace, "faces/p0", 1, &["\"faces/p0\"", "one subfolder a person"]);
    assert_refused(&workspace, "faces", 1, &["at least two people", "p0"]);
}

#[test]
fn every_unreadable_image_is_named_and_the_retry_works() {
    let workspace = Workspace::with_faces(&[2, 2]);
    let mut jpeg = Cursor::new(Vec::new());
    GrayImage::from_fn(128, 128, |x, y| [(x * y) as u8].into())
        .write_to(&mut jpeg, ImageFormat::Jpeg)
        .unwrap();
    let bad: [(&str, &[u8], &str); 4] = [
        ("faces/p0/half.jpg", &jpeg.get_ref()[..jpeg.get_ref().len() / 2], "the JPEG is truncated"),
        ("faces/p0/empty.png", b"", "the file is empty"),
        ("faces/p1/page.jpg", b"<html>Not found</html>", "it is no JPEG"),
        ("faces/p1/huge.pgm", b"P5 60000 60000 255 ", "it has 60000×60000 pixels"),
    ];
    bad.iter().for_each(|(name, bytes, _)| workspace.write(name, bytes));
    workspace.write("faces/p0/.DS_Store", "clutter");
    let lines = bad.map(|(name, _, cause)| format!("\"{name}\": {cause}"));
    assert_refused(&workspace, "faces", 1, &lines.each_ref().map(String::as_str));

    bad.iter().for_each(|(name, ..)| fs::remove_file(workspace.path(name)).unwrap());
    assert_eq!(workspace.train("faces --out run --steps 1").json()["train_images"], 2);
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
    for name in ["config.toml", "metrics.jsonl", "images.jsonl", "finished.json", ".lock"] {
        fs::remove_file(workspace.path("run").join(name)).unwrap();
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

#[test]
fn a_folder_of_splits_is_refused_with_the_one_to_pass() {
    let workspace = Workspace::new();
    for name in
        ["nest/Test/s1", "nest/train/s1", "nest/train/s2", "nest/val/s1", "names/test", "names/val/2019"]
    {
        workspace.write(&format!("{name}/1.pgm"), "P5 1 1 255 x");
    }
    assert_refused(&workspace, "nest", 1, &["pass \"nest/train\" instead"]);
    for (run, folder) in ["nest/train", "names"].into_iter().enumerate() {
        assert_eq!(workspace.train(&format!("{folder} --out {run} --steps 0")).json()["classes"], 2);
    }
}

#[cfg(unix)]
#[test]
fn a_broken_link_is_refused_unless_it_is_named_as_clutter() {
    let workspace = Workspace::with_faces(&[2, 2]);
    let link = |name: &str, target| std::os::unix::fs::symlink(target, workspace.path(name)).unwrap();
    for name in ["faces/latest.log", "faces/p0/latest.log", "faces/p0/.#1.pgm"] {
        link(name, "gone.log");
    }
    for (name, target) in [("faces/p1/2.jpg", "gone"), ("faces/p1/2.best", "gone.png"), ("faces/p2", "gone")]
    {
        link(name, target);
        assert_refused(&workspace, "faces", 1, &[name, &format!("is a broken link to {target:?}")]);
        fs::remove_file(workspace.path(name)).unwrap();
    }
    workspace.train("faces --out run --steps 0").assert_ends(0, &["ignoring 2 files"]);
}
