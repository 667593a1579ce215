//! The release binary on CUDA. The last test needs a real GPU, and the others run on the simulator.

mod common;

use std::collections::BTreeSet;
use std::process::Command;

use common::{Finished, PAPER, Workspace, simulate};
use serde_json::Value;

/// The binary on a simulated card, with the counts of its launches going to `counts.jsonl`.
fn simulated(workspace: &Workspace, card: u32, line: &str) -> Command {
    let mut command = workspace.command(line);
    simulate(&mut command, card).env("FACEKILN_SIM_COUNTS", workspace.path("counts.jsonl"));
    command
}

fn run(workspace: &Workspace, card: u32, line: &str) -> Finished {
    Finished::from(&mut simulated(workspace, card, line))
}

fn launches(workspace: &Workspace) -> Vec<Value> {
    let counts = String::from_utf8(workspace.read("counts.jsonl")).unwrap();
    counts.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

/// Validates a card, and returns the kernels that ran.
fn validate(card: u32) -> BTreeSet<String> {
    let workspace = Workspace::new();
    let finished = run(&workspace, card, "validate --device cuda --json");
    let failures: Vec<&str> =
        finished.stderr.lines().filter(|line| !line.starts_with("ok")).take(30).collect();
    assert_eq!(finished.status, Some(0), "{}", failures.join("\n"));
    assert!(finished.json()["device"].as_str().unwrap().contains("simulator"));
    launches(&workspace).iter().map(|launch| launch["kernel"].as_str().unwrap().to_owned()).collect()
}

/// The kernels that were compiled for an architecture.
fn built_for(architecture: &str) -> BTreeSet<String> {
    let log = std::fs::read_to_string(concat!(env!("OUT_DIR"), "/ptxas.log")).unwrap();
    let ending = format!("' for '{architecture}'");
    log.lines().filter_map(|line| Some(line.strip_suffix(&ending)?.rsplit('\'').next()?.to_owned())).collect()
}

macro_rules! tests {
    ($($test:item)*) => {$(
        #[test]
        #[cfg_attr(not(has_kernels), ignore = "built without nvcc")]
        $test
    )*};
}

tests! {
    fn validation_passes_and_runs_every_kernel_on_turing() {
        assert_eq!(validate(75), built_for("sm_75"));
    }

    fn validation_passes_and_runs_every_kernel_on_an_a100() {
        assert_eq!(validate(80), built_for("sm_80"));
    }

    fn validation_passes_and_runs_every_kernel_on_hopper() {
        assert_eq!(validate(90), built_for("sm_90a"));
    }

    fn validation_passes_on_a_card_with_99_kb_of_shared_memory() {
        assert!(validate(86).is_subset(&built_for("sm_80")));
    }

    fn validation_passes_on_a_card_newer_than_the_kernels() {
        assert!(validate(120).is_subset(&built_for("sm_80")));
    }

    fn training_follows_the_cpu_on_tensor_cores_and_repeats_exactly() {
        for (model, input) in [("resnet18-new", "64x64x1"), ("lmrn", "32x32x1")] {
            let workspace = Workspace::with_faces(&[4, 4, 4]);
            let train = format!("train faces --model {model} --input {input} --batch-size 6 --steps 3 --json {PAPER} --augment noise");
            for out in ["first", "second"] {
                let result = run(&workspace, 90, &format!("{train} --out {out} --kernels sparse")).json();
                assert_eq!(result["precision"], "bf16");
            }
            assert!(workspace.read("first/model.safetensors") == workspace.read("second/model.safetensors"));

            workspace.run(&format!("{train} --out cpu --device cpu")).json();
            let first_loss = |run| workspace.metrics(run, "step")[0]["loss"].as_f64().unwrap();
            assert!((first_loss("first") / first_loss("cpu") - 1.0).abs() < 0.02, "{model}");

            let launches = launches(&workspace);
            let total = |key| launches.iter().map(|launch| launch[key].as_f64().unwrap()).sum::<f64>();
            let (tensor, scalar) = (total("tensor_multiplications"), total("scalar_multiplications"));
            assert!(tensor >= 0.95 * (tensor + scalar), "{model}: {tensor} on tensor cores, {scalar} elsewhere");
        }
    }

    fn a_card_without_bf16_trains_in_f32_and_refuses_bf16() {
        let workspace = Workspace::with_faces(&[3, 3]);
        let train = "train faces --input 16x16x1 --steps 1 --json";
        assert_eq!(run(&workspace, 75, &format!("{train} --out run")).json()["precision"], "f32");
        let refused = run(&workspace, 75, &format!("{train} --out other --precision bf16"));
        assert!(refused.status != Some(0) && refused.stderr.contains("--precision f32"), "{refused:?}");
    }

    fn too_little_device_memory_is_a_clear_error() {
        let workspace = Workspace::with_faces(&[30, 30]);
        let train = "train faces --model lmrn --input 1024x1024x1 --batch-size 56 --kernels plain --out run";
        run(&workspace, 75, train).assert_ends(1, &["too little device memory", "GiB", "--batch-size"]);
        assert!(!workspace.path("run/config.toml").exists());
    }

    fn a_missing_card_is_named() {
        run(&Workspace::new(), 90, "validate --device cuda:7").assert_ends(1, &["there is no cuda:7"]);
    }

    fn a_diverging_run_stops_and_names_the_step() {
        let workspace = Workspace::with_faces(&[4, 4]);
        let train = "train faces --model lmrn --input 16x16x1 --batch-size 4 --steps 6 --optimizer improved-adam --lr 1000 --kernels mma --out run";
        run(&workspace, 90, train).assert_ends(1, &["not finite at step"]);
        assert!(!workspace.path("run/model.safetensors").exists());
    }

    fn the_simulator_gives_no_timings() {
        let profile = "profile --input 16x16x1 --batch-size 2 --kernels mma";
        run(&Workspace::new(), 90, profile).assert_ends(1, &["timing is not supported"]);
    }
}

#[test]
#[ignore = "needs a real GPU"]
fn validation_passes_on_the_installed_gpu() {
    let result = Workspace::new().run("validate --device cuda --json").json();
    assert!(!result["device"].as_str().unwrap().contains("simulator"));
    assert_eq!(result["failed"], 0);
}
