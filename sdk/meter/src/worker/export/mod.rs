//! Connects a live run to the OpenTelemetry exporter. Builds with and without the feature `otlp`
//! have the same items.

#[cfg(not(feature = "otlp"))]
mod absent;
#[cfg(feature = "otlp")]
mod otlp;

#[cfg(not(feature = "otlp"))]
pub(crate) use absent::{Export, ExportOptions};
#[cfg(feature = "otlp")]
pub(crate) use otlp::{Export, ExportOptions};
