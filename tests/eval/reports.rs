use std::fs;

use super::common::Workspace;
use super::{HOSTILE, rename, text};

/// Three steps make an epoch. Two people have the same pictures, so some held-out image is misnamed.
const RUN: &str = "faces --model lmrn --input 16x16x1 --batch-size 4 --augment none --optimizer sgd";

fn workspace() -> Workspace {
    let workspace = Workspace::with_faces(&[5, 5, 5]);
    let mut picture = workspace.read("faces/p0/0.pgm");
    for (person, image) in (1..3).flat_map(|person| (0..5).map(move |image| (person, image))) {
        picture[20 + 45 * (5 * person + image)] ^= 0x80;
        workspace.write(&format!("faces/p{person}/{image}.pgm"), &picture);
    }
    rename(&workspace, "faces/p1", &format!("faces/{HOSTILE}"));
    rename(&workspace, "faces/p2", &format!("faces/=1+1{HOSTILE}"));
    workspace
}

/// A run of 11 steps in `run`, which went back to its checkpoint of step 7 after a kill that tore its files.
pub fn resumed() -> Workspace {
    let workspace = workspace();
    workspace.train(&format!("{RUN} --out run --steps 11 --checkpoint-every 7")).json();
    fs::remove_file(workspace.path("run/model.safetensors")).unwrap();
    for name in ["run/events.out.tfevents.facekiln-000001", "run/timings.jsonl"] {
        let bytes = workspace.read(name);
        workspace.write(name, &bytes[..bytes.len() - 9]);
    }
    workspace.run("train --out run --resume --device cpu").assert_ends(0, &["resuming after step 7"]);
    workspace
}

/// The charts before those of time, which differ between any two runs.
fn curves(page: &str) -> Vec<&str> {
    page.split("<figure>").skip(1).take_while(|chart| !chart.contains("Speed")).collect()
}

#[test]
fn a_resumed_run_has_the_report_of_an_unbroken_one() {
    let workspace = resumed();
    workspace.train(&format!("{RUN} --out unbroken --steps 11")).json();
    let [page, unbroken] = ["run", "unbroken"].map(|run| text(&workspace, &format!("{run}/report.html")));
    assert_eq!(curves(&page).len(), 7);
    assert!(curves(&page) == curves(&unbroken));
    for phrase in
        ["finished", "Held out", "Center term", "Learning rate", "Wait for input", "<td>lmrn</td>", "<img"]
    {
        assert!(page.contains(phrase), "no {phrase}");
    }
    assert!(!page.contains("<script") && page.contains("&lt;script&gt;alert(1)"));

    let timings = text(&workspace, "run/timings.jsonl");
    let timings = timings.lines().map(|line| serde_json::from_str::<serde_json::Value>(line).unwrap());
    let counts: Vec<_> =
        timings.map(|line| ["steps", "images"].map(|key| line[key].as_u64().unwrap())).collect();
    assert_eq!(counts, [[3, 12], [6, 12], [9, 8], [11, 8]]);

    workspace.run("report run --out again.html").assert_ends(0, &[]);
    let below_the_title = |page: &str| page.split_once("<main>").unwrap().1.to_owned();
    assert!(below_the_title(&text(&workspace, "again.html")) == below_the_title(&page));
}

#[test]
fn a_run_that_fails_says_so_and_one_whose_page_is_in_the_way_goes_on() {
    let workspace = workspace();
    workspace.train(&format!("{RUN} --out wild --steps 30 --lr 1e6")).assert_ends(1, &[]);
    assert!(text(&workspace, "wild/report.html").contains("failed: "));

    workspace.write("run/report.html", "mine");
    workspace.train(&format!("{RUN} --out run --steps 2")).assert_ends(0, &["going on without a new report"]);
    assert_eq!(text(&workspace, "run/report.html"), "mine");
}

/// As the first release wrote it: no held-out loss, no timings.
fn write_old_run(workspace: &Workspace, name: &str, rate: &str, steps: usize) {
    workspace.write(&format!("{name}/config.toml"), format!("model = \"lmrn\"\nlr = {rate}\n"));
    let lines = (1..=steps).map(|step| {
        let loss = 1.0 + (step % 7) as f32;
        let terms = r#""center":null,"triplet":null,"penalty":null,"triplets":null"#;
        format!(
            "{{\"event\":\"step\",\"step\":{step},\"epoch\":{step},\"loss\":{loss},\"softmax\":{loss},{terms},\"lr\":{rate}}}\n\
             {{\"event\":\"epoch\",\"epoch\":{step},\"steps\":{step},\"loss\":{loss},\"accuracy\":0.625}}\n"
        )
    });
    workspace.write(&format!("{name}/metrics.jsonl"), lines.collect::<String>());
}

#[test]
fn runs_of_any_length_and_age_overlay_in_a_small_page() {
    let workspace = Workspace::new();
    write_old_run(&workspace, "long", "0.25", 100_000);
    write_old_run(&workspace, HOSTILE, "0.5", 3);
    let metrics = format!("{HOSTILE}/metrics.jsonl");
    workspace.write(&metrics, format!("\0\0\n{}{{\"event\":\"st", text(&workspace, &metrics)));
    workspace.write("runs.html", "mine");

    let finished = workspace.run(&format!("report long {HOSTILE} runs.html --json"));
    finished.assert_ends(0, &["is damaged in line 1", "ignoring \"runs.html\""]);
    assert_eq!(finished.json(), serde_json::json!({ "runs": 2, "page": "runs-2.html" }));
    let page = text(&workspace, "runs-2.html");
    assert!(page.len() < 100_000 && !page.contains("<script") && !page.contains("Center term"));
    for phrase in [
        "<td>long</td><td>62.50%</td>",
        "<td>100000</td>",
        "<td>long</td><td>0.25</td>",
        "<td>model</td><td>lmrn</td>",
    ] {
        assert!(page.contains(phrase), "no {phrase}");
    }
    workspace.run("report long nowhere").assert_ends(1, &["\"nowhere\" is not a run's folder"]);
    workspace.run("report long --out long/metrics.jsonl").assert_ends(1, &["is no page"]);
}
