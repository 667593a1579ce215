//! Direct convolution: products of the filters and the patches that the windows cover.

pub mod data_gradient;
pub mod forward;
mod patches;
pub mod weight_gradient;
