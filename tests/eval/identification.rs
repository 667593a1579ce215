use std::fs;

use facekiln::files::SavedModel;
use serde_json::json;

use super::{HOSTILE, MODEL, embeddings, eval, rename, text, trained};

#[test]
fn three_people_have_a_top_5_and_the_images_trained_on_are_counted_apart() {
    let workspace = trained();
    let finished = eval(&workspace, "faces");
    finished.assert_ends(0, &["trained on 12 of these 18 images"]);
    let result = finished.json();
    assert_eq!((&result["top5"], &result["overlap"]), (&json!(1.0), &json!({ "people": 3, "images": 12 })));

    let model = SavedModel::read(&workspace.path(MODEL)).unwrap();
    let scores = model.classifier().unwrap().scores(embeddings(&workspace, "faces", "--raw").view());
    let is_right = |image: usize| scores.row(image).iter().all(|&score| score <= scores[(image, image / 6)]);
    assert_eq!(result["accuracy"], (0..18).filter(|&image| is_right(image)).count() as f64 / 18.0);
    let record = text(&workspace, "run/images.jsonl");
    let held_out = record.lines().enumerate().filter(|(_, line)| line.contains(r#""held_out":true"#));
    assert_eq!(
        result["unseen_accuracy"],
        held_out.filter(|&(image, _)| is_right(image)).count() as f64 / 6.0
    );

    let by_the_run: serde_json::Value = serde_json::from_slice(&workspace.read("run/finished.json")).unwrap();
    assert_eq!(result["unseen_accuracy"], by_the_run["accuracy"]);

    fs::remove_file(workspace.path("run/images.jsonl")).unwrap();
    let alone = eval(&workspace, "faces");
    alone.assert_ends(0, &["may have been trained on"]);
    assert!(alone.json()["unseen_accuracy"].is_null());
}

#[test]
fn misfiled_images_show_as_confusions_and_people_without_a_class_are_left_out() {
    let workspace = trained();
    let before = eval(&workspace, "faces").json();
    assert_eq!((&before["accuracy"], &before["confused"]), (&json!(1.0), &json!([])));
    for (from, to) in
        [("p0/0.pgm", "p1/a.pgm"), ("p0/1.pgm", &*format!("p1/{HOSTILE}.pgm")), ("p2/0.pgm", "p0/c.pgm")]
    {
        rename(&workspace, &format!("faces/{from}"), &format!("faces/{to}"));
    }
    rename(&workspace, "others/p3", "faces/p3");
    let finished = eval(&workspace, "faces");
    finished.assert_ends(0, &["no class for 1 of the people, such as \"p3\": their 6 images"]);
    let result = finished.json();
    assert_eq!((&result["accuracy"], &result["images_without_class"]), (&json!(15.0 / 18.0), &json!(6)));
    let confused = json!([{ "person": "p1", "named": "p0", "images": 2 }, { "person": "p0", "named": "p2", "images": 1 }]);
    assert_eq!(result["confused"], confused);
    let page = text(&workspace, "run/eval-faces.html");
    assert_eq!(page.matches("<img").count(), 3);
    assert!(!page.contains("<script") && page.contains("p1/&lt;script&gt;alert(1).pgm"));
}

#[test]
fn strangers_are_named_by_their_first_images_and_a_copy_of_one_does_not_count() {
    let workspace = trained();
    let rows = embeddings(&workspace, "others", "");
    let cosines = rows.dot(&rows.t());
    let is_right =
        |image: usize| (0..5).all(|other| cosines[(image, 6 * other)] <= cosines[(image, image / 6 * 6)]);
    let right = (0..30).filter(|&image| image % 6 > 0 && is_right(image)).count();

    workspace.write("others/p3/copy.pgm", workspace.read("others/p3/0.pgm"));
    let result = eval(&workspace, "others").json();
    assert_eq!((&result["method"], &result["images"]), (&json!("first-images"), &json!(25)));
    assert_eq!(result["accuracy"], right as f64 / 25.0);
    eval(&workspace, "others/p3").assert_ends(1, &["takes two people"]);
}

#[test]
fn the_page_never_takes_the_place_of_another_file() {
    let workspace = trained();
    workspace.write("run/eval-faces.html", "mine");
    for _ in 0..2 {
        assert_eq!(eval(&workspace, "faces").json()["page"], "run/eval-faces-2.html");
    }
    assert_eq!(text(&workspace, "run/eval-faces.html"), "mine");
    eval(&workspace, &format!("faces --out {MODEL}")).assert_ends(1, &["is no page"]);
    assert_eq!(eval(&workspace, "faces --out new/page.html").json()["page"], "new/page.html");
    assert!(text(&workspace, "new/page.html").contains("Top-5"));
}

/// A limit on the size of files stands in for a read-only folder, which does not stop root.
#[cfg(unix)]
#[test]
fn a_page_that_cannot_be_written_fails_only_where_it_was_asked_for() {
    let workspace = trained();
    let run = |flags: &str| {
        let line = format!("eval {MODEL} faces --device cpu --json {flags}");
        let limits = "trap '' XFSZ && ulimit -f 1 &&";
        super::Finished::from(&mut workspace.limited(limits, env!("CARGO_BIN_EXE_facekiln"), &line))
    };
    let finished = run("");
    finished.assert_ends(0, &["there is no page"]);
    assert!(finished.json()["page"].is_null());
    run("--out page.html").assert_ends(1, &["cannot write \"page.html\""]);
}
