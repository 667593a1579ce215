//! Executes a plan on an NVIDIA GPU: each instruction becomes a few launches, and each phase one graph.

mod branches;
mod code;
mod conv;
#[cfg(test)]
mod coverage;
pub mod driver;
mod executor;
mod gpu;
mod graph;
mod head;
mod launch;
mod link;
mod loss;
mod lower;
mod memory;
mod nccl;
mod norm;
mod optimizer;
mod patches;
mod product;
mod schedule;
mod tensor_map;
mod tiles;
mod tiling;
mod tuning;
mod upload;

pub use executor::CudaExecutor;
pub use gpu::{Card, Gpu};
pub use graph::Untimed;
pub use link::Link;
pub use nccl::nccl_release;
pub use product::{Choice, Product, Variant};
pub use tiles::Kernels;
pub use tuning::{Tuned, Tuner, serve_tuner};
