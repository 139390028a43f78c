//! Sends a run's records as OpenTelemetry traces and metrics, live or from a file.
//!
//! It speaks OTLP through the protocol's own types, not through opentelemetry's SDK, which can
//! neither date a metric in the past, as a stored run needs, nor say what it dropped.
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
mod courier;
mod exporter;
mod links;
mod metrics;
mod queue;
mod traces;
mod wire;

pub use check::check;
pub use config::{Choice, Config, Mistake, Providers, is_endpoint};
pub use courier::Problem;
pub use exporter::{Exporter, Mode, Outcome};
pub use links::current_traceparent;
pub use opentelemetry;
