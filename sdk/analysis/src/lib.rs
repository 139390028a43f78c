//! Turns a run's records into a summary, findings, advice, a forecast and plain text. The same code serves
//! a live run and a stored one.
//!
//! Four types consume records, independently of each other:
//!
//! | Type | Produces | Module |
//! |---|---|---|
//! | [`Summarizer`] | [`Summary`] and [`Progress`], which `text` renders | `summarizer` |
//! | [`Diagnostics`] | Findings | `findings` |
//! | [`Forecaster`](forecast::Forecaster) | Forecasts of the run's end | `forecast` |
//! | [`Tracer`] | Single steps as spans, for the exports | `trace` |
//!
//! This crate is internal to `candle-meter`, which re-exports the types that users need.

mod advice;
pub mod cost_model;
mod coverage;
mod dtype;
mod energy;
mod findings;
pub mod forecast;
mod gpu;
mod layer_rows;
pub mod least_squares;
mod markdown;
mod memory_tracker;
mod operator_rows;
mod page;
pub mod plan;
mod progress;
mod statistics;
mod summarizer;
mod summary;
pub mod text;
mod trace;
mod values;

pub use advice::allocator_variables;
pub use dtype::Dtype;
pub use findings::{Diagnostics, headline, verdict};
pub use gpu::{CPU, Device, Gpus};
pub use layer_rows::{DATA_PATH, Layers, OPTIMIZER_PATH, OTHER_PATH, path_of};
pub use page::{Column, Page, Row, Table, paragraph};
pub use progress::Progress;
pub use statistics::{quantile, spread};
pub use summarizer::{Summarizer, final_cost, is_own_work, job_cost, own_work_ms};
pub use summary::{
    Advice, Breakdown, Component, Cost, CostPart, Emissions, Energy, ForecastCheck,
    ForecastSummary, GpuSummary, InferencePart, InferenceSummary, JobSummary, Latency,
    LayerSummary, MemorySummary, OperatorSummary, PhaseMemory, PhaseSummary, Quantiles,
    RankSummary, RuntimeSummary, Series, ShapeSummary, Steps, Summary, TensorSummary, Usage,
};
pub use text::{cell, page};
pub use trace::{LayerCall, OperatorCall, Span, Traced, Tracer};
pub use values::{VisitMeans, find_name, recorded_values, value_name};
