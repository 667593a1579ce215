//! `align`, and what a model remembers of it.

use image::GenericImageView;

use super::common::Workspace;
use super::{numbers, photo, rows, save, untrained};

/// Three photos each of two people, with `points.txt`.
fn with_photos() -> Workspace {
    let (workspace, mut points) = (Workspace::new(), String::new());
    for number in 0..6 {
        let name = format!("p{}/{number}.png", number % 2);
        save(&workspace, &format!("photos/{name}"), &photo(number));
        points += &format!("{name} {}\n", numbers(number as usize, " "));
    }
    workspace.write("points.txt", points);
    workspace
}

#[test]
fn crops_keep_their_names_and_nothing_is_written_over() {
    let workspace = with_photos();
    save(&workspace, "photos/p0/a.jpg", &photo(7));
    save(&workspace, "photos/p0/b.gif", &photo(8).to_rgba8().into());
    save(&workspace, "photos/p0/lacking.png", &photo(9));
    workspace.write("photos/p0/c.pgm", [&b"P5 250 250 255\n"[..], &[90; 250 * 250]].concat());
    let more = ["a.jpg", "b.gif", "c.pgm"].map(|name| format!("p0/{name} {}\n", numbers(0, " ")));
    workspace.write("points.txt", [workspace.read("points.txt"), more.concat().into()].concat());

    let aligned = workspace.run("align photos --landmarks points.txt --out crops --json");
    aligned.assert_ends(0, &["leaving out", "lacking.png"]);
    assert_eq!((&aligned.json()["images"], &aligned.json()["unreadable"]), (&9.into(), &1.into()));
    for name in ["p1/1.png", "p0/a.jpg", "p0/b.png", "p0/c.pgm"] {
        assert_eq!(image::open(workspace.path("crops").join(name)).unwrap().dimensions(), (112, 112));
    }
    assert!(workspace.read("crops/p0/c.pgm").starts_with(b"P5"));
    workspace.run("align photos --landmarks points.txt --out crops").assert_ends(1, &["already there"]);
    workspace.run("align photos --landmarks points.txt --out photos").assert_ends(1, &["already there"]);

    std::fs::create_dir(workspace.path("wide")).unwrap();
    workspace.run("align photos --landmarks points.txt --out wide --template lightcnn --png --json").json();
    assert_eq!(image::open(workspace.path("wide/p0/a.png")).unwrap().dimensions(), (144, 144));
}

#[test]
fn a_list_cannot_lead_a_crop_out_of_its_folder() {
    let workspace = with_photos();
    workspace.write("lists/up.txt", "../photos/p0/0.png\n");
    let before = workspace.read("photos/p0/0.png");
    workspace.run("align lists/up.txt --landmarks points.txt --out crops --json").json();
    assert!(workspace.path("crops/photos/p0/0.png").exists() && workspace.read("photos/p0/0.png") == before);
}

#[test]
fn a_model_aligns_later_photos_as_it_did_its_own_and_names_unaligned_ones() {
    let workspace = with_photos();
    untrained(&workspace, "run", "photos --landmarks points.txt --template lightcnn");
    workspace.run("align photos --landmarks points.txt --out crops --template lightcnn --json").json();
    let embed =
        |line: &str| workspace.run(&format!("embed run/model.safetensors {line} --device cpu --json"));
    embed("photos --landmarks points.txt --out a.npy").json();
    embed("crops --out b.npy").json();
    assert_eq!(rows(&workspace, "a.npy"), rows(&workspace, "b.npy"));

    embed("photos --out c.npy").assert_ends(1, &["aligned to lightcnn's 144×144", "250×250", "--landmarks"]);
    assert!(!workspace.path("c.npy").exists());
    embed("photos --aligned --out c.npy").json();
    assert_ne!(rows(&workspace, "a.npy"), rows(&workspace, "c.npy"));
    for command in ["compare", "identify"] {
        let line =
            format!("{command} run/model.safetensors photos/p0/0.png photos/p1/1.png --device cpu --json");
        workspace.run(&line).assert_ends(1, &["--landmarks"]);
        workspace.run(&format!("{line} --landmarks points.txt")).json();
    }
}

#[test]
fn a_model_that_was_trained_on_crops_knows_their_template_by_its_size() {
    let workspace = with_photos();
    workspace.run("align photos --landmarks points.txt --out crops --template lightcnn --json").json();
    untrained(&workspace, "run", "crops");
    let embed = |line: &str| workspace.run(&format!("embed run/model.safetensors {line} --device cpu"));
    for line in ["photos --landmarks points.txt --out a.npy", "crops --out b.npy"] {
        assert!(!embed(line).stderr.contains("warning"));
    }
    assert_eq!(rows(&workspace, "a.npy"), rows(&workspace, "b.npy"));
    embed("photos --out c.npy").assert_ends(0, &["aligned crops of 144×144", "250×250", "--landmarks"]);

    untrained(&workspace, "tuned", "photos --landmarks points.txt --init run/model.safetensors");
    assert!(
        String::from_utf8(workspace.read("tuned/config.toml")).unwrap().contains("template = \"lightcnn\"")
    );
}

#[test]
fn a_run_is_tied_to_its_landmarks() {
    let workspace = with_photos();
    untrained(&workspace, "run", "photos --landmarks points.txt");
    untrained(&workspace, "again", "--config run/config.toml");
    assert_eq!(workspace.read("run/images.jsonl"), workspace.read("again/images.jsonl"));
    workspace.train("photos --out run --resume").json();
    let text = String::from_utf8(workspace.read("points.txt")).unwrap();
    workspace.write("points.txt", text.replacen("105", "104", 1));
    workspace.train("photos --out run --resume").assert_ends(1, &["p0/0.png", "other landmarks"]);
    workspace.train("photos/p0 --out other --config run/config.toml").assert_ends(2, &["give --landmarks"]);
}
