//! `facekiln profile`, `validate`, `doctor` and `completions`.

mod common;

use std::process::Command;

use common::{Finished, QUICK, Workspace, simulate};
use serde_json::{Value, json};

#[test]
fn profile_gives_a_row_for_each_batch_size() {
    let flags = "--model lmrn --levels 2 --loss center --optimizer sgd --classes 5 --batch-size 3,1";
    let finished = Workspace::new().run(&format!("--json profile {QUICK} {flags}"));
    finished.assert_ends(0, &["device: cpu, precision: f32"]);
    let rows = finished.json();
    assert_eq!(rows.as_array().unwrap().len(), 2);
    for (row, batch) in [(&rows[0], 3.0), (&rows[1], 1.0)] {
        let number = |key: &str| row[key].as_f64().unwrap();
        assert_eq!((row["model"].as_str(), number("batch_size")), (Some("lmrn"), batch));
        assert!(
            ["forward_ms", "backward_ms", "update_ms", "step_ms"].iter().all(|key| number(key) > 0.0),
            "{row}"
        );
        assert!(number("step_spread_ms") >= 0.0 && number("peak_memory_bytes") > 0.0, "{row}");
        assert!(["watts", "joules_per_image", "limits"].iter().all(|key| row[key].is_null()), "{row}");
        assert!((number("images_per_second") * number("step_ms") / 1e3 - batch).abs() < 1e-9, "{row}");
    }
}

#[test]
fn profile_names_each_instruction_and_counts_its_work() {
    let workspace = Workspace::new();
    let line = format!("--json profile {QUICK} --model lmrn --batch-size 2 --layers --trace trace.json");
    let rows = workspace.run(&line).json();
    let layers = rows[0]["layers"].as_array().unwrap();
    let find = |layer: &str, pass: &str| layers.iter().find(|it| it["layer"] == layer && it["pass"] == pass);

    // 25 taps of one channel, which the device pads to 32.
    let stem = find("conv1.filter", "forward").unwrap();
    assert_eq!(
        (&stem["operation"], &stem["flops"]),
        (&json!("conv+mfm+pool"), &json!(2 * 2 * 32 * 32 * 96 * 25))
    );
    assert_eq!(
        stem["convolution"],
        json!({ "input": "32x32x1", "filters": 96, "size": 5, "stride": 1, "padding": 2 })
    );
    assert_eq!(find("conv1.filter", "weight-gradient").unwrap()["flops"], stem["flops"]);
    assert!(find("conv1.filter", "data-gradient").is_none() && find("optimizer", "update").is_some());

    // At stride 8 it reads 4 pixels of each image: those, its filters, the residual and its output.
    let root = find("root", "forward").unwrap();
    assert_eq!(root["bytes"], 4 * (2 * 4 * 48 + 48 * 128 + 2 * 2 * 4 * 128));
    let number = |key: &str| root[key].as_f64().unwrap();
    assert!((number("tflops") * 1e12 * number("ms") / 1e3 / number("flops") - 1.0).abs() < 1e-9, "{root}");
    assert!(root["share_of_limit"].is_null());

    let trace: Value = serde_json::from_slice(&workspace.read("trace.json")).unwrap();
    let (title, slices) = trace["traceEvents"].as_array().unwrap().split_first().unwrap();
    assert_eq!(title["args"]["name"], "lmrn, training at batch 2, in f32 on cpu");
    assert!(slices.iter().map(|slice| &slice["args"]).eq(layers));
    for pair in slices.windows(2) {
        let [start, length, next] =
            [&pair[0]["ts"], &pair[0]["dur"], &pair[1]["ts"]].map(|it| it.as_f64().unwrap());
        assert!((0.0..0.002).contains(&(next - start - length)), "{pair:?}");
    }
}

#[test]
fn profile_times_inference_with_its_norms_folded() {
    let finished = Workspace::new().run(&format!("profile {QUICK} --batch-size 1 --inference --layers"));
    finished.assert_ends(0, &[]);
    for phrase in
        ["inference at batch 1, in f32 on cpu", "unmeasured", "limits: unknown", "conv+norm+add+relu"]
    {
        assert!(finished.stdout.contains(phrase), "no {phrase:?} in:\n{}", finished.stdout);
    }
    assert_eq!(finished.stdout.matches("conv+norm").count(), 20);
    assert!(
        !finished.stdout.contains("gradient") && !finished.stdout.contains(" norm"),
        "{}",
        finished.stdout
    );
}

#[test]
fn profile_refuses_a_trace_that_it_cannot_write_before_it_times_anything() {
    let finished = Workspace::new().run(&format!("profile {QUICK} --trace missing/trace.json"));
    finished.assert_ends(1, &["cannot write the trace to missing/trace.json"]);
    assert_eq!(finished.stdout, "");
}

#[test]
fn profile_checks_every_flag_before_it_times_anything() {
    for (flags, phrase) in [
        ("--batch-size 4,0", "--batch-size"),
        ("--levels 2", "lmrn"),
        ("--classes 1", "--classes"),
        ("--inference --loss center", "--inference"),
    ] {
        let finished = Workspace::new().run(&format!("profile {QUICK} {flags}"));
        finished.assert_ends(2, &[phrase]);
        assert_eq!(finished.stdout, "");
    }
}

#[test]
fn validate_counts_its_checks_and_shows_each_error_beside_its_bound() {
    let workspace = Workspace::new();
    let result = workspace.run("validate --device cpu --only f32/dropout --json").json();
    let passed = result["passed"].as_u64().unwrap() as usize;
    assert!(passed > 0 && result["failed"] == 0 && result["device"] == "cpu", "{result}");

    let text = workspace.run("validate --device cpu --only f32/dropout").stdout;
    assert_eq!(text.lines().filter(|line| line.contains("error") && line.contains("bound")).count(), passed);
    assert!(text.ends_with(&format!("{passed} passed, 0 failed\n")), "{text}");
}

#[test]
fn validate_does_not_pass_when_it_checks_nothing() {
    Workspace::new().run("validate --device cpu --only nonsense").assert_ends(1, &["nonsense"]);
}

/// The status and the detail of one of `doctor`'s findings.
fn finding(finished: &Finished, topic: &str) -> String {
    let result: Value = serde_json::from_str(&finished.stdout).unwrap();
    assert_eq!(finished.status, Some((result["problems"] != 0).into()), "{result}");
    let found = result["findings"].as_array().unwrap().iter().find(|it| it["topic"] == topic);
    found.map(|it| format!("{} {}", it["status"].as_str().unwrap(), it["detail"])).unwrap_or_default()
}

#[test]
fn doctor_finds_no_problem_without_a_gpu_and_names_a_wrong_setting() {
    let workspace = Workspace::new();
    let doctor = |vectors| {
        let hidden = [("CUDA_VISIBLE_DEVICES", ""), ("FACEKILN_VECTORS", vectors)];
        Finished::from(workspace.command("doctor --json").envs(hidden))
    };
    let sound = doctor("");
    sound.assert_ends(0, &[]);
    let driver = finding(&sound, "driver");
    assert!(driver.starts_with("note") && driver.contains("runs on the CPU"), "{driver}");
    assert_eq!(finding(&sound, "cuda:0"), "");
    assert_eq!(finding(&sound, "kernels").starts_with("ok"), cfg!(has_kernels));
    let cpu = finding(&doctor("wide"), "cpu");
    assert!(cpu.starts_with("problem") && cpu.contains("avx2 or none"), "{cpu}");
}

#[test]
#[cfg_attr(not(has_kernels), ignore = "built without nvcc")]
fn doctor_says_what_each_card_can_run() {
    let workspace = Workspace::new();
    let doctor = |card| Finished::from(simulate(&mut workspace.command("doctor --json"), card));
    for (card, can) in
        [(75, "free; f32; kernels plain\""), (90, "bf16 and f32; kernels plain, mma, wgmma, sparse")]
    {
        let found = finding(&doctor(card), "cuda:0");
        assert!(found.starts_with("ok") && found.contains(can), "{found}");
    }
    // The simulator has no such card, and answers as a driver without one does.
    assert!(finding(&doctor(1), "driver").contains("shows no GPU"));
}

#[test]
fn bash_completes_commands_and_their_values() {
    let workspace = Workspace::new();
    workspace.write("script", workspace.run("completions bash").stdout);
    let complete = |words: &str| {
        let ask = "source $0; COMP_WORDS=(facekiln $1); COMP_CWORD=$((${#COMP_WORDS[@]} - 1)); \
                   _facekiln facekiln ${COMP_WORDS[COMP_CWORD]} ${COMP_WORDS[COMP_CWORD - 1]}; echo ${COMPREPLY[@]}";
        Finished::from(Command::new("bash").args(["-c", ask]).arg(workspace.path("script")).arg(words)).stdout
    };
    assert_eq!(complete("tr"), "train\n");
    assert_eq!(complete("train --model lm"), "lmrn\n");
    assert_eq!(complete("doctor --js"), "--json\n");
}
