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

#[test]
fn copies_of_a_photo_stay_on_one_side_though_their_points_differ() {
    let workspace = with_photos();
    let mut points = workspace.read("points.txt");
    for number in 0..6 {
        let name = format!("p{}/{number}", number % 2);
        workspace.write(&format!("photos/{name}-copy.png"), workspace.read(&format!("photos/{name}.png")));
        points.extend(format!("{name}-copy.png {}\n", numbers(number + 1, " ")).bytes());
    }
    workspace.write("points.txt", points);
    workspace.run("align photos --landmarks points.txt --out crops --json").json();
    for data in ["photos --landmarks points.txt", "crops"] {
        assert_eq!(workspace.run(&format!("inspect {data} --json")).json()["duplicates"], 6);
    }
    assert_eq!(
        workspace.train("photos --landmarks points.txt --out run --steps 0").json()["holdout_images"],
        4
    );
}

#[test]
fn a_crop_of_a_photo_that_was_trained_on_is_known_as_that() {
    let workspace = with_photos();
    save(&workspace, "photos/p0/6.jpg", &photo(6));
    workspace.write("photos/p1/7.ppm", [b"P6 250 250 255\n", photo(7).as_bytes()].concat());
    let more = ["p0/6.jpg", "p1/7.ppm"].map(|name| format!("{name} {}\n", numbers(0, " ")));
    workspace.write("points.txt", [workspace.read("points.txt"), more.concat().into()].concat());
    untrained(&workspace, "run", "photos --landmarks points.txt --holdout 0");
    workspace.run("align photos --landmarks points.txt --out crops --json").json();
    let scored = workspace.run("eval run/model.safetensors crops --device cpu --json").json();
    assert_eq!((&scored["images"], &scored["overlap"]["images"]), (&8.into(), &8.into()));
    let tune = |line: &str| workspace.train(&format!("{line} --init run/model.safetensors --steps 0"));
    assert_eq!(tune("crops --out tuned").json()["holdout_images"], 0);
    tune("photos --out unaligned").assert_ends(0, &["aligned to arcface", "250×250", "--landmarks"]);
}

#[test]
fn a_table_of_points_can_be_the_list_too() {
    let workspace = with_photos();
    let aligned = workspace.run("align points.txt --root photos --landmarks points.txt --out crops --json");
    assert_eq!(aligned.json()["images"], 6);
    let lst = |line: fn(usize) -> String| (0..6).map(line).collect::<String>();
    workspace.write(
        "photos/insightface.lst",
        lst(|it| format!("0\tp{0}/{it}.png\t{0}\t{1}\n", it % 2, numbers(0, "\t"))),
    );
    workspace.write("photos/im2rec.lst", lst(|it| format!("{it}\t{0}.000000\tp{0}/{it}.png\n", it % 2)));
    for line in ["photos/insightface.lst --landmarks photos/insightface.lst", "photos/im2rec.lst"] {
        let found = workspace.run(&format!("inspect {line} --json")).json();
        assert_eq!((&found["images"], &found["classes"]), (&6.into(), &2.into()));
    }
}
