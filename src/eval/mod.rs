//! Using a trained model: embeddings, scores and names.

mod embedder;
mod features;
mod gallery;
mod naming;

pub use embedder::{Embedded, Embedder, Views, cosine, scale_to_unit_length};
pub use features::{save_feat_tree, save_npy};
pub use gallery::{Enrolment, Gallery};
pub use naming::{Match, class_threshold, nearest_classes};
