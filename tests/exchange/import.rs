//! What `import` makes of each kind of file, and what it refuses.

use facekiln::data::{Preprocessing, Template};
use facekiln::files::{ImportOptions, import};
use facekiln::tape::Normalisation;
use half::{bf16, f16};
use serde_json::json;

use super::*;

pub const TIMM_CONFIG: &str = r#"{
  "architecture": "resnet18",
  "label_names": ["ann", "bo", "cy"],
  "model_args": {"drop_rate": 0.1},
  "pretrained_cfg": {
    "input_size": [3, 160, 128], "interpolation": "bicubic", "crop_pct": 0.95, "crop_mode": "center",
    "mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]
  }
}"#;

fn imported(workspace: &Workspace, bytes: Vec<u8>) -> SavedModel {
    workspace.write("weights", bytes);
    import(&workspace.path("weights"), &ImportOptions::default()).unwrap().model
}

/// The command fails with each phrase, and leaves no model.
#[track_caller]
fn assert_refused(workspace: &Workspace, line: &str, phrases: &[&str]) {
    workspace.run(&format!("import {line} --out refused")).assert_ends(1, phrases);
    assert!(!workspace.path("refused").exists());
}

#[test]
fn lightcnns_checkpoints_import_from_either_container_with_or_without_module() {
    let workspace = Workspace::new();
    for (model, classes, is_legacy, prefix) in [
        (Model::Lightcnn29, 7, true, "module."),
        (Model::Lightcnn29v2, 11, false, "module."),
        (Model::Lightcnn9, 1, true, ""),
        (Model::Lightcnn9, 2, false, ""),
    ] {
        let network = Architecture::new(model).network(classes, 0.0).unwrap();
        let container = if is_legacy { pickle::legacy } else { pickle::zip };
        workspace
            .write("a.pth.tar", container(&pickle::checkpoint(pickle::state_dict(&network, prefix, &[]))));
        let out = format!("{classes}.safetensors");
        let expected = json!({
            "model": model, "levels": null, "input": "128x128x1", "preprocessing": "stretch", "classes": classes,
            "model_file": out,
        });
        assert_eq!(workspace.run(&format!("import a.pth.tar --out {out} --json")).json(), expected);
        let saved = SavedModel::read(&workspace.path(&out)).unwrap();
        assert!(tensors_of(&saved) == pickle::tensors(&network), "{model}");
        assert_eq!((saved.crop_size, saved.template()), (Some((144, 144)), Some(Template::Lightcnn)));
    }
}

#[test]
fn the_state_dict_of_each_model_is_recognised() {
    let workspace = Workspace::new();
    let lmrn = |levels| Architecture { levels, ..architecture(Model::Lmrn, "16x16x1") };
    let others = [
        architecture(Model::Resnet18New, "64x64x3"),
        architecture(Model::Resnet18, "64x64x1"),
        architecture(Model::Lightcnn29v2, "32x32x3"),
    ];
    for architecture in others.into_iter().chain([2, 3, 4].map(lmrn)) {
        let tensors = state_dict(architecture);
        let model = imported(&workspace, safetensors(&tensors));
        assert_eq!((model.architecture, model.crop_size), (Some(architecture), None));
        assert!(tensors_of(&model) == tensors && model.classes == ["0", "1", "2"], "{architecture:?}");
    }
}

#[test]
fn every_width_of_float_gives_the_same_weights_and_integers_are_refused() {
    fn each<T: bytemuck::Pod>(convert: fn(f32) -> T) -> impl Fn(&[f32]) -> Vec<u8> {
        move |values| bytemuck::cast_slice(&values.iter().map(|&it| convert(it)).collect::<Vec<_>>()).into()
    }
    let (workspace, tensors) = (Workspace::new(), state_dict(small()));
    for file in [
        safetensors_as(&tensors, Dtype::F16, each(f16::from_f32)),
        safetensors_as(&tensors, Dtype::BF16, each(bf16::from_f32)),
        safetensors_as(&tensors, Dtype::F64, each(f64::from)),
    ] {
        assert!(tensors_of(&imported(&workspace, file)) == tensors);
    }
    workspace.write("weights", safetensors_as(&tensors, Dtype::I8, each(|it| it as i8)));
    assert_refused(&workspace, "weights", &["fc1.filter.bias", "I8"]);
}

#[test]
fn a_tensor_that_is_missing_extra_misshapen_or_not_finite_is_named() {
    let (workspace, sound) = (Workspace::new(), state_dict(small()));
    let spoiled = |name: &str, with: Option<(&[usize], f32)>, phrase| {
        let mut tensors = sound.clone();
        tensors.0.remove(name);
        if let Some((sizes, value)) = with {
            tensors.insert(name.into(), sizes, vec![value; sizes.iter().product()]);
        }
        workspace.write("weights", safetensors(&tensors));
        assert_refused(&workspace, "weights", &["\"weights\"", name, phrase]);
    };
    spoiled("features.4.conv.filter.bias", None, "no tensor");
    spoiled("features.2.conv_a.filter.weight", None, "no tensor");
    spoiled("fc2.weight", None, "no tensor");
    spoiled("fc3.weight", Some((&[2], 0.0)), "no use");
    spoiled("fc2.bias", Some((&[4], 0.0)), "needs [3]");
    spoiled("fc2.weight", Some((&[768], 0.0)), "2 dimensions");
    spoiled("fc2.weight", Some((&[0, 256], 0.0)), "empty");
    spoiled("fc2.bias", Some((&[3], f32::NAN)), "not finite");
    spoiled("fc1.filter.weight", Some((&[512, 256], 0.0)), "--input");
    workspace.run("import weights --out oblong --input 16x32x1").assert_ends(0, &[]);
    assert_refused(&workspace, "weights --input 32x32x1", &["fc1.filter.weight", "lightcnn9 at 32x32x1"]);

    let mut resnet = state_dict(Architecture::new(Model::Resnet18));
    resnet.insert("bn1.running_var".into(), &[64], vec![-1.0; 64]);
    workspace.write("weights", safetensors(&resnet));
    assert_refused(&workspace, "weights", &["bn1.running_var", "negative"]);
}

#[test]
fn a_file_that_holds_no_one_whole_network_is_refused() {
    let (workspace, network) = (Workspace::new(), small().network(3, 0.0).unwrap());
    let refused = |bytes: &[u8], phrases: &[&str]| {
        workspace.write("folder/weights", bytes);
        assert_refused(&workspace, "folder/weights", phrases);
    };
    let own = pickle::state_dict(&network, "", &[]);
    for whole in [pickle::legacy(&own), pickle::zip(&own), safetensors(&state_dict(small()))] {
        refused(&whole[..whole.len() - 30], &["folder/weights", "no whole"]);
    }
    refused(b"", &["no whole"]);
    refused(b"<html>Quota exceeded</html>", &["no whole"]);
    refused(&pickle::zip(&pickle::dict([("other", pickle::view(0, &[2], &[1]))])), &["no LightCNN", "other"]);
    let stray = [("stray", pickle::view(0, &[2], &[1]))];
    refused(&pickle::zip(&pickle::state_dict(&network, "module.", &stray)), &["no use", "stray"]);
    let many = 5_000_000;
    let endless = [
        ("fc2.weight", pickle::view(0, &[many, 256], &[0, 0])),
        ("fc2.bias", pickle::view(0, &[many], &[0])),
    ];
    refused(
        &pickle::zip(&pickle::state_dict(&network, "", &endless)),
        &["fc2.weight", "more than the file holds"],
    );
    assert_refused(&workspace, "absent.pth.tar", &["absent.pth.tar"]);
    assert_refused(&workspace, "folder", &["it is a folder"]);

    let other = pickle::state_dict(&small().network(5, 0.0).unwrap(), "_orig_mod.", &[]);
    refused(&pickle::zip(&pickle::dict([("net", own), ("net_ema", other)])), &["--prefix", "net_ema"]);
    assert_refused(&workspace, "folder/weights --prefix ema", &["net_ema"]);
    assert_eq!(workspace.run("import folder/weights --out a --prefix net_ema --json").json()["classes"], 5);
}

#[test]
fn a_call_in_a_pickle_is_never_made() {
    let (workspace, network) = (Workspace::new(), small().network(3, 0.0).unwrap());
    let call = pickle::call("os", "mkdir", [pickle::text("made")]);
    let object = pickle::dict([("model", pickle::state_dict(&network, "", &[])), ("args", call)]);
    workspace.write("weights", pickle::zip(&object));
    workspace.run("import weights --out model").assert_ends(0, &[]);
    assert!(!workspace.path("made").exists());
}

#[test]
fn no_file_is_written_over_and_a_model_is_copied_whole() {
    let (workspace, weights) = (Workspace::new(), safetensors(&state_dict(small())));
    workspace.write("weights", &weights);
    workspace.run("import weights --out weights").assert_ends(1, &["cannot write", "exists"]);
    assert!(workspace.read("weights") == weights);
    workspace.run("import weights --out first").assert_ends(0, &[]);
    workspace.run("import first --out second").assert_ends(0, &["copied"]);
    assert!(workspace.read("first") == workspace.read("second"));
    assert_refused(&workspace, "first --input 16x16x1", &["train --init"]);
}

#[test]
fn a_resnet_is_prepared_as_the_flags_or_timms_config_or_torchvision_say() {
    let (workspace, mut tensors) = (Workspace::new(), state_dict(architecture(Model::Resnet18, "64x64x3")));
    tensors.insert("bn1.num_batches_tracked".into(), &[], vec![9.0]);
    workspace.write("resnet", safetensors(&tensors));
    let chosen = |flags: &str, note: &str| {
        workspace.run(&format!("import resnet --out model {flags}")).assert_ends(0, &[note]);
        let model = SavedModel::read(&workspace.path("model")).unwrap();
        std::fs::remove_file(workspace.path("model")).unwrap();
        let Architecture { input, preprocessing, .. } = model.architecture.unwrap();
        assert_eq!(
            model.network.normalisation() == Normalisation::NONE,
            preprocessing == Preprocessing::Stretch
        );
        format!("{input} {preprocessing:?} {}", model.classes[0])
    };
    assert_eq!(chosen("", "torchvision's"), "224x224x3 Torchvision 0");
    workspace.write("config.json", r#"{"architecture": "another program's"}"#);
    assert_eq!(chosen("--input 32x32x3 --preprocessing stretch", ""), "32x32x3 Stretch 0");
    assert_refused(&workspace, "resnet --input 32x32x1 --preprocessing stretch", &["conv1.weight"]);

    workspace.write("config.json", format!("\u{feff}{TIMM_CONFIG}"));
    assert_eq!(chosen("", "config.json"), "160x128x3 Timm ann");
    workspace.write("config.json", TIMM_CONFIG.replace("bicubic", "bilinear").replace("0.95", "0.875"));
    assert_eq!(chosen("--input 64x64x3", ""), "64x64x3 Torchvision ann");
    for (sound, other, phrase) in [
        ("0.95", "0.875", "crop of 0.875"),
        ("0.485", "0.5", "mean [0.5,"),
        ("center", "border", "border"),
        ("resnet18", "resnetblur18", "resnetblur18"),
        ("drop_rate", "output_stride", "output_stride"),
        ("\"mean\"", "", "line 7"),
    ] {
        workspace.write("config.json", TIMM_CONFIG.replace(sound, other));
        assert_refused(&workspace, "resnet", &["config.json", phrase, "--preprocessing"]);
    }
    assert_eq!(chosen("--preprocessing timm", "ignoring"), "224x224x3 Timm 0");
}

#[test]
#[cfg(target_os = "linux")]
fn a_small_pickle_that_unpacks_to_80_gb_is_refused() {
    // Each tensor's name starts with the one long key.
    let (workspace, key) = (Workspace::new(), vec![b'k'; 4 << 20]);
    let tensors = pickle::view(0, &[1], &[1]).repeat(20_000);
    let object = [b"}X", &(key.len() as u32).to_le_bytes()[..], &key, b"(", &tensors, b"ls"].concat();
    workspace.write("small.pth", pickle::zip(&object));
    let program = env!("CARGO_BIN_EXE_facekiln");
    let mut import = workspace.limited("ulimit -v 8000000 &&", program, "import small.pth --out model");
    common::Finished::from(&mut import).assert_ends(1, &["small.pth", "unpacks past the limit"]);
}
