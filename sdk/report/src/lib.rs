//! Reports on stored runs: reads their files, merges their ranks, compares them and renders HTML.
//! Only the program needs this, so a training program does not compile it.
//!
//! This crate is internal to `candle-meter`: its API may change in any release.

mod comparison;
mod cost_report;
mod crash;
mod curve;
mod history;
mod html;
mod job;
pub mod listing;
mod main_steps;
mod rank_reader;
mod settings;
mod state;
mod stored_rank;
mod stored_run;

pub use comparison::{compare, compare_for_json};
pub use cost_report::CostReport;
pub use curve::{Curve, Point, Position};
pub use history::History;
pub use html::{document, html, listing_html};
pub use main_steps::with_main_steps;
pub use state::State;
pub use stored_rank::{StoredRank, Visit};
pub use stored_run::{RunFollower, StoredRun, summarize};
