//! Trains, profiles and runs face-recognition networks on hand-written CUDA kernels.

pub mod backend;
pub mod data;
mod dispatch;
pub mod eval;
pub mod files;
pub mod models;
pub mod page;
pub mod random;
pub mod report;
pub mod reproduce;
pub mod tape;
pub mod train;
pub mod validate;
