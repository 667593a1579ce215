//! The papers' experiments, on sets and networks that take no time.

mod common;

use std::fs;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};

use common::{Finished, Workspace, simulate};
use facekiln::backend::{Device, DeviceChoice};
use facekiln::reproduce::{Experiment, Findings, Options, Study};
use facekiln::tape::{Precision, Shape};
use facekiln::train::Stopped;
use serde_json::Value;

const TINY: &str = "--device cpu --input 16x16x1 --json";

fn reproduce(workspace: &Workspace, line: &str) -> Finished {
    workspace.run(&format!("reproduce {TINY} {line}"))
}

fn text(workspace: &Workspace, name: &str) -> String {
    String::from_utf8(workspace.read(name)).unwrap()
}

fn rows(workspace: &Workspace, name: &str) -> Vec<Vec<String>> {
    let reader = csv::Reader::from_path(workspace.path(name)).unwrap();
    reader.into_records().map(|row| row.unwrap().iter().map(String::from).collect()).collect()
}

fn all<'a>(list: &'a Value, key: &str) -> Vec<&'a Value> {
    list.as_array().unwrap().iter().map(|item| &item[key]).collect()
}

#[test]
fn an_arm_is_an_ordinary_run_of_train() {
    let workspace = Workspace::with_faces(&[4, 4, 4]);
    let found = reproduce(&workspace, "overfitting faces --out study --seeds 2 --epochs 2").json();
    let results = rows(&workspace, "study/results.csv");
    assert_eq!(results.len(), 2 * 2 * 2);

    let arm = &found["arms"][1];
    workspace
        .run(&format!(
            "train faces --out run --device cpu --json {} --seed 1",
            arm["flags"].as_str().unwrap()
        ))
        .json();
    let epoch = &workspace.metrics("run", "epoch")[1];
    let own = &results[7];
    assert_eq!(own[..3], [arm["name"].as_str().unwrap(), "1", "2"]);
    for (key, cell) in [("loss", 3), ("softmax", 4), ("holdout_loss", 5), ("accuracy", 6)] {
        // The loss of this arm is its softmax term.
        assert_eq!(own[cell].parse().ok(), epoch[key.replace("softmax", "loss")].as_f64(), "{key}");
    }

    let accuracy = |row: usize| results[row][6].parse::<f64>().unwrap();
    let paired = (accuracy(5) - accuracy(1) + accuracy(7) - accuracy(3)) / 2.0;
    assert!((found["claims"][3]["ours"]["mean"].as_f64().unwrap() - paired).abs() < 1e-12);
    assert_eq!(found["claims"][0]["verdict"], "unmeasured");
    let page = text(&workspace, "study/report.html");
    assert!(page.contains("an input of 16x16x1 in place of 64x64x1; a length of 2 in place of 100 epochs"));
}

#[test]
fn one_seed_resolves_only_what_is_exact() {
    let workspace = Workspace::new();
    for (experiment, arms) in [("improved", 7), ("levels", 6)] {
        let line = format!("{experiment} --out {experiment} --seeds 1 --epochs 1 --people 2 --images-each 3");
        let found = reproduce(&workspace, &line).json();
        assert_eq!(rows(&workspace, &format!("{experiment}/results.csv")).len(), arms);
        assert_eq!(found["departures"][1], "a subset: 6 images of 2 people, from 128 of 16");
        for claim in found["claims"].as_array().unwrap() {
            let expected = if claim["measure"] == "parameters" { "contradicted" } else { "not resolved" };
            assert_eq!(claim["verdict"], expected, "{claim}");
        }
    }
}

#[test]
fn the_best_rate_is_chosen_on_seeds_that_are_not_reported() {
    let workspace = Workspace::with_faces(&[5, 5]);
    let line = |image: usize| {
        format!(
            "faces/p{0}/{1}.pgm,{0},{2}\n",
            image / 5,
            image % 5,
            ["train", "test"][usize::from(image % 5 > 1)]
        )
    };
    workspace.write("list.csv", format!("path,label,split\n{}", (0..10).map(line).collect::<String>()));
    let found = reproduce(&workspace, "optimizers list.csv --out study --seeds 1 --epochs 1").json();
    assert!(found["departures"].to_string().contains("batches that shrink to 12"));
    let saved: Value = serde_json::from_slice(&workspace.read("study/runs.json")).unwrap();
    let run = |flags: &str| saved["runs"].as_array().unwrap().iter().find(|run| run[0]["flags"] == flags);
    for arm in &found["arms"].as_array().unwrap()[6..] {
        let [flags, best] = ["flags", "best_rate"].map(|key| arm[key].as_str().unwrap());
        assert!(run(flags).is_some());
        let merit = |rate: &str| {
            let flags = flags
                .replace("--seed=0", "--seed=1000")
                .replace(&format!("--lr={best}"), &format!("--lr={rate}"));
            let record = &run(&flags).unwrap()[1];
            let last = &record["epochs"][0];
            // It was scored on two of the training images, and not on the six of the set's own split.
            let misnamed = record["misnamed"].as_array().unwrap().len() as f64;
            assert!(!record["diverged"].is_null() || last["accuracy"] == 1.0 - misnamed / 2.0, "{record}");
            (last["accuracy"].as_f64(), last["holdout_loss"].as_f64().map(|loss| -loss))
        };
        assert!(["4e-5", "2e-4", "1e-3", "5e-3"].iter().all(|rate| merit(rate) <= merit(best)), "{flags}");
    }
    assert_eq!(rows(&workspace, "study/results.csv").len(), 12);
}

#[test]
fn names_stay_text_in_the_page_and_the_tables() {
    let (workspace, script) = (Workspace::with_faces(&[8]), "<script>alert(1)</script>");
    // One face under two names, so that some images are misnamed.
    let list: String =
        (0..8).map(|image| format!("faces/p0/{image}.pgm,{}\n", [script, "=1+1"][image % 2])).collect();
    workspace.write("list.csv", format!("path,label\n{list}"));
    reproduce(&workspace, "losses list.csv --out study --seeds 2 --epochs 1 --holdout 2").json();
    for file in ["study/report.html", "study/plots/plane-joint.svg"] {
        let page = text(&workspace, file);
        assert!(
            page.contains("&lt;script&gt;") && page.contains("=1+1") && !page.contains("<script"),
            "{file}"
        );
    }
    let mistakes = rows(&workspace, "study/misnamed.csv");
    assert!(!mistakes.is_empty());
    assert!(mistakes.iter().all(|row| row[3..] == [script, "'=1+1"] || row[3..] == ["'=1+1", script]));
}

#[test]
fn a_folder_takes_more_seeds_and_nothing_else() {
    let workspace = Workspace::with_faces(&[4, 4, 4]);
    let line = "faces --out study --epochs 1 --seeds 1";
    reproduce(&workspace, &format!("losses {line}")).assert_ends(0, &["run 1/4", "left"]);
    let more = reproduce(&workspace, &format!("losses {line} --seeds 2"));
    more.assert_ends(0, &["run 5/8"]);
    assert!(!more.stderr.contains("seed 0"));

    let saved = workspace.read("study/runs.json");
    for (other, cause) in [
        ("losses --epochs 2", "--epochs was 1 and is now 2"),
        ("losses --holdout 2", "--holdout was 1"),
        ("losses --input 32x32x1", "--input was 16x16x1"),
        ("losses --people 2", "12 images of 3 people"),
        ("improved", "the experiment was losses"),
    ] {
        let (experiment, flags) = other.split_once(' ').unwrap_or((other, ""));
        reproduce(&workspace, &format!("{experiment} {line} {flags}"))
            .assert_ends(1, &["holds other results", cause]);
    }
    workspace.write("faces/p0/0.pgm", [b"P5 40 48 255\n", &[7; 40 * 48][..]].concat());
    reproduce(&workspace, &format!("losses {line}")).assert_ends(1, &["the data was"]);
    assert_eq!(workspace.read("study/runs.json"), saved);
}

#[test]
fn bad_requests_are_named_and_touch_nothing() {
    let workspace = Workspace::with_faces(&[2, 2]);
    workspace.write("mine/report.html", "mine");
    workspace.write("run/config.toml", "");
    workspace.write("cut/runs.json", "{\"version\":1,");
    for (line, status, cause) in [
        ("--out new --seeds 0", 2, "--seeds must be from 1 to 1000"),
        ("--out new --epochs 0", 2, "--epochs must be from 1"),
        ("--out new --input 20x20x1", 2, "multiples of 16"),
        ("faces --out new --holdout 2", 1, "none can be held out"),
        ("absent --out new", 1, "absent"),
        ("--out mine", 1, "belongs to no experiment"),
        ("--out run", 1, "holds a run of train"),
        ("--out mine/report.html", 1, "is not a folder"),
        ("--out cut", 1, "runs.json\" is damaged"),
    ] {
        reproduce(&workspace, &format!("losses {line}")).assert_ends(status, &[cause]);
    }
    workspace.train("faces --out cut --steps 0").assert_ends(1, &["holds an experiment"]);
    assert!(!workspace.path("new").exists());
    assert_eq!(text(&workspace, "mine/report.html"), "mine");
}

#[test]
fn a_study_that_is_stopped_within_runs_ends_the_same() {
    let input = Some(Shape::new(16, 16, 1));
    let options = Options { seeds: 1, epochs: Some(2), input, ..Options::new(Experiment::Losses) };
    let study = Study::new(options.clone(), options.reading().unwrap().dataset().unwrap()).unwrap();
    let (device, workspace) = (Device::open(DeviceChoice::Cpu).unwrap(), Workspace::new());
    let run = |out: &Path, stops: bool| -> anyhow::Result<Findings> {
        let stop = AtomicBool::new(false);
        study.run(&device, Precision::F32, out, &stop, |_| stop.store(stops, Ordering::Relaxed))
    };
    let whole = run(&workspace.path("whole"), false).unwrap();

    // Each call takes one step, and there are four runs of 14.
    let parts = workspace.path("parts");
    for _ in 0..17 {
        assert!(run(&parts, true).unwrap_err().is::<Stopped>());
    }
    assert!(fs::exists(parts.join("checkpoint.safetensors")).unwrap());
    assert!(text(&workspace, "parts/report.html").contains("Runs to come: 3."));
    assert_eq!(run(&parts, false).unwrap(), whole);
    for name in ["runs.json", "results.csv", "report.html"] {
        assert_eq!(text(&workspace, &format!("parts/{name}")), text(&workspace, &format!("whole/{name}")));
    }
}

#[test]
fn a_device_without_a_clock_leaves_the_cost_unmeasured() {
    let workspace = Workspace::new();
    let mut command =
        workspace.command("reproduce cost --out study --seeds 1 --input 16x16x1 --device cuda --json");
    let found = Finished::from(simulate(&mut command, 80)).json();
    assert_eq!(all(&found["claims"], "verdict"), ["unmeasured"; 14]);
    assert!(rows(&workspace, "study/results.csv").iter().all(|row| row[2..] == [""; 4]));
}
