//! Turns a run's records into a summary, and a summary into text. The same code serves a live run
//! and a stored one.
//!
//! This crate is internal to `candle-meter`, which re-exports the types that users need.

mod energy;
mod progress;
mod rows;
mod summarizer;
mod summary;
mod tally;
mod text;

pub use energy::figures::{Component, Emissions, Energy, GpuSummary, Usage};
pub use progress::Progress;
pub use summarizer::{Summarizer, summarize};
pub use summary::{Breakdown, LayerSummary, PhaseSummary, Quantiles, Series, Steps, Summary};
