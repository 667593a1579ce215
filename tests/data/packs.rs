//! `facekiln pack`, and packs as a source.

use facekiln::data::{Images, Packing, Template};

use super::*;

const TINY: &str = "--device cpu --input 16x16x1 --steps 3 --batch-size 4 --json";

pub fn packed(images: &Images) -> Vec<u8> {
    let mut bytes = Vec::new();
    images.pack(Packing::AnyModel(Template::Arcface), &mut bytes, |_| Ok(())).unwrap();
    bytes
}

#[test]
fn a_pack_trains_and_embeds_as_its_set_does() {
    let workspace = Workspace::with_faces(&[4, 3, 5]);
    workspace.write("faces/p1/copy.pgm", workspace.read("faces/p1/0.pgm"));
    workspace.write("faces/p2/empty.jpg", "");
    let finished = workspace.run("pack faces --out any.pack --json");
    finished.assert_ends(0, &["empty.jpg"]);
    assert_eq!(["images", "classes", "unreadable"].map(|key| finished.json()[key].clone()), [13, 3, 1]);
    workspace.run("pack any.pack --out fitted.pack --input 16x16x1 --json").json();

    let results =
        ["faces", "any.pack", "fitted.pack", "any.pack --stream", "fitted.pack --stream"].map(|source| {
            let run = source.replace(' ', "") + ".run";
            workspace.run(&format!("train {source} --out {run} {TINY}")).json();
            ["model.safetensors", "images.jsonl"].map(|name| workspace.read(&format!("{run}/{name}")))
        });
    assert!(results.iter().all(|files| *files == results[0]));
    let rows = ["faces", "any.pack", "fitted.pack"].map(|source| {
        workspace
            .run(&format!("embed faces.run/model.safetensors {source} --out rows.npy --device cpu --json"))
            .json();
        assert_eq!(workspace.run(&format!("inspect {source} --json")).json()["duplicates"], 1);
        workspace.read("rows.npy")
    });
    assert!(rows.iter().all(|bytes| *bytes == rows[0]));

    workspace
        .train("fitted.pack --out other")
        .assert_ends(1, &["fitted.pack", "resized to 16x16x1", "--input"]);
}

#[test]
fn a_pack_keeps_its_alignment() {
    let workspace = Workspace::with_faces(&[2, 2]);
    let names = ["p0/0", "p0/1", "p1/0", "p1/1"];
    workspace.write(
        "points.txt",
        names.map(|name| format!("{name}.pgm 13 18 27 18 20 26 14 34 26 34\n")).concat(),
    );
    workspace.run("pack faces --landmarks points.txt --out aligned.pack --json").json();
    workspace.run("pack faces --out photos.pack --json").json();
    let sources =
        ["faces --landmarks points.txt", "aligned.pack", "photos.pack --landmarks points.txt --stream"];
    let models = [0, 1, 2].map(|run| {
        workspace.run(&format!("train {} --out {run} {TINY}", sources[run])).json();
        workspace.read(&format!("{run}/model.safetensors"))
    });
    assert!(models.iter().all(|model| *model == models[0]));
    workspace
        .train("aligned.pack --out x --landmarks points.txt")
        .assert_ends(1, &["aligned or resized already"]);
    workspace.train("aligned.pack --out x --template lightcnn").assert_ends(1, &["aligned to arcface"]);
}

#[test]
fn any_change_to_a_pack_is_refused() {
    let workspace = with_dots(&["f/train/a/1.pgm", "f/train/b/1.pgm", "f/test/a/1.pgm"]);
    let pack = packed(&Images::open(&workspace.path("f"), None).unwrap());
    workspace.write("set.pack", &pack);
    assert_eq!(summary(&read(&workspace, "set.pack")), summary(&read(&workspace, "f")));
    for at in 12..pack.len() {
        workspace.write("set.pack", &pack[..at]);
        assert_refused(&workspace, "set.pack", "damaged");
        workspace.write("set.pack", [&pack[..at], &[pack[at] ^ 2], &pack[at + 1..]].concat());
        assert_refused(&workspace, "set.pack", if at < 16 { "needs a later facekiln" } else { "damaged" });
    }
}

#[test]
fn a_pack_of_version_1_opens() {
    let workspace = Workspace::new();
    workspace.write("old.pack", include_bytes!("../fixtures/pack-version-1.pack"));
    let data = read(&workspace, "old.pack");
    assert_eq!(summary(&data), "Ann=30* Ann=10 Bob=20");
    assert_eq!((data.origins[2].name.as_str(), data.origins[2].size), ("train/Bob/1.ppm", (3, 2)));
}

#[test]
fn packing_loses_no_file_and_leaves_no_part() {
    let workspace = Workspace::with_faces(&[2, 2]);
    workspace.write("notes.txt", "mine");
    workspace.run("pack faces --out notes.txt").assert_ends(1, &["notes.txt", "is no pack"]);
    assert_eq!(workspace.read("notes.txt"), b"mine");

    workspace.run("pack faces --out packs/set.pack --json").json();
    let first = workspace.read("packs/set.pack");
    workspace
        .run("pack packs/set.pack --out ./packs/set.pack --input 16x16x1")
        .assert_ends(1, &["the set itself"]);
    (0..5).for_each(|number| workspace.write(&format!("faces/p0/{number}.jpg"), "no image"));
    workspace.run("pack faces --out packs/set.pack").assert_ends(1, &["5 of its 9 images cannot be read"]);
    assert_eq!(workspace.read("packs/set.pack"), first);
    assert_eq!(workspace.path("packs").read_dir().unwrap().count(), 1);
}
