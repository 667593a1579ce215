//! Enrols some people and names a face: `cargo run --release --example name_faces MODEL PEOPLE GALLERY IMAGE`.

use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use facekiln::backend::{Device, DeviceChoice};
use facekiln::data::Images;
use facekiln::eval::{Embedder, Gallery, Views};
use facekiln::files::SavedModel;

fn main() -> Result<()> {
    let arguments: Vec<PathBuf> = std::env::args_os().skip(1).map(PathBuf::from).collect();
    let [model, people, gallery, image] = &arguments[..] else { bail!("give MODEL PEOPLE GALLERY IMAGE") };
    let model = SavedModel::read(model)?;
    let threshold = model.threshold.context("the model has no threshold: run `facekiln calibrate` first")?;
    let mut embedder = Embedder::new(&Device::open(DeviceChoice::Auto)?, &model, None)?;
    let mut embed = |images: &Images| {
        let embedded = embedder.embed(images, Views::Plain, &|_, _| {})?;
        embedded.check_unreadable(0).map(|()| embedded)
    };

    // For photos, add `.with_landmarks(file)?`, or `.with_points(points)` from a detector of your own.
    let people = Images::open(people, None)?;
    let known = embed(&people)?;
    let names: Vec<&str> = known.indices.iter().map(|&index| people.person(index)).collect();
    Gallery::enroll(gallery, &model, &names, known.rows.view())?;

    let faces = embed(&Images::at(&[image])?)?;
    let gallery = Gallery::open(gallery, &model)?;
    for found in gallery.nearest(faces.rows.view())? {
        match found.filter(|found| found.similarity >= threshold.for_gallery(gallery.images())) {
            Some(found) => println!("{:?}, with a similarity of {:.3}", found.name, found.similarity),
            None => println!("unknown"),
        }
    }
    Ok(())
}
