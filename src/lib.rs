//! Trains, profiles and runs face-recognition networks on hand-written CUDA kernels, or on the CPU.
//!
//! | To | Start from |
//! |---|---|
//! | Open a GPU or the CPU | [`backend::Device`] |
//! | Write a network, or take a built-in one | [`tape::Tape`], [`models::Architecture`] |
//! | Read faces | [`data::read_folder`] to train on, and [`data::Images`] to run a model on |
//! | Train, and save the model | [`train::Trainer`], [`train::Recipe`], [`train::ModelFile`] |
//! | Open, import or export a model | [`files::SavedModel`], [`files::import`], [`files::export_onnx`] |
//! | Embed, compare and name faces | [`eval::Embedder`], [`eval::cosine`], [`eval::Gallery`] |
//!
//! Calls that can fail return an [`anyhow::Result`], whose chain names the file and the cause. Whatever these pages
//! hide is public only for the program and the tests, and may change in any release.
//!
//! # Training a network of your own
//!
//! ```no_run
#![doc = include_str!("../examples/own_network.rs")]
//! ```
//!
//! `examples/name_faces.rs` goes on from a saved model to a name.

pub mod backend;
pub mod data;
mod dispatch;
pub mod eval;
pub mod files;
pub mod models;
mod names;
#[doc(hidden)]
pub mod page;
#[doc(hidden)]
pub mod random;
pub mod ranks;
pub mod report;
pub mod reproduce;
pub mod tape;
pub mod train;
pub mod validate;
