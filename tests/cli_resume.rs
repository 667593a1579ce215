//! `facekiln train --resume`, after all that can stop a run.
#![cfg(unix)]

mod common;

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, Command, Stdio};
use std::sync::LazyLock;
use std::thread;
use std::time::{Duration, Instant};

use common::{Finished, Workspace};
use facekiln::random::{Purpose, Random};
use serde_json::Value;
use xxhash_rust::xxh3::xxh3_64;

/// Three steps make an epoch. SGD has the smallest checkpoints.
const RUN: &str = "train faces --device cpu --json --model lmrn --input 16x16x1 --batch-size 8 --augment noise,mirror \
                   --optimizer sgd --schedule cosine --dropout 0.5";
const RESUME: &str = "train --device cpu --json --out run --resume";
const LATEST: &str = "run/checkpoint.safetensors";
const PREVIOUS: &str = "run/checkpoint-previous.safetensors";

fn workspace() -> Workspace {
    Workspace::with_faces(&[3, 3, 5])
}

/// A digest of each file in a run's folder.
fn files(workspace: &Workspace, run: &str) -> BTreeMap<String, u64> {
    let names =
        fs::read_dir(workspace.path(run)).unwrap().map(|it| it.unwrap().file_name().into_string().unwrap());
    names.map(|name| (name.clone(), xxh3_64(&workspace.read(&format!("{run}/{name}"))))).collect()
}

/// The files that depend neither on where a run lay, nor on how often it saved, nor on the clock.
fn results(workspace: &Workspace, run: &str) -> BTreeMap<String, u64> {
    let mut files = files(workspace, run);
    let varying = ["config.toml", "checkpoint.safetensors", "report.html", "timings.jsonl", "events.out."];
    files.retain(|name, _| !varying.iter().any(|start| name.starts_with(start)));
    files
}

static UNBROKEN: LazyLock<BTreeMap<String, u64>> = LazyLock::new(|| {
    let workspace = workspace();
    workspace.run(&format!("{RUN} --steps 8 --out run")).json();
    let names = [
        ".lock",
        "config.toml",
        "events.out.tfevents.facekiln-000001",
        "finished.json",
        "images.jsonl",
        "metrics.jsonl",
        "misnamed.json",
        "model.safetensors",
        "report.html",
        "timings.jsonl",
    ];
    assert!(files(&workspace, "run").keys().eq(names));
    results(&workspace, "run")
});

/// A run of 8 steps as a kill just before its end leaves it, with a checkpoint of step 5.
fn killed() -> Workspace {
    let workspace = workspace();
    workspace.run(&format!("{RUN} --steps 8 --out run --checkpoint-every 5")).json();
    fs::remove_file(workspace.path("run/model.safetensors")).unwrap();
    workspace
}

#[track_caller]
fn assert_finishes(workspace: &Workspace, line: &str, phrases: &[&str]) {
    workspace.run(line).assert_ends(0, phrases);
    assert_eq!(results(workspace, "run"), *UNBROKEN);
}

/// Ends its process, whatever becomes of the test.
struct Running(Child);

impl Running {
    fn start(workspace: &Workspace, line: &str) -> Self {
        let log = File::create(workspace.path("log")).unwrap();
        Self(workspace.command(line).stdout(Stdio::null()).stderr(log).spawn().unwrap())
    }

    fn wait_for_log(&mut self, workspace: &Workspace, phrase: &str) {
        while !log(workspace).contains(phrase) {
            assert_eq!(self.0.try_wait().unwrap(), None, "{}", log(workspace));
            thread::sleep(Duration::from_millis(5));
        }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        _ = self.0.kill();
        _ = self.0.wait();
    }
}

fn log(workspace: &Workspace) -> String {
    String::from_utf8_lossy(&workspace.read("log")).into()
}

#[test]
fn a_run_goes_on_from_within_an_epoch_and_once_finished_stays_as_it_is() {
    let workspace = killed();
    workspace.write("run/.facekiln-draft-left", "half a checkpoint");
    workspace
        .write("run/metrics.jsonl", [&workspace.read("run/metrics.jsonl")[..], b"{\"event\":\"st"].concat());
    fs::rename(workspace.path("faces"), workspace.path("moved")).unwrap();
    let resumed = workspace.run(&format!("{RESUME} moved --threads 3 --steps 8 --checkpoint-every 9"));
    resumed.assert_ends(0, &["resuming after step 5 of 8"]);
    assert_eq!(results(&workspace, "run"), *UNBROKEN);

    let (before, timeless) = (files(&workspace, "run"), |it: &Finished| {
        let mut result = it.json();
        result["seconds"].take();
        result
    });
    for data in ["", "moved"] {
        let again = workspace.run(&format!("{RESUME} {data}"));
        again.assert_ends(0, &["has already finished"]);
        assert_eq!(timeless(&again), timeless(&resumed));
    }
    workspace
        .run(&format!("{RESUME} --steps 9"))
        .assert_ends(1, &["--steps was 8 and is now 9", "--init \"run/model.safetensors\" to train"]);
    fs::remove_file(workspace.path("moved/p0/0.pgm")).unwrap();
    workspace.run(&format!("{RESUME} moved")).assert_ends(1, &["\"p0/0.pgm\" is gone"]);
    fs::rename(workspace.path("moved"), workspace.path("faces")).unwrap();
    workspace.run(RESUME).assert_ends(0, &["has already finished"]);
    assert_eq!(files(&workspace, "run"), before);

    for name in ["run/finished.json", "run/images.jsonl"] {
        fs::remove_file(workspace.path(name)).unwrap();
    }
    assert_eq!(workspace.run(RESUME).json()["model_file"], "run/model.safetensors");
}

#[test]
fn a_finished_run_keeps_its_latest_checkpoint() {
    let workspace = workspace();
    workspace.run(&format!("{RUN} --steps 8 --out run --checkpoint-every 5")).json();
    let (config, saved) = (workspace.read("run/config.toml"), workspace.read(LATEST));
    // As if the timer had saved both.
    workspace.write("run/config.toml", String::from_utf8_lossy(&config).replace("checkpoint-every", "#"));
    workspace.write(PREVIOUS, &saved);
    fs::remove_file(workspace.path("run/model.safetensors")).unwrap();
    assert_finishes(&workspace, RESUME, &["resuming after step 5"]);
    assert!(workspace.read(LATEST) == saved);
}

#[test]
fn a_run_without_a_checkpoint_starts_again() {
    let workspace = workspace();
    workspace.run(RESUME).assert_ends(1, &["\"run\" holds no run to resume"]);
    assert!(!workspace.path("run").exists());
    assert_finishes(&workspace, &format!("{RUN} --steps 8 --out run --resume"), &["holds no run yet"]);

    fs::remove_file(workspace.path("run/model.safetensors")).unwrap();
    workspace.run(&format!("{RUN} --out run")).assert_ends(1, &["already holds a run", "--resume"]);
    assert_finishes(&workspace, RESUME, &["no checkpoint, so it starts again"]);
}

#[test]
fn changed_settings_and_data_are_named_and_nothing_is_touched() {
    let workspace = killed();
    let before = files(&workspace, "run");
    let assert_refused =
        |flags, phrases: &[&str]| workspace.run(&format!("{RESUME} {flags}")).assert_ends(1, phrases);
    assert_refused("--lr 0.5 --seed 2", &["--lr was 0.001 and is now 0.5; --seed was 0 and is now 2"]);
    assert_refused("--epochs 3", &["--epochs was not set and is now 3; --steps was 8 and is now not set"]);
    assert_refused("--model resnet18", &["--model was lmrn and is now resnet18"]);
    assert_refused("--init other.safetensors", &["--init was not set"]);

    let (config, image) = (workspace.read("run/config.toml"), workspace.read("faces/p1/1.pgm"));
    workspace.write(
        "run/config.toml",
        String::from_utf8_lossy(&config).replace("dropout = 0.5", "dropout = 0.25"),
    );
    assert_refused("", &["--dropout was 0.5 and is now 0.25"]);
    workspace.write("run/config.toml", config);

    workspace.write("faces/p1/1.pgm", [&image[..image.len() - 1], b"!"].concat());
    workspace.write("faces/p9/new.pgm", image);
    assert_refused("", &["the data has changed", "\"p9/new.pgm\" is new", "\"p1/1.pgm\" is changed"]);
    assert_eq!(files(&workspace, "run"), before);
    fs::remove_file(workspace.path("run/images.jsonl")).unwrap();
    assert_refused("", &["trained on other data"]);
}

#[test]
fn a_run_records_the_images_that_it_holds_out() {
    let workspace = workspace();
    workspace.run(&format!("{RUN} --steps 0 --holdout 2 --out run")).json();
    let text = String::from_utf8(workspace.read("run/images.jsonl")).unwrap();
    let images: Vec<Value> = text.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    let held = images.iter().filter(|image| image["held_out"] == true);
    assert!(held.map(|image| &image["person"]).eq(["p0", "p0", "p1", "p1", "p2", "p2"]));
    assert_eq!(images.len(), 11);
    assert!(
        images.iter().all(|image| workspace.path("faces").join(image["name"].as_str().unwrap()).exists())
    );
}

#[test]
fn a_flipped_byte_is_named_and_the_previous_checkpoint_resumes() {
    let workspace = killed();
    let whole = workspace.read(LATEST);
    let mut flipped = whole.clone();
    flipped[whole.len() / 2] ^= 1;
    workspace.write(LATEST, flipped);
    let named = "\"run/checkpoint.safetensors\": it is damaged";
    workspace.run(RESUME).assert_ends(1, &[named, "delete what is damaged to start again"]);
    workspace.write(PREVIOUS, whole);
    assert_finishes(&workspace, RESUME, &[named, "resuming after step 5"]);
}

#[test]
fn a_full_disk_leaves_the_previous_checkpoint_whole() {
    let workspace = killed();
    let before = files(&workspace, "run");
    // With its signal ignored, a limit on a file's size fails a write halfway, as a full disk does.
    let line = format!("{RESUME} --checkpoint-every 1");
    let mut full =
        workspace.limited("trap '' XFSZ && ulimit -f 10000 &&", env!("CARGO_BIN_EXE_facekiln"), &line);
    Finished::from(&mut full)
        .assert_ends(1, &["cannot write \"run/checkpoint.safetensors\"", "--resume goes on"]);
    let after = files(&workspace, "run");
    let added: Vec<_> = after.keys().filter(|name| !before.contains_key(*name)).collect();
    assert_eq!((added, after.len()), (vec![&"events.out.tfevents.facekiln-000002".into()], before.len() + 1));
    assert!(after["checkpoint.safetensors"] == before["checkpoint.safetensors"]);
    assert_finishes(&workspace, RESUME, &["resuming after step 5"]);
}

#[test]
fn the_cpu_goes_on_without_the_precision_and_kernels_of_a_gpu() {
    let workspace = killed();
    let config =
        [&workspace.read("run/config.toml")[..], b"precision = 'bf16'\nkernels = 'wgmma'\n"].concat();
    workspace.write("run/config.toml", config);
    workspace.run(&format!("{RESUME} --precision bf16")).assert_ends(2, &["use --precision f32"]);
    assert_finishes(&workspace, RESUME, &["precision: f32", "resuming after step 5"]);
}

#[test]
fn a_running_run_is_locked_and_saves_on_either_signal() {
    let workspace = workspace();
    for (name, number) in [("INT", 2), ("TERM", 15)] {
        let mut running = Running::start(&workspace, &format!("{RUN} --steps 1000000 --out run --resume"));
        running.wait_for_log(&workspace, "images/s");
        workspace.run(RESUME).assert_ends(1, &["another process has it locked"]);
        assert!(
            Command::new("sh")
                .args(["-c", &format!("kill -{name} {}", running.0.id())])
                .status()
                .unwrap()
                .success()
        );
        assert_eq!(running.0.wait().unwrap().signal(), Some(number), "{}", log(&workspace));

        let steps = workspace.metrics("run", "step");
        assert!(steps.iter().map(|it| it["step"].as_u64().unwrap()).eq(1..=steps.len() as u64));
        assert!(log(&workspace).contains(&format!("stopped after step {}: --resume", steps.len())));
        let saved = facekiln::train::Checkpoint::from_bytes(&workspace.read(LATEST)).unwrap();
        assert_eq!(saved.state.session.step as usize, steps.len());
    }
    assert!(log(&workspace).contains("resuming after step") && workspace.path(PREVIOUS).exists());
}

/// Most of such a run's time goes into saving, so most kills hit a save. No outcome depends on where they fall.
fn assert_survives(kills: usize, flags: &str) {
    let (workspace, line) = (workspace(), format!("{RUN} {flags}"));
    workspace.run(&format!("{line} --out unbroken")).json();
    let started = Instant::now();
    workspace.run(&format!("{line} --out brief --steps 4 --checkpoint-every 1")).json();
    let (longest, mut random) = (started.elapsed(), Random::new(1, Purpose::Validation, 0));

    let mut left = kills;
    while left > 0 {
        while left > 0 && !workspace.path("run/model.safetensors").exists() {
            let mut running =
                Running::start(&workspace, &format!("{line} --out run --resume --checkpoint-every 1"));
            thread::sleep(longest.mul_f64(random.uniform()));
            running.0.kill().unwrap();
            let status = running.0.wait().unwrap();
            assert!(status.success() || status.signal() == Some(9), "{}", log(&workspace));
            assert!(!log(&workspace).contains("damaged"), "{}", log(&workspace));
            left -= usize::from(!status.success());
        }
        workspace.run(&format!("{line} --out run --resume --checkpoint-every 1000")).json();
        let mut found = results(&workspace, "run");
        // A kill just after the model is saved comes before this one is removed.
        found.remove("checkpoint-previous.safetensors");
        assert_eq!(found, results(&workspace, "unbroken"));
        println!("the same bytes after {} kills", kills - left);
        fs::remove_dir_all(workspace.path("run")).unwrap();
    }
}

#[test]
fn a_run_that_is_killed_at_random_ends_with_the_same_bytes() {
    assert_survives(6, "--steps 12");
}

#[test]
#[ignore = "takes minutes, and writes tens of gigabytes"]
fn a_run_that_is_killed_100_times_ends_with_the_same_bytes() {
    assert_survives(100, "--steps 200 --model resnet18-new --optimizer improved-adam");
}
