use std::collections::HashSet;

use serde_json::json;

use super::*;

fn faulty_set() -> Workspace {
    let workspace = with_dots(&["f/a/1.pgm", "f/a/2.pgm", "f/b\x1b[2J/1.pgm"]);
    workspace.write("f/a/3.pgm", dot(1));
    workspace.write("f/c/1.pgm", dot(2));
    workspace.write("f/c/wide.pgm", "P5 2 1 255 xy");
    workspace.write("f/c/empty.jpg", "");
    workspace.write("f/notes.txt", "clutter");
    workspace
}

#[test]
fn the_json_counts_and_names_what_is_wrong() {
    let expected = json!({
        "layout": "folders", "images": 6, "classes": 3, "held_out_images": 0,
        "duplicates": 2, "duplicates_within_people": 1, "duplicates_across_people": 1,
        "unreadable": 1, "ignored_files": 1, "sheet_rows": null,
        "people": [{"name": "a", "images": 3}, {"name": "b\x1b[2J", "images": 1}, {"name": "c", "images": 2}],
        "sizes": [{"width": 1, "height": 1, "images": 5}, {"width": 2, "height": 1, "images": 1}],
        "duplicate_groups": [
            {"images": ["a/1.pgm", "a/3.pgm"], "people": ["a"], "crosses_split": false},
            {"images": ["a/2.pgm", "c/1.pgm"], "people": ["a", "c"], "crosses_split": false},
        ],
        "unreadable_files": [{"path": "f/c/empty.jpg", "line": null, "cause": "the file is empty"}],
    });
    assert_eq!(faulty_set().run("inspect f --json").json(), expected);
}

#[test]
fn the_text_says_the_same_and_keeps_names_from_the_terminal() {
    let finished = faulty_set().run("inspect f");
    finished.assert_ends(0, &[]);
    for phrase in
        ["from 1 (\"b\\u{1b}[2J\") to 3", "5 of 1×1", "filed under \"a\" and \"c\"", "empty.jpg", "notes.txt"]
    {
        assert!(finished.stdout.contains(phrase), "no {phrase:?} in:\n{}", finished.stdout);
    }
    assert!(!finished.stdout.contains('\x1b'));
}

#[test]
fn a_set_with_nothing_readable_is_a_finding_and_a_wrong_path_is_a_failure() {
    let workspace = Workspace::new();
    workspace.write("f/a/1.jpg", "");
    let found = workspace.run("inspect f --json --sheet s.png").json();
    assert_eq!([&found["images"], &found["classes"], &found["unreadable"]], [0, 0, 1]);
    assert!(!workspace.path("s.png").exists());
    workspace.run("inspect gone").assert_ends(1, &["\"gone\"", "No such file"]);
    workspace.run("inspect f --sheet s.txt").assert_ends(2, &[".png"]);
}

#[test]
fn json_spells_out_every_control_character_of_a_name() {
    let workspace = with_dots(&["f/a\u{9b}2J\u{7f}/1.pgm"]);
    let printed = workspace.command("inspect f --json").output().unwrap().stdout;
    assert!(String::from_utf8(printed).unwrap().contains(r"a\u009b2J\u007f"));
    assert_eq!(workspace.run("inspect f --json").json()["people"][0]["name"], "a\u{9b}2J\u{7f}");
}

#[test]
fn the_sheet_shows_each_person_clean_and_with_both_noises() {
    let workspace = Workspace::new();
    workspace.write("f/a/1.pgm", dot(100));
    workspace.write("f/b/1.pgm", dot(200));
    let found = workspace
        .run("inspect f --json --sheet s.png --input 32x16x1 --augment noise --noise-fraction 0.2")
        .json();
    assert_eq!(found["sheet_rows"], json!(["a", "b"]));
    let sheet = image::open(workspace.path("s.png")).unwrap();
    for (row, level) in [(0, 100), (1, 200)] {
        let levels_in_tiles = [0, 1, 2, 3].map(|column| {
            let tile = sheet.crop_imm(2 + 18 * column, 2 + 34 * row, 16, 32).into_luma8();
            assert!(tile.contains(&level));
            tile.iter().collect::<HashSet<_>>().len().min(10)
        });
        assert_eq!(HashSet::from(levels_in_tiles), [1, 3, 10].into());
    }
}
