//! Mutants of landmark files, unlabelled lists, galleries and models end in a result or an error.

use facekiln::backend::Device;
use facekiln::data::{Images, Template};
use facekiln::eval::{Embedder, Gallery, Views};
use facekiln::files::SavedModel;

use super::common::Workspace;
use super::common::fuzz::{assert_passes_under_limits, fuzz, mutated, mutated_tensors};
use super::common::tiny::Tiny;
use super::galleries::three_faces;
use super::{numbers, photo, save, tiny_model};

#[test]
fn no_mutant_crashes_or_hangs_a_reader() {
    assert_passes_under_limits("fuzz::read_mutants");
}

#[test]
#[ignore = "the test above runs it, under limits"]
fn read_mutants() {
    let (workspace, model) = (Workspace::new(), tiny_model());
    save(&workspace, "photos/a b/1.bmp", &photo(0));
    let photos = || Images::unlabelled(&workspace.path("photos"), None).unwrap();
    for (name, sound) in [
        ("points.txt", format!("2\nx y\na b/1.bmp {0} 0.9\nb/1.bmp {0} 0.9\n", numbers(0, " "))),
        ("points.csv", format!("0,\"a b/1.bmp\",7,{}\n", numbers(0, ","))),
        ("1.5pt", numbers(0, "\n")),
    ] {
        fuzz(name, |random| {
            workspace.write(name, mutated(sound.as_bytes(), &[b"1e30", b"-1e300", b"1e-300"], random));
            let images = photos().with_landmarks(&workspace.path(name))?;
            let template = [Template::Arcface, Template::Lightcnn][random.below(2)];
            images.picture(0, Some(template)).map_err(|image| anyhow::anyhow!("{image}"))
        });
    }
    fuzz("paths", |random| {
        workspace.write("paths", mutated(b"path\r\n/photos/a b/1.bmp\r\nphotos/2.bmp\r\n", &[], random));
        Images::unlabelled(&workspace.path("paths"), None)
    });

    let (names, rows) = three_faces();
    Gallery::enroll(&workspace.path("gallery"), &model, &names, rows.view()).unwrap();
    let sound = workspace.read("gallery");
    fuzz("gallery", |random| {
        workspace.write("mutant", mutated_tensors(&sound, random));
        let gallery = Gallery::open(&workspace.path("mutant"), &model)?;
        gallery.people()?;
        for (found, name) in gallery.nearest(rows.view())?.into_iter().zip(names) {
            assert!(found.unwrap().name == name || found.unwrap().similarity < 0.9, "{found:?}");
        }
        Ok(())
    });

    model.save(&workspace.path("model")).unwrap();
    let (sound, network) = (workspace.read("model"), Tiny::new().network);
    fuzz("model", |random| {
        workspace.write("mutant", mutated_tensors(&sound, random));
        let model = SavedModel::read_as(&workspace.path("mutant"), |_, _| Ok(network.clone()))?;
        Embedder::with_batch(&Device::CPU, &model, None, 1)?.embed(&photos(), Views::Plain, &|_, _| {})
    });
}
