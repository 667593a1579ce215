use std::fs;

use facekiln::eval::Pairs;
use serde_json::json;

use super::common::Workspace;
use super::{PICKLES, eval, figures, fixture, rename, text, trained};

/// Ten folds of two matches and then two mismatches, as people and image numbers.
fn pairs() -> impl Iterator<Item = [(usize, usize); 2]> {
    (0..40).map(|at| {
        let (person, image) = (3 + at % 5, at / 7);
        [
            (person, image),
            (if at % 4 < 2 { person } else { 3 + (at + 1 + at / 20) % 5 }, (image + 1 + at % 3) % 6),
        ]
    })
}

fn path_list(prefix: &str) -> String {
    let line = |[(a, i), (b, j)]: [(usize, usize); 2]| {
        format!("{prefix}p{a}/{i}.pgm {prefix}p{b}/{j}.pgm {}\n", u8::from(a == b))
    };
    pairs().map(line).collect()
}

/// A workspace that also has the other people as `sets/lfw`, with their `pairs.txt`, and `list.txt` for `others`.
pub fn with_lists() -> Workspace {
    let workspace = trained();
    for (person, image) in (3..8).flat_map(|person| (0..6).map(move |image| (person, image))) {
        let bytes = workspace.read(&format!("others/p{person}/{image}.pgm"));
        workspace.write(&format!("sets/lfw/p{person}/p{person}_{:04}.pgm", image + 1), bytes);
    }
    let line = |[(a, i), (b, j)]: [(usize, usize); 2]| match a == b {
        true => format!("p{a}\t{}\t{}\n", i + 1, j + 1),
        false => format!("p{a}\t{}\tp{b}\t{}\n", i + 1, j + 1),
    };
    workspace.write("pairs.txt", format!("10\t2\n{}", pairs().map(line).collect::<String>()));
    workspace.write("list.txt", path_list(""));
    workspace
}

#[test]
fn every_way_to_list_the_pairs_gives_the_same_figures() {
    let workspace = with_lists();
    let expected = figures(eval(&workspace, "others --pairs list.txt"));
    assert_eq!(
        (&expected["pairs"], &expected["overlap"]),
        (&json!(40), &json!({ "people": 0, "images": 0 }))
    );
    assert_eq!(expected["images"], pairs().flatten().collect::<std::collections::HashSet<_>>().len());
    assert!(expected["true_accepts"][0]["tar"].is_f64() && expected["true_accepts"][1]["tar"].is_null());

    workspace.write("dev.txt", text(&workspace, "pairs.txt").replace("10\t2\n", "20\r\n"));
    workspace.write("lists/beside.txt", path_list("../others/"));
    workspace.write("whole.txt", path_list(&format!("{}/", workspace.path("others").display())));
    workspace.write("slashed.txt", path_list("/").replace('/', "\\"));
    for arguments in [
        "sets/lfw --pairs pairs.txt",
        "sets --pairs dev.txt",
        "others --pairs lists/beside.txt",
        "others --pairs whole.txt",
        "others --pairs slashed.txt",
    ] {
        assert_eq!(figures(eval(&workspace, arguments)), expected, "{arguments}");
    }
    let page = text(&workspace, "run/eval-pairs.html");
    assert!(page.contains("ROC curve") && page.contains("too small to measure"));

    workspace.write("sets/funneled/p3/p3_0001.pgm", workspace.read("others/p3/0.pgm"));
    eval(&workspace, "sets --pairs pairs.txt").assert_ends(1, &["\"p3_0001\" in line 2", "funneled"]);
}

#[test]
fn a_missing_or_damaged_image_is_reported_and_the_folds_do_not_shift() {
    let workspace = trained();
    // Matches are of one file, so only the match that is really of two people, in the second fold, is wrong.
    let mut lines = ["p3/0.pgm p3/0.pgm 1", "p3/0.pgm p4/0.pgm 0"].repeat(20);
    (lines[0], lines[1], lines[4]) =
        ("p3/gone.pgm p3/0.pgm 1", "p3/0.pgm p4/empty.pgm 0", "p3/0.pgm p4/0.pgm 1");
    workspace.write("others/p4/empty.pgm", "");
    workspace.write("list.txt", lines.join("\n"));
    let finished = eval(&workspace, "others --pairs list.txt");
    finished
        .assert_ends(0, &["line 1: the image \"p3/gone.pgm\" is missing", "empty.pgm", "2 of the 40 pairs"]);
    let result = finished.json();
    assert_eq!(result["folds"], json!([1.0, 0.75, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0]));
    assert_eq!(
        (&result["pairs"], &result["skipped_pairs"], &result["images"]),
        (&json!(38), &json!(2), &json!(2))
    );
    assert_eq!(text(&workspace, "run/eval-list.html").matches("<img").count(), 2);

    eval(&workspace, "faces --pairs list.txt").assert_ends(1, &["only 0 of the 40 pairs", "line 1"]);
}

#[test]
fn equal_scores_give_half() {
    let workspace = trained();
    workspace.write("list.txt", "p3/0.pgm p4/0.pgm 1\np3/0.pgm p4/0.pgm 0\n".repeat(10));
    let result = eval(&workspace, "others --pairs list.txt").json();
    assert_eq!([&result["accuracy"], &result["eer"], &result["auc"]], [0.5; 3]);
    let printed = workspace.run("eval run/model.safetensors others --pairs list.txt --device cpu").stdout;
    assert!(
        printed.contains("50.00% ± 0.00%") && printed.contains("0.01, a rate too small to measure"),
        "{printed}"
    );
}

#[test]
fn people_who_were_trained_on_are_reported_under_any_name() {
    let workspace = trained();
    rename(&workspace, "faces/p0", "others/renamed");
    rename(&workspace, "others/p3", "others/p1");
    let matches = (0..5).map(|image| format!("renamed/{image}.pgm renamed/5.pgm 1\np1/0.pgm p4/0.pgm 0\n"));
    workspace.write("list.txt", matches.collect::<String>());
    let finished = eval(&workspace, "others --pairs list.txt");
    finished.assert_ends(0, &["trained on 2 of these people, such as \"p0\", and on 4 of these very images"]);
    assert_eq!(finished.json()["overlap"], json!({ "people": 2, "images": 4 }));
    assert!(text(&workspace, "run/eval-list.html").contains("trained on 2 of these people"));
}

#[test]
fn every_kind_of_pickle_gives_the_figures_of_the_same_pairs_in_a_list() {
    let workspace = trained();
    for picture in 0..8u8 {
        let pixels = (0..64).map(|at: u8| at.wrapping_mul(37 + 12 * (picture / 2)).wrapping_add(9 * picture));
        workspace
            .write(&format!("plain/{picture}.pgm"), [b"P5 8 8 255\n".to_vec(), pixels.collect()].concat());
    }
    let line = |at: usize| {
        format!("{}.pgm {}.pgm {}\n", at % 8, (at % 8) ^ (1 + at % 3), u8::from(at.is_multiple_of(3)))
    };
    workspace.write("list.txt", (0..20).map(line).collect::<String>());
    let expected = figures(eval(&workspace, "plain --pairs list.txt"));
    assert_eq!((&expected["pairs"], &expected["images"]), (&json!(20), &json!(8)));
    for name in PICKLES {
        workspace.write("pairs.bin", fixture(name));
        assert_eq!(figures(eval(&workspace, "pairs.bin")), expected, "{name}");
    }
    assert_eq!(figures(eval(&workspace, "--pairs pairs.bin")), expected);
    assert_eq!(figures(eval(&workspace, "plain --pairs pairs.bin")), expected);
    eval(&workspace, "--pairs list.txt").assert_ends(2, &["give the folder"]);
}

#[test]
fn a_pickle_that_names_another_callable_is_refused_and_nothing_runs() {
    let workspace = trained();
    let pickles: [&[u8]; 3] = [
        b"cos\nmkdir\n(S'ran'\ntR.",
        b"\x80\x02cos\nmkdir\nX\x03\0\0\0ran\x85R.",
        b"\x80\x04\x8c\x02os\x94\x8c\x05mkdir\x94\x93\x8c\x03ran\x85R.",
    ];
    for pickle in pickles {
        workspace.write("pairs.bin", pickle);
        eval(&workspace, "pairs.bin").assert_ends(1, &["pairs.bin", "refused", "\"os.mkdir\""]);
        assert!(!fs::exists(workspace.path("ran")).unwrap());
    }
}

#[test]
fn deep_long_and_cut_pickles_are_refused() {
    let workspace = Workspace::new();
    let whole = fixture("bytes-protocol-4");
    for (pickle, cause) in [
        ([&b"]"[..], &[0x85; 1_000_000], b"."].concat(), "not InsightFace's"),
        (vec![b'('; 10_000_001], "limit of 10000000 opcodes"),
        (whole[..whole.len() / 2].to_vec(), "cut short"),
        (b"\x80\x02]C\x01aa]\x88a\x86.".to_vec(), "1 images for 1 pairs"),
    ] {
        workspace.write("pairs.bin", pickle);
        let error = format!("{:#}", Pairs::unpack(&workspace.path("pairs.bin")).err().unwrap());
        assert!(error.contains(cause), "{error}");
    }
}
