//! What `facekiln train` does with good input.

mod common;

use common::{Finished, PAPER, QUICK, Workspace};
use facekiln::models::{Architecture, Model};
use facekiln::tape::Shape;
use safetensors::{Dtype, SafeTensors};
use serde_json::{Value, json};

fn number(value: &Value) -> f64 {
    value.as_f64().unwrap()
}

fn floats(model: &[u8], name: &str) -> Vec<f32> {
    bytemuck::pod_collect_to_vec(SafeTensors::deserialize(model).unwrap().tensor(name).unwrap().data())
}

#[test]
fn the_defaults_learn_the_generated_faces() {
    let result = Workspace::new().train("--out run --min-steps 140").json();
    assert_eq!(result["steps"], 140);
    assert!(number(&result["accuracy"]) >= 0.9, "{result}");
}

#[test]
fn the_papers_recipe_learns_them_and_its_metrics_add_up() {
    let workspace = Workspace::new();
    let finished = workspace.train(&format!("--out run --epochs 4 {PAPER} --augment noise"));
    finished.assert_ends(0, &["device: cpu, precision: f32", "epoch 4/4", "images/s", "left"]);
    let result = finished.json();
    for (key, expected) in [("classes", 16), ("train_images", 112), ("holdout_images", 16), ("steps", 72)] {
        assert_eq!(result[key], expected, "{key}");
    }
    assert!(number(&result["accuracy"]) >= 0.9, "{result}");

    let (steps, epochs) = (workspace.metrics("run", "step"), workspace.metrics("run", "epoch"));
    assert!(steps.iter().map(|step| step["step"].as_u64().unwrap()).eq(1..=72));
    assert_eq!((number(&steps[0]["lr"]), number(&steps[36]["lr"])), (2e-4, 1e-4));
    let last_mean = steps[54..].iter().map(|step| number(&step["loss"])).sum::<f64>() / 18.0;
    assert!((last_mean / number(&result["loss"]) - 1.0).abs() < 1e-6, "{last_mean} {result}");
    assert_eq!((&epochs[3]["loss"], &epochs[3]["accuracy"]), (&result["loss"], &result["accuracy"]));
    assert!(last_mean < number(&epochs[0]["loss"]) / 2.0);
    let [softmax, center, triplet, penalty, total] =
        ["softmax", "center", "triplet", "penalty", "loss"].map(|term| number(&steps[5][term]));
    assert!((softmax + 8.0 * center + 6.0 * (triplet + penalty) - total).abs() < 1e-4, "{}", steps[5]);
}

#[test]
fn the_lightcnn_family_starts_near_the_log_of_the_class_count_and_falls() {
    let workspace = Workspace::with_faces(&[3, 3, 3]);
    for model in ["lmrn", "lightcnn29"] {
        workspace.train(&format!("faces --out {model} --model {model} --steps 25 --holdout 0")).json();
        let softmax: Vec<f64> =
            workspace.metrics(model, "step").iter().map(|step| number(&step["softmax"])).collect();
        assert!((softmax[0] - 3.0_f64.ln()).abs() < 0.1, "{model}: {softmax:?}");
        assert!(softmax[22..].iter().all(|&late| late < softmax[0]), "{model}: {softmax:?}");
    }
}

#[test]
fn the_saved_config_repeats_a_run_to_the_byte_on_any_thread_count() {
    let workspace = Workspace::with_faces(&[4, 4, 3]);
    let flags = "--steps 7 --batch-size 5 --augment noise,crop,mirror --weight-decay 1e-4 --seed 3";
    workspace.train(&format!("faces --out first {flags} --threads 1")).json();
    let mut elsewhere =
        workspace.command("--device cpu --threads 3 train --config config.toml --out ../second");
    Finished::from(elsewhere.current_dir(workspace.path("first"))).assert_ends(0, &[]);
    for file in ["config.toml", "metrics.jsonl", "model.safetensors"] {
        assert!(
            workspace.read(&format!("first/{file}")) == workspace.read(&format!("second/{file}")),
            "{file}"
        );
    }
    workspace.train("--config first/config.toml --out third --seed 4").json();
    assert_ne!(workspace.metrics("first", "step"), workspace.metrics("third", "step"));
}

#[test]
fn zero_steps_save_the_starting_weights_with_their_metadata() {
    let workspace = Workspace::with_faces(&[2, 2]);
    let result =
        workspace.train("faces --out run --steps 0 --holdout 0 --seed 9 --model lmrn --levels 2").json();
    assert_eq!([&result["loss"], &result["accuracy"]], [&Value::Null; 2]);

    let model = workspace.read("run/model.safetensors");
    let architecture =
        Architecture { levels: 2, input: Shape::new(32, 32, 1), ..Architecture::new(Model::Lmrn) };
    let network = architecture.network(2, 0.5).unwrap();
    assert_eq!(SafeTensors::deserialize(&model).unwrap().len(), network.parameters().len());
    for (parameter, values) in network.parameters().iter().zip(network.starting_weights(9)) {
        assert!(floats(&model, &parameter.name) == values, "{}", parameter.name);
    }
    let metadata = SafeTensors::read_metadata(&model).unwrap().1.metadata().clone().unwrap();
    let entries = ["format_version", "model", "levels", "input", "classes"].map(|key| metadata[key].as_str());
    assert_eq!(entries, ["1", "lmrn", "2", "32x32x1", r#"["p0","p1"]"#]);
    assert_eq!(serde_json::from_str::<Value>(&metadata["preprocessing"]).unwrap()["resize"], "36x36x1");
}

#[test]
fn each_batch_norm_counts_the_steps_and_an_epoch_may_end_early() {
    let workspace = Workspace::with_faces(&[3, 3]);
    let result = workspace.train("faces --out run --steps 4 --batch-size 4 --augment noise").json();
    let last_step = &workspace.metrics("run", "step")[3];
    assert_eq!(last_step["epoch"], 2);
    assert_eq!(number(&last_step["loss"]) as f32, number(&result["loss"]) as f32);

    let model = workspace.read("run/model.safetensors");
    let mut counters = SafeTensors::deserialize(&model).unwrap().tensors();
    counters.retain(|(name, _)| name.ends_with(".num_batches_tracked"));
    assert_eq!(counters.len(), 20);
    for (_, counter) in counters {
        assert_eq!(
            (counter.dtype(), counter.shape(), counter.data()),
            (Dtype::I64, &[][..], &4_i64.to_le_bytes()[..])
        );
    }
}

#[test]
fn the_triplet_loss_leaves_the_class_means_in_the_classifier() {
    let workspace = Workspace::with_faces(&[8; 4]);
    let length = |row: &[f32]| row.iter().map(|value| value * value).sum::<f32>().sqrt();
    for (run, flag) in [("unit", ""), ("raw", "--raw-features")] {
        let result = workspace
            .train(&format!("faces --out {run} --loss triplet --optimizer improved-adam --augment noise --epochs 4 --holdout 2 {flag}"))
            .json();
        assert!(number(&result["accuracy"]) >= 0.75, "{result}");
        assert_eq!(workspace.metrics(run, "step")[0]["softmax"], Value::Null);
        let model = workspace.read(&format!("{run}/model.safetensors"));
        for (row, bias) in floats(&model, "fc.weight").chunks(512).zip(floats(&model, "fc.bias")) {
            match run {
                "unit" => assert!((length(row) - 1.0).abs() < 1e-5 && bias == 0.0),
                _ => assert!((-2.0 * bias / length(row).powi(2) - 1.0).abs() < 1e-5),
            }
        }
    }
}

#[test]
fn a_batch_of_one_trains_and_reports_that_it_has_no_triplets() {
    let finished =
        Workspace::with_faces(&[3, 3]).train("faces --out run --model lmrn --batch-size 1 --steps 3");
    finished.assert_ends(0, &["no valid triplets in 3 of 3 steps"]);
}

#[test]
fn a_small_set_shrinks_the_batch_and_keeps_a_person_with_one_image() {
    let finished =
        Workspace::with_faces(&[4, 1, 2]).train("faces --out run --epochs 1 --holdout 2 --augment none");
    finished.assert_ends(0, &["2 of 3 people have too few", "shrinks to 6"]);
    let result = finished.json();
    assert_eq!(json!([result["train_images"], result["holdout_images"], result["steps"]]), json!([5, 2, 1]));
}

#[test]
fn every_loss_optimizer_and_schedule_runs_on_colour_input() {
    let workspace = Workspace::with_faces(&[3, 3]);
    for (run, (flags, rates)) in [
        ("--loss softmax --optimizer sgd --schedule step", [1e-2, 1e-3]),
        ("--loss center --optimizer adam --schedule constant", [4e-4, 4e-4]),
        ("--loss joint --optimizer improved-adam --rate-memory per-weight --lr 1e-5", [1e-5, 5e-6]),
    ]
    .into_iter()
    .enumerate()
    {
        workspace
            .run(&format!("train faces --device cpu --input 16x32x3 --steps 2 --json --out {run} {flags}"))
            .json();
        let steps = workspace.metrics(&run.to_string(), "step");
        assert!(steps.iter().map(|step| number(&step["lr"])).eq(rates), "{flags}: {steps:?}");
    }
}

#[test]
fn a_run_finishes_with_both_outputs_closed() {
    let workspace = Workspace::with_faces(&[2, 2]);
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let mut command = workspace.command(&format!("train faces {QUICK} --out run --steps 2"));
    assert_eq!(command.stdout(writer.try_clone().unwrap()).stderr(writer).status().unwrap().code(), Some(0));
    assert!(workspace.path("run/model.safetensors").exists());
}

#[test]
fn a_setting_without_effect_is_noted_and_dropped() {
    let workspace = Workspace::with_faces(&[2, 2]);
    workspace.write("gpu.toml", "kernels = 'wgmma'");
    let plain = "faces --model lightcnn29 --loss softmax --steps 1";
    let idle = "--levels 1 --momentum 0.5 --noise-sigma 0.05 --margin 1 --center-weight 2 --raw-features";
    assert!(!workspace.train(&format!("{plain} --out plain")).stderr.contains("ignoring"));
    let finished = workspace.train(&format!("{plain} --out idle {idle} --config gpu.toml"));
    for flag in idle.split(' ').filter(|word| word.starts_with("--")).chain(["--kernels"]) {
        finished.assert_ends(0, &[&format!("ignoring {flag}: it has an effect only with")]);
    }
    for file in ["config.toml", "model.safetensors"] {
        assert!(
            workspace.read(&format!("plain/{file}")) == workspace.read(&format!("idle/{file}")),
            "{file}"
        );
    }
}

#[test]
fn the_last_of_a_repeated_flag_wins_and_adam_takes_two_decay_rates() {
    let workspace = Workspace::with_faces(&[2, 2]);
    let line = "faces --out other --out run --steps 9 --steps 1 --device cpu --optimizer adam --decay-rates 0.5,0.25";
    assert_eq!(workspace.train(line).json()["steps"], 1);
    let config = String::from_utf8(workspace.read("run/config.toml")).unwrap();
    assert!(config.contains("decay-rates = [0.5, 0.25, 0.9]"), "{config}");
}

#[test]
fn a_rate_of_zero_leaves_the_weights_as_they_started() {
    let workspace = Workspace::with_faces(&[2, 2]);
    let weights = |run: &str, flags: &str| {
        workspace.train(&format!("faces --model lmrn --out {run} {flags}")).json();
        floats(&workspace.read(&format!("{run}/model.safetensors")), "fc2.weight")
    };
    let start = weights("start", "--steps 0");
    for optimizer in ["improved-adam", "adam", "sgd"] {
        assert!(
            weights(optimizer, &format!("--optimizer {optimizer} --lr 0 --steps 2")) == start,
            "{optimizer}"
        );
    }
}

#[test]
fn the_first_people_are_named_and_what_is_ignored_is_counted() {
    let workspace = Workspace::with_faces(&[2, 2, 2]);
    workspace.write("faces/a\x1b[2J/1.pgm", workspace.read("faces/p0/0.pgm"));
    for name in ["faces/README", "faces/raw/1.cr3", "faces/raw/2.cr3", "faces/p0/.DS_Store"] {
        workspace.write(name, "no image");
    }
    std::fs::create_dir(workspace.path("faces/empty")).unwrap();
    let lines = [
        r#"4 people ("a\u{1b}[2J", "p0", "p1", ...)"#,
        r#"ignoring 3 files (such as "faces/raw/1.cr3") and 2 subfolders without images (such as "faces/empty")"#,
    ];
    workspace.train("faces --out run --steps 0").assert_ends(0, &lines);
}
