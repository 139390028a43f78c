//! Reports on stored runs: reads their files, merges their ranks, compares them and renders HTML.
//! Only the program needs this, so a training program does not compile it.
//!
//! This crate is internal to `candle-meter`: its API may change in any release.

mod comparison;
mod cost_report;
mod crash;
mod html;
mod job;
mod main_steps;
mod stored_rank;
mod stored_run;

pub use comparison::{compare, compare_for_json};
pub use cost_report::CostReport;
pub use html::{document, html};
pub use stored_rank::{StoredRank, Visit};
pub use stored_run::{StoredRun, summarize};
