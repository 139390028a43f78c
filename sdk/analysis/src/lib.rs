//! Turns a run's records into a summary, findings, a forecast and plain text. The same code serves a
//! live run and a stored one.
//!
//! This crate is internal to `candle-meter`, which re-exports the types that users need.

mod breakdown;
mod cost;
mod coverage;
mod dtype;
mod energy;
mod findings;
pub mod forecast;
mod forecast_checks;
mod gpu;
mod inference;
mod job;
pub mod least_squares;
mod memory;
mod page;
pub mod plan;
mod progress;
mod rows;
mod statistics;
mod summarizer;
mod summary;
mod tally;
pub mod text;
mod trace;

pub use cost::{Cost, CostPart, at_the_end};
pub use dtype::Dtype;
pub use energy::figures::{Component, Emissions, Energy, GpuSummary, Usage};
pub use findings::{Diagnostics, headline, verdict};
pub use forecast_checks::{ForecastCheck, ForecastSummary};
pub use gpu::{CPU, Device, Gpus};
pub use inference::{InferencePart, InferenceSummary, Latency};
pub use job::{JobSummary, RankSummary};
pub use memory::MemorySummary;
pub use page::{Column, Page, Row, Table};
pub use progress::Progress;
pub use rows::{DATA_PATH, Layers, OPTIMIZER_PATH, OTHER_PATH};
pub use statistics::{quantile, spread};
pub use summarizer::Summarizer;
pub use summary::{Breakdown, LayerSummary, PhaseSummary, Quantiles, Series, Steps, Summary};
pub use text::{cell, page, paragraph};
pub use trace::{LayerCall, Span, Traced, Tracer};
