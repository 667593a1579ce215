//! Networks as plain data, and the planner that turns one into instructions for a backend.
//!
//! A model records small [`Op`]s on a [`Tape`]. [`Plan::new`] fuses them, derives the backward pass and
//! places every tensor in memory.

mod backward;
mod centres;
mod feed;
mod forward;
mod fusion;
mod head;
#[doc(hidden)]
pub mod instruction;
mod job;
mod layout;
mod loss;
mod memory;
mod op;
mod parameter;
mod plan;
mod recompute;
mod record;
mod share;

#[doc(hidden)]
pub use feed::{FEED_SLOTS, LossTerms, Mined, Noise, Sample, StepRates, StepState};
#[doc(hidden)]
pub use forward::Selection;
pub use head::{CosineMargin, MarginKind, Score};
pub use job::{ImageSet, Job, Objective, Optimizer, OptimizerKind, Precision, RateMemory};
#[doc(hidden)]
pub use layout::{CHANNEL_MULTIPLE, ParameterLayout, Piece};
pub use loss::Loss;
#[doc(hidden)]
pub use memory::{Allocation, Buffer, Element, Place, Placement};
pub(crate) use memory::{MemoryMap, Storages};
pub use op::{NORM_EPSILON, NORM_MOMENTUM, Node, NormParameters, Normalisation, Op, Shape, Value, Window};
pub use parameter::{Parameter, ParameterId, Role, Start, Weights};
#[doc(hidden)]
pub use plan::{MAX_BATCH, Phase, Plan, Target, WeightSet};
pub use record::{Layer, Network, Tape};
pub use share::Rank;
#[doc(hidden)]
pub use share::{MAX_BATCHES, Share};
