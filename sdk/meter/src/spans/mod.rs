//! The meter's dealings with `tracing`. Without that feature, a stand-in has the same interface.

#[cfg(not(feature = "tracing"))]
mod absent;
#[cfg(feature = "tracing")]
mod layer;
#[cfg(feature = "tracing")]
mod log;

#[cfg(not(feature = "tracing"))]
pub(crate) use absent::{Log, are_missing};
#[cfg(feature = "tracing")]
pub use layer::{tracing_layer, tracing_layer_for};
#[cfg(feature = "tracing")]
pub(crate) use {layer::are_missing, log::Log};
