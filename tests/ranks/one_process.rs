//! `--accumulate`, `--warmup` and `--clip` on the CPU.

use std::fs;

use crate::common::Workspace;
use crate::{distance, gap};

const TRAIN: &str = "train faces --device cpu --json --model lightcnn9 --input 16x16x1 --optimizer sgd";

#[test]
fn accumulating_gives_the_weights_of_one_large_batch() {
    let workspace = Workspace::with_faces(&[3, 3, 5]);
    let train = format!("{TRAIN} --loss center --dropout 0.5 --augment noise,crop --lr 0.01");
    for flags in [
        "start --steps 0",
        "whole --steps 3 --batch-size 12",
        "parts --steps 3 --batch-size 4 --accumulate 3",
    ] {
        workspace.run(&format!("{train} --out {flags}")).json();
    }
    let gap = gap(&workspace, ["parts", "whole", "start"]);
    assert!(gap < 1e-4, "{gap}");
}

#[test]
fn a_clipped_step_of_sgd_is_as_long_as_the_warmed_rate_times_the_limit() {
    let workspace = Workspace::with_faces(&[3, 3]);
    workspace.write("mine.toml", "warmup = 4\nclip = 0.25\naccumulate = 2\nlr = 2\nbatch-size = 2");
    for flags in ["start --steps 0", "run --steps 1"] {
        workspace.run(&format!("{TRAIN} --config mine.toml --out {flags}")).json();
    }
    let length = distance(&workspace, ["start", "run"]);
    assert!((length / (2.0 / 4.0 * 0.25) - 1.0).abs() < 1e-4, "{length}");
}

#[test]
fn all_three_resume_exactly_and_may_not_change() {
    let workspace = Workspace::with_faces(&[3, 3, 5]);
    let flags = "--steps 5 --batch-size 2 --accumulate 2 --warmup 4 --clip 0.5 --checkpoint-every 3 --stream";
    assert_eq!(workspace.run(&format!("{TRAIN} {flags} --out run")).json()["batches"], 2);
    let files = || ["model.safetensors", "metrics.jsonl"].map(|name| workspace.read(&format!("run/{name}")));
    let unbroken = files();
    fs::remove_file(workspace.path("run/model.safetensors")).unwrap();
    let resume = "train --device cpu --out run --resume";
    for (flag, was) in [("--accumulate", 2.0), ("--warmup", 4.0), ("--clip", 0.5)] {
        workspace
            .run(&format!("{resume} {flag} 3"))
            .assert_ends(1, &[&format!("{flag} was {was} and is now 3")]);
    }
    workspace.run(resume).assert_ends(0, &["resuming after step 3"]);
    assert!(files() == unbroken);
}

#[test]
fn what_cannot_be_done_is_refused_and_nothing_is_written() {
    let workspace = Workspace::with_faces(&[3, 3]);
    for (flags, status, cause) in [
        ("--clip -1", 2, "--clip must be above 0"),
        ("--accumulate 0", 2, "--accumulate"),
        ("--accumulate 100 --as-gpus 100", 2, "from 1 to 4096"),
        ("--accumulate 5", 1, "too few for 5 batches"),
        ("--gpus 2", 2, "an NVIDIA GPU each"),
    ] {
        workspace.run(&format!("{TRAIN} --out run {flags}")).assert_ends(status, &[cause]);
    }
    let launched = |flags: &str| {
        let mut command = workspace.command(&format!("{TRAIN} --steps 0 --out run {flags}"));
        crate::common::Finished::from(command.envs([("RANK", "1"), ("WORLD_SIZE", "2"), ("LOCAL_RANK", "1")]))
    };
    launched("").assert_ends(2, &["an NVIDIA GPU each"]);
    launched("--gpus 2").assert_ends(2, &["torchrun has started 2 ranks"]);
    assert!(!workspace.path("run").exists());
    launched("--alone").json();
}
