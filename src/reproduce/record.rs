//! What is kept of one run.

use serde::{Deserialize, Serialize};

use super::table::Build;

/// Decides a run on a given set. Arms that come to the same key share the run.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Key {
    /// As `train` takes them.
    pub flags: String,
    pub build: Build,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Record {
    pub device: String,
    pub parameters: usize,
    /// One for each epoch. From the one in which a run diverged, they have only the accuracy of a guess.
    pub epochs: Vec<Point>,
    /// The step at which it did.
    pub diverged: Option<usize>,
    /// After the last epoch: each image's position in the set, and the class that it was given.
    pub misnamed: Vec<(usize, usize)>,
    /// The held-out images' classes and embeddings, where those lie in the plane.
    pub plane: Vec<(usize, [f32; 2])>,
    pub times: Option<Times>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Point {
    pub loss: Option<f64>,
    pub softmax: Option<f64>,
    pub holdout_loss: Option<f64>,
    pub accuracy: Option<f64>,
}

/// In milliseconds an image.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Times {
    pub forward: f64,
    /// With the update.
    pub backward: f64,
    pub step: f64,
    pub watts: Option<f64>,
}
