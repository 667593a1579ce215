//! Imported and exported models against PyTorch, timm and ONNX Runtime.

use std::fs;
use std::path::Path;

use facekiln::backend::Device;
use facekiln::data::{Framing, Images};
use facekiln::eval::{Embedder, Views};
use facekiln::files::{Outputs, SavedModel, export_onnx};
use facekiln::models::Model;
use facekiln::tape::{Layer, Normalisation, Shape, Tape, Window};
use serde_json::Value;

use super::common::{Workspace, assert_success, python};

/// Saves the engine's embeddings of a case's images, at batch 1 and 5.
fn embed(model: &SavedModel, case: &Path) {
    let images = Images::unlabelled(&case.join("images"), None).unwrap();
    for batch in [1, 5] {
        let mut embedder = Embedder::with_batch(&Device::CPU, model, None, batch).unwrap();
        let rows = embedder.embed(&images, Views::Plain, &|_, _| {}).unwrap().rows;
        ndarray_npy::write_npy(case.join(format!("facekiln-{batch}.npy")), &rows).unwrap();
    }
}

/// What no built-in model has: a pool with a mean and padding, a norm and a convolution on a vector.
fn own_model() -> SavedModel {
    let (input, mut tape) = (Shape::new(9, 14, 3), Tape::new());
    let normalisation = Normalisation { mean: [0.1, 0.5, 0.7], deviation: [0.3, 0.2, 0.4] };
    let mut x = tape.normalised_image(input, normalisation);
    x = tape.conv(x, Layer::new("stem", 10), Window::centred(5, 1));
    x = tape.max_plus_mean_pool(x, Window::centred(3, 2));
    x = tape.dropout(x, 0.5);
    let mean = tape.average_pool(x);
    x = tape.linear(x, Layer::new("linear", 10).without_bias());
    x = tape.batch_norm(x, "norm");
    x = tape.add(x, mean);
    x = tape.conv(x, Layer::new("point", 12), Window::POINT);
    x = tape.mfm(x);
    let network = tape.classify(x, 0.5, Layer::new("head", 2)).unwrap();
    SavedModel {
        architecture: None,
        weights: network.starting_weights(0),
        network,
        framing: Framing::exact(input),
        classes: vec!["0".into(), "1".into()],
        steps: 0,
        crop_size: None,
        threshold: None,
    }
}

#[test]
#[ignore = "needs PyTorch: run `make parity`"]
fn embeddings_agree_with_pytorch_and_onnx_runtime_at_batch_1_and_5() {
    let workspace = Workspace::new();
    let cases = workspace.path("");
    assert_success(&python("exchange.py", &["save".as_ref(), &cases]));
    let mut models = Vec::new();
    for (name, expected) in
        serde_json::from_slice::<Value>(&workspace.read("cases.json")).unwrap().as_object().unwrap()
    {
        let found = workspace.run(&format!("import {name}/weights --out {name}/model --json")).json();
        for (key, expected) in expected.as_object().unwrap() {
            assert_eq!(&found[key], expected, "{key} of {name}");
        }
        workspace.run(&format!("export {name}/model --out {name}/model.onnx")).assert_ends(0, &[]);
        let model = SavedModel::read(&cases.join(name).join("model")).unwrap();
        embed(&model, &cases.join(name));
        models.push(model.architecture.unwrap().model);
        ["weights", "model"].iter().for_each(|file| fs::remove_file(cases.join(name).join(file)).unwrap());
    }
    assert!(Model::ALL.iter().all(|model| models.contains(model)));
    embed(&own_model(), &cases.join("own"));
    export_onnx(&own_model(), Outputs::EmbeddingAndLogits, &cases.join("own/model.onnx")).unwrap();

    let output = python("exchange.py", &["compare".as_ref(), &cases]);
    assert_success(&output);
    assert_eq!(String::from_utf8_lossy(&output.stdout).lines().count(), models.len() + 1);
}

#[test]
#[ignore = "needs timm, and downloads its weights: run `make parity`"]
fn timms_resnet18_gives_timms_features() {
    assert_success(&python("timm_features.py", &[env!("CARGO_BIN_EXE_facekiln").as_ref()]));
}
