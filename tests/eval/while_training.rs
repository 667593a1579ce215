//! `train --verify`

use super::common::Workspace;

const TINY: &str = "--device cpu --input 16x16x1 --model lightcnn9 --batch-size 4 --json";

fn with_pairs() -> Workspace {
    let workspace = Workspace::with_faces(&[5; 4]);
    let pair = |number: usize| {
        let (person, same) = (number / 2 % 4, number % 2);
        format!("p{person}/{}.pgm p{}/4.pgm {same}\n", number / 8, (person + 1 - same) % 4)
    };
    workspace.write("lists/few.txt", (0..20).map(pair).collect::<String>());
    workspace.write("faces/many.txt", (0..30).map(pair).collect::<String>());
    workspace
}

#[test]
fn pairs_are_scored_as_eval_scores_them_and_no_weight_changes() {
    let workspace = with_pairs();
    let flags = "--verify lists/few.txt faces/many.txt --verify-images faces --verify-every 3";
    let finished = workspace.run(&format!("train faces --out run --epochs 2 {TINY} {flags}"));
    finished.assert_ends(0, &["trained on 4 of these people"]);
    let result = finished.json();
    let lines = workspace.metrics("run", "verify");
    let places: Vec<String> = lines.iter().map(|line| format!("{} {}", line["set"], line["step"])).collect();
    assert!(
        places
            .into_iter()
            .eq([3, 4, 6, 8].iter().flat_map(|step| ["few", "many"].map(|set| format!("{set:?} {step}"))))
    );

    let scored =
        workspace.run("eval run/model.safetensors faces --pairs faces/many.txt --device cpu --json").json();
    for key in ["accuracy", "deviation", "pairs"] {
        assert_eq!([&result["verification"][1][key], &lines[7][key]], [&scored[key]; 2]);
    }
    assert!(String::from_utf8(workspace.read("run/report.html")).unwrap().contains("Pairs of many"));

    workspace.run(&format!("train faces --out plain --epochs 2 {TINY}")).json();
    assert!(workspace.read("plain/model.safetensors") == workspace.read("run/model.safetensors"));
    workspace.run("train --config run/config.toml --out again --device cpu --json").json();
    assert_eq!(workspace.metrics("again", "verify"), lines);
}

#[test]
fn pairs_that_cannot_be_scored_stop_a_run_before_it_starts() {
    let workspace = with_pairs();
    let train = |flags: &str| workspace.run(&format!("train faces --out run --steps 1 {TINY} {flags}"));
    train("--verify lists/few.txt").assert_ends(1, &["lists"]);
    train("--verify gone.bin").assert_ends(1, &["gone.bin"]);
    let points =
        (0..20).map(|image| format!("p{}/{}.pgm 13 18 27 18 20 26 14 34 26 34\n", image / 5, image % 5));
    workspace.write("points.txt", points.collect::<String>());
    train("--verify faces/many.txt --landmarks points.txt")
        .assert_ends(1, &["many.txt", "--verify-landmarks"]);
    train("--verify-every 3").assert_ends(2, &["only with --verify"]);
    (0..4).for_each(|person| workspace.write(&format!("faces/p{person}/4.pgm"), "P5 9 9 255 "));
    train("--verify faces/many.txt").assert_ends(1, &["many.txt", "only 0 of the 30 pairs"]);
    assert!(!workspace.path("run").exists());
}
