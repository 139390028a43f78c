//! Turns a run's records into a summary, and a summary into text, Markdown or HTML. The same code serves a live run
//! and a stored one.
//!
//! This crate is internal to `candle-meter`, which re-exports the types that users need.

mod breakdown;
mod comparison;
mod cost;
mod coverage;
mod energy;
mod findings;
mod forecast;
mod html;
mod inference;
mod job;
mod memory;
mod page;
mod progress;
mod rows;
mod statistics;
mod stored;
mod study;
mod summarizer;
mod summary;
mod tally;
mod text;
mod trace;

pub use comparison::compare;
pub use cost::{Cost, CostPart, at_the_end};
pub use energy::figures::{Component, Emissions, Energy, GpuSummary, Usage};
pub use findings::{Examiner, codes, headline};
pub use forecast::{ForecastCheck, ForecastSummary};
pub use html::{document, html};
pub use inference::{InferencePart, InferenceSummary, Latency};
pub use job::{JobSummary, RankSummary};
pub use memory::MemorySummary;
pub use page::{Column, Page, Row, Table};
pub use progress::Progress;
pub use rows::{DATA_PATH, OPTIMIZER_PATH, OTHER_PATH};
pub use statistics::quantile;
pub use stored::{StoredRank, StoredRun, Visit, summarize};
pub use study::Study;
pub use summarizer::Summarizer;
pub use summary::{Breakdown, LayerSummary, PhaseSummary, Quantiles, Series, Steps, Summary};
pub use text::{cell, page, paragraph};
pub use trace::{LayerCall, Span, Traced, Tracer};
