use std::io::Cursor;

use facekiln::data::read_folder;
use image::{GrayImage, ImageFormat};

use super::*;

#[test]
fn people_come_in_byte_order_with_images_at_any_depth_and_no_clutter() {
    let people = ["f/Zoë/a.pgm", "f/s10/2019/summer/a", "f/s10/b.pgm", "f/s2/a.pgm"];
    let clutter =
        ["f/beside.pgm", "f/.cache/a.pgm", "f/s2/@eaDir/a.pgm", "f/s2/a_Ambient.pgm", "f/s2/b.pgm.bad"];
    let workspace = with_dots(&[&people[..], &clutter].concat());
    for name in ["f/s2/._a.pgm", "f/s2/Thumbs.db", "f/docs/README"] {
        workspace.write(name, "no image");
    }
    let data = read(&workspace, "f");
    assert_eq!(summary(&data), "Zoë=1 s10=2 s10=3 s2=4");
    assert!(data.origins.iter().map(|origin| &origin.name).eq(people.map(|name| &name[2..])));
    assert_eq!((data.ignored.files.len(), data.ignored.unreadable.len()), (5, 0));
    assert_eq!(data.ignored.folders, [workspace.path("f/docs")]);
    assert_eq!(summary(&read(&workspace, "f/s10")), "2019=2");
}

#[test]
fn a_flat_folder_names_people_before_the_dot_or_is_one_person() {
    let yale =
        ["yale/subject01.gif", "yale/subject01.happy", "yale/subject02.sad.gif", "yale/copy/subject01.happy"];
    let workspace = with_dots(&[&yale[..], &["ann/1.jpg", "ann/1.png", "ann/2.jpg"]].concat());
    workspace.write("yale/Readme.txt", b"not UTF-8: \xE9");
    assert_eq!(summary(&read(&workspace, "yale")), "subject01=1 subject01=2 subject02=3");
    assert_eq!(summary(&read(&workspace, "ann")), "ann=5 ann=6 ann=7");
}

#[test]
fn train_beside_test_or_val_is_the_split() {
    let nested = ["a/Test/s1/1", "a/train/s1/1", "a/train/s2/1", "a/val/s2/1", "a/unlabelled/1"];
    let flat = ["b/train/s1.sad", "b/train/s1.wink", "b/train/s2.sad", "b/test/s1.happy"];
    let others =
        ["c/test/1", "c/train/1", "c/zoe/1", "d/test/1.pgm", "d/train/1.pgm", "e/train/s1/1", "e/train/s2/1"];
    let workspace = with_dots(&[&nested[..], &flat, &others].concat());
    assert_eq!(summary(&read(&workspace, "a")), "s1=1* s1=2 s2=3 s2=4*");
    assert_eq!(summary(&read(&workspace, "b")), "s1=9* s1=6 s1=7 s2=8");
    assert_eq!(summary(&read(&workspace, "c")), "test=10 train=11 zoe=12");
    assert_refused(&workspace, "d", "the splits of a set");
    assert_eq!(summary(&read(&workspace, "e")), "s1=15 s2=16");
}

#[test]
fn a_train_folder_of_people_is_never_taken_for_one_person() {
    let named = ["a/training_set/s1/1", "a/training_set/s2/1", "a/Test Data/s1/1"];
    let workspace = with_dots(&[&named[..], &["b/train/s1/1", "b/train/s2/1", "b/eval/s1/1"]].concat());
    assert_eq!(summary(&read(&workspace, "a")), "s1=3* s1=1 s2=2");
    assert_refused(&workspace, "b", "b/eval\" beside it is no test or val folder");
}

#[test]
fn a_readme_that_names_an_image_is_no_list() {
    let workspace = with_dots(&["f/s1.gif", "f/s1.sad", "f/s2.sad"]);
    workspace.write("f/Readme.txt", "s1.gif is lit from the centre");
    assert_eq!(summary(&read(&workspace, "f")), "s1=1 s1=2 s2=3");
}

#[test]
fn a_sets_own_split_is_trained_on_without_its_leaks_and_strangers() {
    let workspace = with_dots(&["f/train/a/1", "f/train/a/2", "f/train/b/1", "f/test/b/2", "f/test/c/1"]);
    workspace.write("f/test/a/copy", dot(2));
    let finished = workspace.train("f --out run --steps 1 --holdout 0");
    finished.assert_ends(
        0,
        &["leaving out 1 image (\"train/a/2\")", "leaving out 1 person (\"c\")", "its own split"],
    );
    let result = finished.json();
    assert_eq!([&result["classes"], &result["train_images"], &result["holdout_images"]], [2, 2, 2]);
}

#[test]
fn damaged_images_are_named_before_training_and_never_trained_on() {
    let workspace = Workspace::with_faces(&[3, 3]);
    workspace.train("faces --out clean --steps 1").json();
    let mut jpeg = Cursor::new(Vec::new());
    GrayImage::from_fn(128, 128, |x, y| [(x * y) as u8].into())
        .write_to(&mut jpeg, ImageFormat::Jpeg)
        .unwrap();
    let bad: [(&str, &[u8], &str); 5] = [
        ("faces/p0/0half.jpg", &jpeg.get_ref()[..jpeg.get_ref().len() / 2], "the JPEG is truncated"),
        ("faces/p0/empty.png", b"", "the file is empty"),
        ("faces/p1/page.jpg", b"<html>Not found</html>", "it is no JPEG"),
        ("faces/p1/huge.pgm", b"P5 60000 60000 255 ", "it has 60000×60000 pixels"),
        ("faces/a/IMG_1.HEIC", b"\0\0\0\x18ftypheic", "it is no JPEG"),
    ];
    bad.iter().for_each(|(name, bytes, _)| workspace.write(name, bytes));
    workspace.write("faces/p0/.DS_Store", "clutter");

    let finished = workspace.train("faces --out run --steps 1");
    let (before_training, _) = finished.stderr.split_once("epoch").unwrap();
    for (name, _, cause) in bad {
        assert!(before_training.contains(&format!("leaving out \"{name}\": {cause}")), "{before_training}");
    }
    assert!(!finished.stderr.contains("DS_Store"));
    assert!(workspace.read("run/model.safetensors") == workspace.read("clean/model.safetensors"));

    let error = read_folder(&workspace.path("faces"), Framing::exact(Shape::new(1, 1, 1))).unwrap_err();
    assert!(format!("{error:#}").contains("5 of its 11 images cannot be read"), "{error:#}");
    ["faces/p0/a.jpg", "faces/p0/b.jpg"].iter().for_each(|name| workspace.write(name, ""));
    workspace.train("faces --out most").assert_ends(1, &["7 of its 13 images cannot be read", "b.jpg"]);
    assert!(!workspace.path("most").exists());
}

#[test]
fn a_picture_in_two_formats_stays_on_one_side_whatever_the_threads() {
    let workspace = Workspace::with_faces(&[2, 3]);
    for name in ["p0/0", "p0/1"] {
        let picture = image::load_from_memory(&workspace.read(&format!("faces/{name}.pgm"))).unwrap();
        picture.to_rgba8().save(workspace.path(&format!("faces/{name}.png"))).unwrap();
    }
    for threads in [1, 3] {
        let result = workspace.train(&format!("faces --out {threads} --steps 1 --threads {threads}")).json();
        assert_eq!([&result["train_images"], &result["holdout_images"]], [4, 3]);
    }
    assert!(workspace.read("1/model.safetensors") == workspace.read("3/model.safetensors"));
}

#[cfg(unix)]
#[test]
fn links_are_followed_and_a_broken_one_is_named_unless_it_is_clutter() {
    let workspace = with_dots(&["f/a/1.pgm", "elsewhere/1.pgm"]);
    let link = |name: &str, target| std::os::unix::fs::symlink(target, workspace.path(name)).unwrap();
    link("f/b", "../elsewhere");
    link("f/a/loop", "..");
    ["f/latest.log", "f/a/latest.log", "f/a/.#1.pgm"].iter().for_each(|name| link(name, "gone.log"));
    let broken = [("f/a/2.best", "gone.png"), ("f/a/2.jpg", "gone"), ("f/c", "gone")];
    broken.iter().for_each(|(name, target)| link(name, target));

    let data = read(&workspace, "f");
    assert_eq!((summary(&data), data.ignored.files.len()), ("a=1 b=2".into(), 2));
    let mut named: Vec<String> = data.ignored.unreadable.iter().map(ToString::to_string).collect();
    named.sort();
    assert_eq!(
        named,
        broken.map(|(name, to)| format!("{:?}: it is a broken link to {to:?}", workspace.path(name)))
    );
}

#[cfg(target_os = "linux")]
#[test]
fn names_that_are_not_utf8_stay_different_people() {
    use std::os::unix::ffi::OsStrExt;
    let workspace = with_dots(&["f/1/a", "f/2/a"]);
    for (old, new) in [("f/1", b"J\xF6rg"), ("f/2", b"J\xFCrg")] {
        std::fs::rename(workspace.path(old), workspace.path("f").join(std::ffi::OsStr::from_bytes(new)))
            .unwrap();
    }
    assert_eq!(summary(&read(&workspace, "f")), r"J\xf6rg=1 J\xfcrg=2");
}

#[test]
fn a_progressive_jpeg_that_is_cut_anywhere_is_unreadable_even_if_it_is_closed() {
    assert_only_the_whole_is_read(include_bytes!("../fixtures/progressive.jpg"));
    assert_only_the_whole_is_read(include_bytes!("../fixtures/progressive-restarts.jpg"));
    assert_only_the_whole_is_read(include_bytes!("../fixtures/progressive-bands.jpg"));
    assert_only_the_whole_is_read(include_bytes!("../fixtures/progressive-means-last.jpg"));
}

fn assert_only_the_whole_is_read(whole: &[u8]) {
    let workspace = Workspace::new();
    for end in 2..whole.len() - 2 {
        workspace.write(&format!("f/cut/{end}.jpg"), &whole[..end]);
        workspace.write(&format!("f/closed/{end}.jpg"), [&whole[..end], b"\xFF\xD9"].concat());
    }
    workspace.write("f/whole/1.jpg", whole);
    let names: Vec<String> = read(&workspace, "f").origins.into_iter().map(|origin| origin.name).collect();
    assert_eq!(names, ["whole/1.jpg"]);
}
