//! The files that `export` writes, and those that it will not.

use facekiln::files::{ImportOptions, import};
use serde_json::json;

use super::*;

fn with_model() -> Workspace {
    let workspace = Workspace::new();
    workspace.write("weights", safetensors(&state_dict(small())));
    let model = import(&workspace.path("weights"), &ImportOptions::default()).unwrap().model;
    let classes = ["Ann Lee", "Bo", "Cy"].map(String::from).into();
    SavedModel { classes, ..model }.save(&workspace.path("model")).unwrap();
    workspace
}

#[test]
fn the_classifier_and_the_names_are_in_the_file_unless_left_out() {
    let workspace = with_model();
    let holds = |file, part: &[u8]| memchr::memmem::find(&workspace.read(file), part).is_some();
    let expected =
        json!({"out": "a.onnx", "input": "16x16x1", "outputs": ["embedding", "logits"], "opset": 12});
    assert_eq!(workspace.run("export model --out a.onnx --json").json(), expected);
    let bare = workspace.run("export model --out b.onnx --json --embedding-only").json();
    assert_eq!(bare["outputs"], json!(["embedding"]));
    for part in [&b"Ann Lee"[..], b"fc2.weight", b"logits"] {
        assert!(holds("a.onnx", part) && !holds("b.onnx", part), "{}", part.escape_ascii());
    }
    let weights = &state_dict(small()).0["fc1.filter.weight"].values;
    assert!(holds("b.onnx", bytemuck::cast_slice(weights)) && holds("b.onnx", b"grey-bt601"));

    workspace.run("export model --out again.onnx").assert_ends(0, &[]);
    assert!(workspace.read("a.onnx") == workspace.read("again.onnx"));
}

#[test]
fn a_wrong_path_is_an_error_and_no_file_is_written_over() {
    let workspace = with_model();
    workspace.write("mine.onnx", "mine");
    workspace.run("export model --out mine.onnx").assert_ends(1, &["mine.onnx", "exists"]);
    assert_eq!(workspace.read("mine.onnx"), b"mine");
    workspace.run("export model --out a.pth").assert_ends(2, &[".onnx"]);
    workspace.run("export absent --out a.onnx").assert_ends(1, &["absent"]);
    workspace.run("export weights --out a.onnx").assert_ends(1, &["facekiln import"]);
    assert!(!workspace.path("a.onnx").exists());
}
