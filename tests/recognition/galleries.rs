//! The gallery's file and its search, through the library.

use std::path::Path;

use facekiln::eval::{Enrolment, Gallery, cosine};
use facekiln::files::SavedModel;
use facekiln::models::{Architecture, Model};
use facekiln::random::{Purpose, Random};
use ndarray::{Array2, array};

use super::common::Workspace;
use super::tiny_model;

pub fn three_faces() -> ([&'static str; 3], Array2<f32>) {
    (["Ann", "Zoë", "Ann"], array![[1., 0., 0., 0., 0.], [0., 3., 4., 0., 0.], [1., 1., 1., 1., -1.]])
}

#[test]
fn the_search_finds_what_comparing_with_every_image_finds() {
    let network = Architecture::new(Model::Resnet18).network(2, 0.0).unwrap();
    let wide = SavedModel { weights: network.starting_weights(0), network, ..tiny_model() };
    let mut random = Random::new(0, Purpose::Validation, 0);
    // With a large common part, the cosines differ by far less than a byte resolves.
    for (model, common) in [(&tiny_model(), 0.0), (&wide, 0.0), (&wide, 1.0), (&wide, 20.0)] {
        let (workspace, width) = (Workspace::new(), model.embedding_width());
        let mut draw =
            |count| Array2::from_shape_simple_fn((count, width), || common + random.uniform() as f32 - 0.5);
        let (enrolled, queries) = (draw(3001), draw(20));
        let names: Vec<String> = (0..3001).map(|index| index.to_string()).collect();
        Gallery::enroll(&workspace.path("g"), model, &names, enrolled.view()).unwrap();
        let gallery = Gallery::open(&workspace.path("g"), model).unwrap();
        for (query, found) in queries.rows().into_iter().zip(gallery.nearest(queries.view()).unwrap()) {
            let best = enrolled.rows().into_iter().map(|row| cosine(query, row)).fold(-1.0, f32::max);
            let own = cosine(query, enrolled.row(found.unwrap().name.parse().unwrap()));
            assert!(
                (best - own).abs() < 1e-6 && (best - found.unwrap().similarity).abs() < 1e-6,
                "{found:?}"
            );
        }
    }
}

#[test]
fn a_gallery_of_version_1_opens_and_is_still_what_is_written() {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/gallery-version-1.safetensors");
    let (workspace, model, (names, rows)) = (Workspace::new(), tiny_model(), three_faces());
    Gallery::enroll(&workspace.path("g"), &model, &names, rows.view()).unwrap();
    assert_eq!(workspace.read("g"), std::fs::read(&path).unwrap());
    let gallery = Gallery::open(&path, &model).unwrap();
    assert_eq!(gallery.people().unwrap(), [("Ann", 2), ("Zoë", 1)].into());
    let found = gallery.nearest(array![[0., 0., 2., 0., 0.]].view()).unwrap()[0].unwrap();
    assert!(found.name == "Zoë" && (found.similarity - 0.8).abs() < 1e-6, "{found:?}");
}

#[test]
fn a_picture_is_enrolled_once_and_a_failed_change_changes_nothing() {
    let (workspace, model, (names, rows)) = (Workspace::new(), tiny_model(), three_faces());
    let path = workspace.path("g");
    Gallery::enroll(&path, &model, &names, rows.view()).unwrap();
    let before = workspace.read("g");
    let again = Gallery::enroll(&path, &model, &["Ann", "Bob", "Ann"], rows.view()).unwrap();
    assert_eq!(again, [Enrolment::AlreadyThere, Enrolment::TakenBy("Zoë".into()), Enrolment::AlreadyThere]);
    assert!(Gallery::remove(&path, &model, &["Ann", "Bob"]).unwrap_err().to_string().contains("Bob"));
    assert!(Gallery::enroll(&path, &model, &["Bob"], array![[f32::NAN, 0., 0., 0., 0.]].view()).is_err());
    assert_eq!(workspace.read("g"), before);

    Gallery::remove(&path, &model, &["Ann", "Zoë"]).unwrap();
    assert_eq!(Gallery::open(&path, &model).unwrap().nearest(rows.view()).unwrap(), [None; 3]);
    assert!(memchr::memmem::find(&workspace.read("g"), b"Ann").is_none());
}

#[test]
fn enrolments_at_the_same_time_all_count() {
    let (workspace, model) = (Workspace::new(), tiny_model());
    std::thread::scope(|scope| {
        for person in 0..8_u8 {
            let (path, model, row) = (workspace.path("g"), &model, array![[1., person.into(), 0., 0., 0.]]);
            scope.spawn(move || Gallery::enroll(&path, model, &[person.to_string()], row.view()).unwrap());
        }
    });
    assert_eq!(Gallery::open(&workspace.path("g"), &model).unwrap().people().unwrap().len(), 8);
}

#[test]
fn damage_and_a_newer_version_are_named() {
    let (workspace, model, (names, rows)) = (Workspace::new(), tiny_model(), three_faces());
    Gallery::enroll(&workspace.path("g"), &model, &names, rows.view()).unwrap();
    let sound = workspace.read("g");
    for (old, new, cause) in [
        (&b"AnnZo"[..], &b"AnoZo"[..], "damaged in image 1"),
        (&0.8_f32.to_le_bytes(), &0.9_f32.to_le_bytes(), "damaged in image 2"),
        (b"version\":\"1", b"version\":\"2", "needs a later facekiln"),
    ] {
        let at = memchr::memmem::find(&sound, old).unwrap();
        workspace.write("bad", [&sound[..at], new, &sound[at + old.len()..]].concat());
        let search =
            Gallery::open(&workspace.path("bad"), &model).and_then(|it| it.nearest(rows.view()).map(drop));
        for error in
            [search, Gallery::remove(&workspace.path("bad"), &model, &["Zoë"])].map(Result::unwrap_err)
        {
            assert!(format!("{error:#}").contains(cause) && error.to_string().contains("bad"), "{error:#}");
        }
    }
}
