//! The papers' experiments, repeated over seeds, with a verdict on each claim.
//!
//! An [`Experiment`] is a table of arms, which are flags for the ordinary trainer, and of claims about them. A
//! [`Study`] runs the table on a set and returns its [`Findings`].

mod claim;
mod experiments;
mod findings;
mod folder;
mod interval;
mod measure;
mod options;
mod plane;
mod plots;
mod record;
mod report;
mod sheets;
mod study;
mod table;
mod trial;

pub use claim::{Judgement, Verdict};
pub use experiments::Experiment;
pub use findings::{ArmFindings, Findings};
pub use interval::Estimate;
pub use measure::Measure;
pub use options::Options;
pub use study::{Progress, Study};
