//! From photos to names: aligning, embedding, galleries and the commands on them.

mod alignment;
#[path = "../common/mod.rs"]
mod common;
mod embedding;
mod fuzz;
mod galleries;
mod landmarks;
mod naming;

use std::fs::File;

use common::Workspace;
use common::tiny::Tiny;
use facekiln::data::Points;
use facekiln::files::SavedModel;
use image::{DynamicImage, Rgb, RgbImage};
use ndarray::Array2;
use ndarray_npy::ReadNpyExt;

/// A face in a photo of 250×250.
const FACE: Points = [[105.0, 113.0], [148.0, 117.0], [122.5, 137.0], [106.0, 158.0], [141.0, 161.0]];

/// Saves the starting weights of a small ResNet as `RUN/model.safetensors`.
fn untrained(workspace: &Workspace, run: &str, flags: &str) {
    workspace.train(&format!("--out {run} --steps 0 {flags}")).json();
}

/// A model of a few hundred weights, whose embeddings have 5 numbers. Stored galleries were made with it.
fn tiny_model() -> SavedModel {
    let Tiny { network, data, .. } = Tiny::new();
    SavedModel {
        architecture: None,
        weights: network.starting_weights(0),
        network,
        framing: data.framing,
        classes: data.classes,
        steps: 20,
        crop_size: None,
        threshold: None,
    }
}

/// No two are alike, nor any two places in one.
fn photo(number: u32) -> DynamicImage {
    let colour = |x: u32, y: u32| {
        Rgb([x + 40 * number, y * (number + 1), (x / 9 + y / 7) % 2 * 200].map(|it| it as u8))
    };
    RgbImage::from_fn(250, 250, colour).into()
}

fn save(workspace: &Workspace, name: &str, image: &DynamicImage) {
    workspace.write(name, "");
    image.save(workspace.path(name)).unwrap();
}

/// [`FACE`], moved by a number of pixels, as x and y in turn.
fn numbers(moved: usize, between: &str) -> String {
    FACE.as_flattened().iter().map(|it| (it + moved as f64).to_string()).collect::<Vec<_>>().join(between)
}

fn rows(workspace: &Workspace, name: &str) -> Array2<f32> {
    Array2::read_npy(File::open(workspace.path(name)).unwrap()).unwrap()
}
