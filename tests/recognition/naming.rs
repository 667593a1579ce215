//! `compare`, `enroll` and `identify`.

use std::fs;

use serde_json::{Value, json};

use super::common::{Finished, Workspace};
use super::{rows, untrained};

fn run(workspace: &Workspace, command: &str, line: &str) -> Finished {
    workspace.run(&format!("{command} run/model.safetensors {line} --device cpu --json"))
}

fn names(answers: &Value) -> Vec<Option<&str>> {
    answers.as_array().unwrap().iter().map(|answer| answer["name"].as_str()).collect()
}

#[test]
fn a_fourth_person_is_unknown_until_they_are_enrolled() {
    let workspace = Workspace::with_faces(&[8; 30]);
    for person in 0..30 {
        let role = match person {
            0..3 => "known",
            3 => "fourth",
            4..14 => "others",
            _ => "trained",
        };
        fs::create_dir_all(workspace.path(role)).unwrap();
        fs::rename(workspace.path(&format!("faces/p{person}")), workspace.path(&format!("{role}/p{person}")))
            .unwrap();
    }
    fs::rename(workspace.path("known/p1/0.pgm"), workspace.path("second.pgm")).unwrap();
    fs::rename(workspace.path("fourth/p3/0.pgm"), workspace.path("fourth.pgm")).unwrap();
    let recipe = "--steps 100 --batch-size 20 --augment none --lr 2e-4 --dropout 0.5 --loss joint --weight-decay 0 \
         --optimizer improved-adam --center-weight 8 --triplet-weight 6";
    workspace.train(&format!("trained --out run --holdout 0 {recipe}")).json();
    let enrolled = run(&workspace, "enroll", "known --gallery g").json();
    assert_eq!((&enrolled["people"], &enrolled["images"]), (&3.into(), &23.into()));

    let identify = || run(&workspace, "identify", "second.pgm fourth.pgm --gallery g");
    identify().assert_ends(0, &["no threshold", "facekiln calibrate"]);
    assert_eq!(identify().json()[1]["threshold"], Value::Null);
    let for_a_pair = run(&workspace, "calibrate", "others").json()["threshold"].as_f64().unwrap();
    let for_a_search = || identify().json()[0]["threshold"].as_f64().unwrap();
    let among_23 = for_a_search();
    assert_eq!(names(&identify().json()), [Some("p1"), None]);
    assert_eq!(run(&workspace, "enroll", "fourth/p3 --gallery g --name Dee").json()["people"], 4);
    assert_eq!(names(&identify().json()), [Some("p1"), Some("Dee")]);
    assert!(for_a_pair < among_23 && among_23 < for_a_search());
    let same = |other| run(&workspace, "compare", &format!("second.pgm {other}")).json()["same"].as_bool();
    assert_eq!((same("known/p1/1.pgm"), same("fourth.pgm")), (Some(true), Some(false)));

    let by_classes = run(&workspace, "identify", "trained/p20/0.pgm others/p4/0.pgm").json();
    assert_eq!(
        (names(&by_classes), &by_classes[0]["path"]),
        (vec![Some("p20"), None], &"trained/p20/0.pgm".into())
    );

    run(&workspace, "enroll", "--gallery g --remove p0 --remove Dee").json();
    let listed = json!([{ "name": "p1", "images": 7 }, { "name": "p2", "images": 8 }]);
    assert_eq!(run(&workspace, "enroll", "--gallery g --list").json()["names"], listed);
    assert_eq!(names(&identify().json()), [Some("p1"), None]);
}

#[test]
fn another_models_gallery_and_other_files_are_refused_and_kept() {
    let workspace = Workspace::with_faces(&[2, 2]);
    untrained(&workspace, "run", "faces");
    untrained(&workspace, "other", "faces --seed 1");
    workspace.run("enroll other/model.safetensors faces --gallery g --device cpu --json").json();
    for (file, cause) in
        [("g", "another model"), ("other/model.safetensors", "no gallery"), ("faces/p0/0.pgm", "no gallery")]
    {
        let before = workspace.read(file);
        for command in ["enroll", "identify"] {
            run(&workspace, command, &format!("faces --gallery {file}")).assert_ends(1, &[file, cause]);
        }
        assert!(workspace.read(file) == before);
    }
    run(&workspace, "identify", "faces --gallery gone").assert_ends(1, &["gone"]);
    run(&workspace, "enroll", "faces/p0/0.pgm --gallery new").assert_ends(1, &["--name"]);
    for (name, person) in [("ann", 0), ("bob", 1)] {
        workspace.write(&format!("two/{name}.pgm"), workspace.read(&format!("faces/p{person}/0.pgm")));
    }
    run(&workspace, "enroll", "two --gallery new").assert_ends(1, &["two", "a subfolder", "--name"]);
    run(&workspace, "enroll", "faces/p1/. --gallery new").assert_ends(0, &["enrolled as \"p1\""]);
    run(&workspace, "enroll", "--gallery g").assert_ends(2, &["--list"]);
}

#[test]
fn compare_gives_the_cosine_and_makes_up_no_threshold() {
    let workspace = Workspace::with_faces(&[1, 1]);
    untrained(&workspace, "run", "faces");
    run(&workspace, "embed", "faces --out f.npy").json();
    let (unit, pair) = (rows(&workspace, "f.npy"), "faces/p0/0.pgm faces/p1/0.pgm");
    let compared = run(&workspace, "compare", pair);
    compared.assert_ends(0, &["facekiln calibrate"]);
    let similarity = compared.json()["similarity"].as_f64().unwrap();
    assert!((similarity - f64::from(unit.row(0).dot(&unit.row(1)))).abs() < 1e-5);
    assert_eq!(compared.json()["same"], Value::Null);
    for (threshold, same) in [("1", false), ("-0.5", true)] {
        assert_eq!(
            run(&workspace, "compare", &format!("{pair} --threshold {threshold}")).json()["same"],
            same
        );
    }
    run(&workspace, "compare", "faces/p0/0.pgm gone.jpg").assert_ends(1, &["gone.jpg", "No such file"]);
    run(&workspace, "compare", "faces/p0/0.pgm faces").assert_ends(2, &["two images"]);
}

#[test]
fn identify_names_the_readable_faces_and_fails_for_the_rest() {
    let workspace = Workspace::with_faces(&[1, 1]);
    fs::rename(workspace.path("faces/p1"), workspace.path("faces/\u{1b}[2Jp1")).unwrap();
    untrained(&workspace, "run", "faces");
    run(&workspace, "enroll", "faces --gallery g").json();
    let finished = workspace.run("identify run/model.safetensors gone.png faces --gallery g --device cpu");
    finished.assert_ends(1, &["gone.png", "1 of the 3 images"]);
    assert!(
        finished.stdout.ends_with("\"faces/p0/0.pgm\"  nearest to \"p0\"  1.0000\n"),
        "{}",
        finished.stdout
    );
    assert!(finished.stdout.contains("[2Jp1") && !finished.stdout.contains('\u{1b}'));
}

#[test]
fn a_number_is_a_models_person_only_if_its_classifier_bears_that_out() {
    let workspace = Workspace::with_faces(&[6; 12]);
    for (list, first) in [("own.txt", 0), ("others.txt", 6)] {
        let line = |image: usize| format!("faces/p{}/{}.pgm {}\n", first + image / 6, image % 6, image / 6);
        workspace.write(list, (0..36).map(line).collect::<String>());
    }
    let recipe =
        "--steps 60 --batch-size 12 --augment none --loss softmax --optimizer adam --lr 1e-3 --dropout 0.5";
    workspace.train(&format!("own.txt --out run --holdout 0 --model resnet18 {recipe}")).json();
    run(&workspace, "eval", "others.txt").assert_ends(0, &["only their numbers"]);

    fs::remove_file(workspace.path("run/images.jsonl")).unwrap();
    assert_eq!(run(&workspace, "eval", "own.txt").json()["method"], "classifier");
    assert_eq!(run(&workspace, "eval", "others.txt").json()["method"], "first-images");
    run(&workspace, "calibrate", "own.txt").assert_ends(1, &["trained on 6 of its people"]);
    run(&workspace, "calibrate", "others.txt").assert_ends(0, &["36 images are too few"]);
}
