//! Shows where a [candle](candle_core) training step goes, per layer and per operator, forward
//! and backward, and what it costs in energy and carbon.
//!
//! ```
//! use candle_core::{DType, Device, Module, Result, Tensor};
//! use candle_meter::{Meter, Metered};
//! use candle_nn::{Optimizer, SGD, VarBuilder, VarMap};
//!
//! # fn main() -> Result<()> {
//! # let scratch = tempfile::tempdir()?;
//! # std::env::set_current_dir(&scratch)?;
//! let (device, varmap) = (Device::Cpu, VarMap::new());
//! let weights = VarBuilder::from_varmap(&varmap, DType::F32, &device);
//! let model = candle_nn::linear(8, 8, weights.pp("dense"))?;
//! let batches = (0..10).map(|_| Tensor::randn(0f32, 1., (4, 8), &device));
//!
//! let meter = Meter::builder("example").device(&device).vars(&varmap).start()?;
//! let mut optimizer = Metered::<SGD>::new(varmap.all_vars(), 0.1)?;
//! for batch in meter.data(batches) {
//!     let _step = meter.step();
//!     let loss = model.forward(&batch?)?.sqr()?.mean_all()?;
//!     optimizer.backward_step(&loss)?;
//! }
//! let summary = meter.finish()?;
//! assert_eq!(summary.layer("dense").and_then(|row| row.parameters), Some(72));
//! assert_eq!(summary.training.operator("matmul").map(|row| row.calls), Some(1.0));
//! # Ok(())
//! # }
//! ```
//!
//! Layers are found from the variables' names. [`instrument_layer`] and [`layer`] mark any other
//! piece of a model.
//!
//! The meter changes no result, and never stops or stalls training: only a wrong setting is an
//! error, and that at [`start`](MeterBuilder::start).
//!
//! It also reports training that is silently broken, such as a gradient cut or the origin of a NaN.
//! [`check_gradients`] is the exact test of a model's gradients.
//!
//! A [`Sink`] receives each step and finding while the run goes on.
//!
//! With the feature `cuda`, a CUDA device is timed by its own clock. With `nvml`, which is on by
//! default, its energy is read from the driver. With `tracing`, also on by default, a model's own
//! spans can be its layers. With `otlp`, traces and metrics go to the collector in
//! `OTEL_EXPORTER_OTLP_ENDPOINT`, and `otlp-grpc` adds that protocol.

#![cfg_attr(
    not(test),
    warn(clippy::unwrap_used, clippy::expect_used, clippy::panic)
)]

// Each module uses only those in the rows below it:
//
//   api         what a training program calls
//   worker      the meter's thread: traces to records, and records to the run file and sinks
//   recompute   blocks that run again in the backward pass
//   capture     the training thread's side: marks, probes and the thread-local state
//   health      the values of a graph, its gradients and its weights
//   memory      memory gauges and accounting
//   graph       candle's graph as plain data
//   config, device, error, sink, warning
mod api;
mod capture;
mod config;
mod device;
mod error;
mod graph;
mod health;
mod memory;
mod recompute;
pub mod sink;
pub mod summary;
mod sync;
mod time_slice;
mod usage;
mod warning;
mod worker;

pub use api::{
    Benchmark, Data, GradientCheck, Instrumented, InstrumentedT, Meter, MeterBuilder, Metered,
    Phase, Step, Turn, backward, check_gradients, layer,
};
#[doc(inline)]
pub use candle_meter_analysis::Progress;
pub use candle_meter_analysis::Summary;
/// Makes a layer of each `forward*` method of an `impl` block, or of any function.
///
/// ```
/// # use candle_core::{Result, Tensor};
/// # use candle_meter::instrument_layer;
/// struct Attention;
///
/// #[instrument_layer(kind = "attention")]
/// impl Attention {
///     fn forward(&mut self, x: &Tensor, mask: Option<&Tensor>) -> Result<Tensor> {
///         mask.map_or(Ok(x.clone()), |mask| x + mask)
///     }
/// }
///
/// #[instrument_layer(name = "loss")]
/// fn squared_error(x: &Tensor, y: &Tensor) -> Result<Tensor> {
///     (x - y)?.sqr()?.mean_all()
/// }
/// ```
///
/// | Argument | Meaning | Default |
/// |---|---|---|
/// | `name = "..."` | The layer's part of its path, unless its parameters give it one | The type's name in snake case for a `forward*` method, else the function's |
/// | `kind = "..."` | What sort of layer it is | The same |
/// | `span` | Also enter a `tracing` span, at the level `TRACE`, for other subscribers | No span |
/// | `crate = path` | Where this crate is, if it was renamed | `::candle_meter` |
///
/// Any receiver, generics, arguments and return type are accepted. `?`, `return` and panics close
/// the layer. A `forward*` method that calls another on the same value counts as one call.
pub use candle_meter_macros::instrument_layer;
/// The version of `opentelemetry` whose providers [`MeterBuilder`] takes.
#[cfg(feature = "otlp")]
pub use candle_meter_otlp::opentelemetry;
#[doc(inline)]
pub use candle_meter_record::FindingCode;
#[cfg(feature = "tracing")]
pub use capture::{tracing_layer, tracing_layer_for};
pub use config::{Detail, MemoryPolicy};
pub use error::Error;
pub use recompute::{Dropout, Recompute, RecomputeT, replayed};
pub use sink::Sink;
/// The versions of these crates that [`tracing_layer`] works with.
#[cfg(feature = "tracing")]
pub use {tracing, tracing_subscriber};

/// What the attribute's expansion calls. Not a public API.
#[doc(hidden)]
pub mod __private {
    pub use crate::__layer_span as layer_span;
    pub use crate::capture::{Returned, Site, WithTensors, WithoutTensors, enter, run_once};
}

/// Enters the span of `#[instrument_layer(span)]`. Its field tells `tracing_layer` to skip it.
#[cfg(feature = "tracing")]
#[doc(hidden)]
#[macro_export]
macro_rules! __layer_span {
    ($name:literal) => {
        $crate::tracing::trace_span!($name, candle_meter = $crate::tracing::field::Empty).entered()
    };
}

#[cfg(not(feature = "tracing"))]
#[doc(hidden)]
#[macro_export]
macro_rules! __layer_span {
    ($name:literal) => {
        compile_error!("`#[instrument_layer(span)]` needs candle-meter's feature `tracing`")
    };
}
