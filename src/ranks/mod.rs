//! The processes of a run on several GPUs: which of them this one is, and how they keep track of each other.

mod launcher;
mod meeting;
mod notes;

pub use launcher::Launched;
pub use meeting::Meeting;
