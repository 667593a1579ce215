//! Classifiers by cosine, and classifiers of many classes.

#[path = "../common/mod.rs"]
mod common;
mod many;
mod margins;

use facekiln::tape::{Job, Loss, Objective, Optimizer, OptimizerKind, Placement, Precision, Share};

fn job(batch: usize, loss: Loss) -> Job {
    Job {
        batch,
        objective: Objective::Loss(loss),
        precision: Precision::F32,
        optimizer: Optimizer::new(OptimizerKind::Adam),
        images: None,
        seed: 0,
        placement: Placement::Separate,
        share: Share::WHOLE,
    }
}
