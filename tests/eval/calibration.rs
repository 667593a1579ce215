use facekiln::files::SavedModel;
use serde_json::json;

use super::{MODEL, embeddings, figures, rename, trained, with_model};

#[test]
fn the_threshold_accepts_just_the_rate_of_different_people_and_compare_obeys_it() {
    let workspace = trained();
    let result = with_model(&workspace, "calibrate", "others --far 0.05").json();
    assert_eq!((&result["different_pairs"], &result["same_pairs"]), (&json!(360), &json!(75)));
    let saved = SavedModel::read(&workspace.path(MODEL)).unwrap().threshold.unwrap();
    assert_eq!((result["threshold"].as_f64().unwrap() as f32, saved.far), (saved.similarity, 0.05));

    let rows = embeddings(&workspace, "others", "");
    let cosines = rows.dot(&rows.t());
    let mut different: Vec<_> = cosines.indexed_iter().filter(|((a, b), _)| a / 6 < b / 6).collect();
    different.sort_by(|a, b| b.1.total_cmp(a.1));
    for (place, same) in [(17, true), (18, false)] {
        let [a, b] =
            <[usize; 2]>::from(different[place].0).map(|at| format!("others/p{}/{}.pgm", 3 + at / 6, at % 6));
        assert_eq!(with_model(&workspace, "compare", &format!("{a} {b}")).json()["same"], same);
    }
}

#[test]
fn people_who_were_trained_on_never_count() {
    let workspace = trained();
    let mut expected = figures(with_model(&workspace, "calibrate", "others"));
    let calibrated = workspace.read(MODEL);
    with_model(&workspace, "calibrate", "faces").assert_ends(1, &["it has 0", "trained on 3 of its people"]);
    assert!(workspace.read(MODEL) == calibrated);

    rename(&workspace, "faces/p0", "others/p0");
    rename(&workspace, "faces/p1", "others/renamed");
    expected["trained_people"] = json!(2);
    assert_eq!(figures(with_model(&workspace, "calibrate", "others")), expected);
}

#[test]
fn a_rate_that_is_too_small_to_measure_is_refused() {
    let workspace = trained();
    let before = workspace.read(MODEL);
    with_model(&workspace, "calibrate", "others --far 0.001")
        .assert_ends(1, &["too small to measure", "takes 1000 pairs", "30 images of 5 people give 360"]);
    for far in ["0", "1", "-0.1", "nan"] {
        with_model(&workspace, "calibrate", &format!("others --far {far}"))
            .assert_ends(2, &["between 0 and 1"]);
    }
    assert!(workspace.read(MODEL) == before);
}

#[test]
fn a_fine_tuned_model_was_trained_on_the_first_models_people_too() {
    let workspace = trained();
    for person in ["p3", "p4"] {
        workspace.write(&format!("family/{person}/0.pgm"), workspace.read(&format!("others/{person}/0.pgm")));
    }
    for (init, out) in [(MODEL, "second"), ("second/model.safetensors", "third")] {
        workspace
            .run(&format!("train family --init {init} --out {out} --steps 0 --device cpu --json"))
            .json();
    }
    let left_out = || {
        let result = workspace.run("calibrate third/model.safetensors others --device cpu --json").json();
        result["trained_people"].as_u64().unwrap()
    };
    assert_eq!(left_out(), 2);
    rename(&workspace, "faces/p0", "others/p0");
    rename(&workspace, "faces/p1", "others/renamed");
    assert_eq!(left_out(), 4);
    // The first model still has their names.
    std::fs::remove_file(workspace.path("run/images.jsonl")).unwrap();
    assert_eq!(left_out(), 3);
}
