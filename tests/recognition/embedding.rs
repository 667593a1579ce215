//! `embed`, and the models that it opens.

use std::path::Path;

use facekiln::backend::Device;
use facekiln::data::Images;
use facekiln::eval::{Embedder, Views};
use facekiln::files::{SavedModel, Threshold};
use ndarray::s;

use super::common::tiny::Tiny;
use super::common::{Finished, Workspace, simulate};
use super::{photo, rows, tiny_model, untrained};

fn embed(workspace: &Workspace, line: &str) -> Finished {
    workspace.run(&format!("embed run/model.safetensors {line} --device cpu --json"))
}

fn paths(workspace: &Workspace, name: &str) -> Vec<String> {
    String::from_utf8(workspace.read(name)).unwrap().lines().map(String::from).collect()
}

#[test]
fn every_readable_image_gets_a_unit_row_in_the_byte_order_of_the_paths() {
    let workspace = Workspace::with_faces(&[11, 2]);
    untrained(&workspace, "run", "faces");
    workspace.write("faces/p0/broken.jpg", "");
    workspace.write("faces/p0.b/x.pgm", workspace.read("faces/p1/0.pgm"));
    workspace.write("faces/loose.pgm", workspace.read("faces/p0/10.pgm"));
    let finished = embed(&workspace, "faces --out new/f.npy");
    finished.assert_ends(0, &["leaving out", "broken.jpg"]);
    assert_eq!((&finished.json()["images"], &finished.json()["unreadable"]), (&15.into(), &1.into()));

    let (names, unit) = (paths(&workspace, "new/f.paths.txt"), rows(&workspace, "new/f.npy"));
    assert_eq!(names[..5], ["loose.pgm", "p0.b/x.pgm", "p0/0.pgm", "p0/1.pgm", "p0/10.pgm"]);
    assert_eq!((names.len(), unit.dim()), (15, (15, 512)));
    assert!(unit.row(0) == unit.row(4) && unit.row(1) == unit.row(13) && unit.row(0) != unit.row(1));
    assert!(unit.rows().into_iter().all(|row| (row.dot(&row) - 1.0).abs() < 1e-6));

    embed(&workspace, "faces --out new/f.npy --raw").json();
    let raw = rows(&workspace, "new/f.npy");
    let length = raw.row(3).dot(&raw.row(3)).sqrt();
    assert!((length - 1.0).abs() > 0.01 && &raw.row(3) / length == unit.row(3));
    embed(&workspace, "faces --out tree --feat").json();
    assert_eq!(workspace.read("tree/p0/1.feat"), bytemuck::cast_slice::<f32, u8>(&raw.row(3).to_vec()));
    embed(&workspace, "new/f.paths.txt --root faces --out new/f.npy").assert_ends(2, &["would replace"]);
    embed(&workspace, "faces --out run/model.safetensors").assert_ends(2, &[".npy"]);
}

#[test]
fn a_row_has_the_same_bits_alone_in_any_company_and_on_any_threads() {
    let workspace = Workspace::with_faces(&[150, 150]);
    for (model, among) in [("resnet18-new", "faces"), ("lmrn", "faces/p1")] {
        _ = std::fs::remove_dir_all(workspace.path("run"));
        untrained(&workspace, "run", &format!("--model {model}"));
        embed(&workspace, &format!("{among} --out all.npy")).json();
        embed(&workspace, "faces/p1/99.pgm --out one.npy --threads 1").json();
        assert_eq!(rows(&workspace, "all.npy").slice(s![-1.., ..]), rows(&workspace, "one.npy"), "{model}");
    }
}

#[test]
fn a_list_needs_no_labels() {
    let workspace = Workspace::with_faces(&[2, 1]);
    untrained(&workspace, "run", "faces");
    workspace.write("faces/p1/my face.pgm", workspace.read("faces/p0/0.pgm"));
    for list in [
        "/p1/my face.pgm\r\n/p0/1.pgm\r\n/p0/gone.pgm\r\n",
        "path\np1/my face.pgm\np0/1.pgm\np0/gone.pgm",
        "p1/my face.pgm 1\np0/1.pgm 0\np0/gone.pgm 0\n",
    ] {
        workspace.write("list.txt", list);
        embed(&workspace, "list.txt --root faces --out list.npy").assert_ends(0, &["gone.pgm"]);
        assert_eq!(paths(&workspace, "list.paths.txt"), ["p0/1.pgm", "p1/my face.pgm"], "{list}");
        assert_eq!(workspace.read("list.txt"), list.as_bytes());
    }
}

#[test]
fn what_is_no_model_is_named_with_the_cause() {
    let workspace = Workspace::with_faces(&[2, 2]);
    workspace.train("faces --out run --steps 2 --checkpoint-every 1 --input 16x16x1 --optimizer sgd").json();
    let model = workspace.read("run/model.safetensors");
    workspace.write("half", &model[..model.len() / 2]);
    let version = memchr::memmem::find(&model, b"\"format_version\":\"1\"").unwrap() + 18;
    workspace.write("newer", [&model[..version], b"2", &model[version + 1..]].concat());
    tiny_model().save(&workspace.path("own")).unwrap();
    for (model, cause) in [
        ("gone", "No such file"),
        ("run", "model.safetensors"),
        ("half", "no whole safetensors"),
        ("newer", "needs a later facekiln"),
        ("own", "not built in"),
        ("run/checkpoint.safetensors", "it is a checkpoint"),
    ] {
        workspace
            .run(&format!("embed {model} faces --out f.npy --device cpu"))
            .assert_ends(1, &[model, cause]);
    }
}

#[test]
fn the_mirror_is_added_and_a_threshold_changes_nothing_else() {
    let (workspace, model) = (Workspace::new(), tiny_model());
    let mut embedder = Embedder::new(&Device::CPU, &model, None).unwrap();
    let small = photo(1).thumbnail(8, 8);
    let images = Images::decoded([("a".into(), small.fliph()), ("b".into(), small)]);
    let [plain, both] = [Views::Plain, Views::WithMirror]
        .map(|views| embedder.embed(&images, views, &|_, _| {}).unwrap().rows);
    assert!(plain.row(0) != plain.row(1) && both.row(0) == &plain.row(0) + &plain.row(1));

    let (path, threshold) = (
        workspace.path("model"),
        Threshold { similarity: 0.3, class_similarity: None, far: 0.01, tail: None },
    );
    model.save(&path).unwrap();
    SavedModel::set_threshold(&path, threshold).unwrap();
    let read = SavedModel::read_as(&path, |_, _| Ok(Tiny::new().network)).unwrap();
    assert_eq!((read.threshold, read.fingerprint(), read.steps), (Some(threshold), model.fingerprint(), 20));
    assert_eq!((read.weights, read.classes), (model.weights, model.classes));
}

#[test]
fn a_model_of_version_1_opens() {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/model-version-1.safetensors");
    let (read, model) = (SavedModel::read_as(&path, |_, _| Ok(Tiny::new().network)).unwrap(), tiny_model());
    assert_eq!((read.weights, read.classes, read.framing), (model.weights, model.classes, model.framing));
}

#[test]
fn a_gpu_gives_the_rows_of_the_cpu() {
    let workspace = Workspace::with_faces(&[2, 1]);
    untrained(&workspace, "run", "faces --model lightcnn9 --input 16x16x1");
    embed(&workspace, "faces --out cpu.npy").json();
    let mut command =
        workspace.command("embed run/model.safetensors faces --out gpu.npy --device cuda --kernels mma");
    Finished::from(simulate(&mut command, 80)).assert_ends(0, &["simulator", "bf16"]);
    let (cpu, gpu) = (rows(&workspace, "cpu.npy"), rows(&workspace, "gpu.npy"));
    let distance = |a: usize, b: usize| (&cpu.row(a) - &gpu.row(b)).mapv(|it| it * it).sum().sqrt();
    assert!((0..3).all(|row| distance(row, row) < 0.01 && distance(row, row) < distance(row, (row + 1) % 3)));
}
