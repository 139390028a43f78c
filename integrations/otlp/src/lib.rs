//! Sends a run's records as OpenTelemetry traces and metrics, live or from a file.
//!
//! [`Exporter`] turns records into spans (`traces`) and data points (`metrics`), and puts them in a
//! `queue`. For each of the two signals a thread (`sender`) takes batches from its queue and sends
//! them over HTTP or gRPC (`wire`).
//!
//! The crate uses OTLP's message types directly. opentelemetry's SDK can neither give a metric a
//! past timestamp, which a stored run needs, nor report what it dropped.
//!
//! This crate is internal to `candle-meter`: its API may change in any release.

#![forbid(unsafe_code)]
#![cfg_attr(
    not(test),
    warn(clippy::unwrap_used, clippy::expect_used, clippy::panic)
)]

mod attributes;
mod check;
mod config;
mod exporter;
mod links;
mod metrics;
mod mode;
mod problem;
mod queue;
mod sender;
mod traces;
mod wire;

pub use check::check;
pub use config::{Config, ExportOptions, Providers, VariableError, is_endpoint};
pub use exporter::{ExportReport, Exporter};
pub use links::current_traceparent;
pub use mode::Mode;
pub use opentelemetry;
pub use problem::ExportError;
