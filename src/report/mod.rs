//! What a run shows of itself: `report.html`, and events for TensorBoard.

mod drawing;
mod reporter;
mod run;
mod tensorboard;
mod trace;

pub use drawing::page;
pub use reporter::Reporter;
pub use run::Run;
