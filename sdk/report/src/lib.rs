//! Reports on stored runs: reads their files, merges their ranks, compares them and renders HTML.
//! Only the program needs this, so a training program does not compile it.
//!
//! This crate is internal to `candle-meter`: its API may change in any release.

mod comparison;
mod html;
mod job;
mod stored;
mod study;

pub use comparison::compare;
pub use html::{document, html};
pub use stored::{StoredRank, StoredRun, Visit, summarize};
pub use study::Study;
