//! Turns a run's records into a summary, and a summary into text. The same code serves a live run
//! and a stored one.
//!
//! This crate is internal to `candle-meter`, which re-exports the types that users need.

mod energy;
mod forecast;
mod job;
mod progress;
mod rows;
mod stored;
mod summarizer;
mod summary;
mod tally;
mod text;
mod trace;

pub use energy::figures::{Component, Emissions, Energy, GpuSummary, Usage};
pub use forecast::{ForecastCheck, ForecastSummary};
pub use job::{JobSummary, RankSummary};
pub use progress::Progress;
pub use rows::{DATA_PATH, OPTIMIZER_PATH, OTHER_PATH};
pub use stored::{StoredRank, StoredRun, Visit, summarize};
pub use summarizer::Summarizer;
pub use summary::{Breakdown, LayerSummary, PhaseSummary, Quantiles, Series, Steps, Summary};
pub use text::{cell, paragraph};
pub use trace::{LayerCall, Span, Traced, Tracer};
