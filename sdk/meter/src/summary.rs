//! The parts of a [`Summary`](crate::Summary).
//!
//! They are for reading. Later releases may add fields and variants to them.
//!
//! ```
//! use candle_meter::Summary;
//! use candle_meter::summary::LayerSummary;
//!
//! fn slowest_layer(summary: &Summary) -> Option<&LayerSummary> {
//!     let layers = summary.training.layers.iter();
//!     layers.max_by(|a, b| a.self_ms.total_cmp(&b.self_ms))
//! }
//! ```

pub use candle_meter_analysis::{
    Advice, Breakdown, Component, Cost, CostPart, Emissions, Energy, ForecastCheck,
    ForecastSummary, GpuSummary, InferencePart, InferenceSummary, JobSummary, Latency,
    LayerSummary, MemorySummary, OperatorSummary, PhaseMemory, PhaseSummary, Quantiles,
    RankSummary, RuntimeSummary, Series, ShapeSummary, Steps, TensorSummary, Usage,
};
pub use candle_meter_record::{
    Basis, Checks, Clock, DeviceLimits, Estimate, Finding, Gradients, Hardware, MemoryPeaks, Place,
    PriceOrigin, Scope, Tariff,
};
