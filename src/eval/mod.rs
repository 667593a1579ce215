//! Using a trained model: embeddings, scores and names.

mod calibration;
mod embedder;
mod features;
mod gallery;
mod identification;
mod naming;
mod overlap;
mod pages;
mod pairs;
mod ranking;
mod roc;
mod tail;
mod verification;
mod verifier;

pub use crate::train::scoring::scale_to_unit_length;
pub use calibration::{Calibration, Strangers};
pub use embedder::{Embedded, Embedder, Views, cosine};
pub use features::{paths_beside, save_feat_tree, save_npy};
pub use gallery::{Enrolment, Gallery};
pub use identification::{Answer, Confusion, Identification, Method};
pub use naming::{Match, class_threshold, nearest_classes};
pub use overlap::{Overlap, Trained};
pub use pages::Sheet;
pub use pairs::{Pair, Pairs};
pub use roc::Roc;
pub use verification::{Fold, Scored, Verification};
pub use verifier::{Tests, Verifier};
