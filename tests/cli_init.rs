//! `facekiln train --init`

mod common;

use std::collections::BTreeMap;
use std::fs;

use common::Workspace;
use safetensors::SafeTensors;

const TRAIN: &str = "train --device cpu --json";

fn tensors(workspace: &Workspace, run: &str) -> BTreeMap<String, Vec<u8>> {
    let bytes = workspace.read(&format!("{run}/model.safetensors"));
    let file = SafeTensors::deserialize(&bytes).unwrap();
    file.iter()
        .filter(|(name, _)| !name.ends_with("tracked"))
        .map(|(name, it)| (name.into(), it.data().into()))
        .collect()
}

#[test]
fn the_backbone_is_kept_and_the_head_only_for_the_same_people() {
    let workspace = Workspace::with_faces(&[3, 3, 3]);
    let train =
        |line: &str, phrases: &[&str]| workspace.run(&format!("{TRAIN} {line}")).assert_ends(0, phrases);
    train("--out many --model resnet18 --input 16x16x1 --steps 2 --seed 5", &["16 people"]);
    let new_head = ["the backbone is kept, with a new head for 3 people", "resnet18 at 16x16x1"];
    train("faces --out three --init many/model.safetensors --steps 0", &new_head);
    train("faces --out fresh --model resnet18 --input 16x16x1 --steps 0", &[]);
    let [many, three, fresh] = ["many", "three", "fresh"].map(|run| tensors(&workspace, run));
    for (name, values) in &three {
        assert!(*values == (if name.starts_with("fc.") { &fresh } else { &many })[name], "{name}");
    }

    train("--config three/config.toml --out tuned --steps 3 --checkpoint-every 2", &new_head);
    train(
        "faces --out same --init tuned/model.safetensors --steps 0 --input 32x32x1",
        &["the head are kept"],
    );
    let tuned = tensors(&workspace, "tuned");
    assert!(tensors(&workspace, "same") == tuned && tuned["conv1.weight"] != three["conv1.weight"]);

    // Once there is a checkpoint, the first model is no longer needed.
    for name in ["many/model.safetensors", "tuned/model.safetensors"] {
        fs::remove_file(workspace.path(name)).unwrap();
    }
    train("--out tuned --resume", &["resuming after step 2"]);
    assert!(tensors(&workspace, "tuned") == tuned);

    fs::rename(workspace.path("faces/p0"), workspace.path("faces/other")).unwrap();
    train("faces --out renamed --init tuned/model.safetensors --steps 0", &new_head);
}

#[test]
fn nothing_that_the_first_run_trained_on_is_held_out() {
    let workspace = Workspace::with_faces(&[5, 5]);
    let held_out = |run: &str| -> Vec<String> {
        let record = String::from_utf8(workspace.read(&format!("{run}/images.jsonl"))).unwrap();
        record.lines().filter(|line| line.contains("\"held_out\":true")).map(String::from).collect()
    };
    workspace.train("faces --out first --steps 0").json();
    let tune =
        format!("{TRAIN} faces --init first/model.safetensors --steps 0 --seed 7 --holdout 2 --out second");
    workspace.run(&tune).assert_ends(0, &["trained on 8 of these images", "2 held out"]);
    assert_eq!(held_out("second"), held_out("first"));

    fs::remove_file(workspace.path("first/images.jsonl")).unwrap();
    workspace.run(&format!("{tune} --resume")).assert_ends(0, &["already finished"]);
}

#[test]
fn a_model_that_does_not_fit_is_refused_and_never_leaves_random_weights() {
    let workspace = Workspace::with_faces(&[2, 2]);
    workspace.run(&format!("{TRAIN} faces --out first --model lmrn --input 16x16x1 --steps 0")).json();
    let mut model = workspace.read("first/model.safetensors");
    workspace.write("half.safetensors", &model[..model.len() / 2]);
    *model.last_chunk_mut().unwrap() = f32::NAN.to_le_bytes();
    workspace.write("nan.safetensors", model);
    for (flags, phrase) in [
        ("missing.safetensors", "No such file"),
        ("first", "it is a folder"),
        ("half.safetensors", "it is no whole safetensors file"),
        ("nan.safetensors", "is not finite"),
        (
            "first/model.safetensors --model resnet18",
            "which holds lmrn with 3 levels at 16x16x1: it has no tensor",
        ),
        ("first/model.safetensors --levels 2", "no use for its tensor \"stage.0.weight\""),
        ("first/model.safetensors --input 32x32x1", "is [512, 128], where the network needs [512, 512]"),
    ] {
        let named = format!("cannot start from \"{}\"", flags.split(' ').next().unwrap());
        workspace.run(&format!("{TRAIN} faces --out run --init {flags}")).assert_ends(1, &[&named, phrase]);
        assert!(!workspace.path("run").exists());
    }
}

#[test]
fn a_rate_of_1000_keeps_the_last_good_checkpoint_for_a_new_start() {
    // Batch norm keeps a ResNet's values finite.
    for (model, cause) in [("lmrn", "not finite"), ("resnet18-new", "has diverged")] {
        let workspace = Workspace::with_faces(&[4, 4, 4]);
        let run = |line: &str| workspace.run(&format!("{TRAIN} {line}"));
        let failed = run(&format!(
            "faces --out run --model {model} --input 16x16x1 --batch-size 6 --lr 1000 --checkpoint-every 1"
        ));
        let sound = workspace.metrics("run", "step").len();
        let named = format!("at step {}:", sound + 1);
        failed.assert_ends(1, &[cause, &named, "before that step is \"run/checkpoint.safetensors\""]);
        run("--out run --resume").assert_ends(1, &[&format!("resuming after step {sound} "), &named]);
        assert!(!workspace.path("run/model.safetensors").exists());

        let again = run("faces --out again --init run/checkpoint.safetensors --steps 0 --holdout 0");
        again.assert_ends(0, &["the head are kept", &format!("{model} at 16x16x1")]);
    }
}
