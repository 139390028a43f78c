//! A live run's way to an OpenTelemetry collector. Both builds have the same items.

#[cfg(not(feature = "otlp"))]
mod absent;
#[cfg(feature = "otlp")]
mod otlp;

#[cfg(not(feature = "otlp"))]
pub(crate) use absent::{Choice, Export, current_traceparent};
#[cfg(feature = "otlp")]
pub(crate) use otlp::{Choice, Export, current_traceparent};
