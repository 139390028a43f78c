//! The setting for which blocks are recomputed. `recompute/policy.rs` checks and applies it.

use std::path::PathBuf;

/// Which [`Recompute`](crate::Recompute) blocks are recomputed, for
/// [`MeterBuilder::memory`](crate::MeterBuilder::memory).
///
/// ```
/// # use candle_meter::{MemoryPolicy, Meter};
/// let builder = Meter::builder("bert").memory(MemoryPolicy::Bytes(8 << 30));
///
/// // An invalid value is an error at `start`. This one should be `60.0`.
/// let builder = Meter::builder("bert").memory(MemoryPolicy::Percent(0.6));
/// assert!(builder.start().is_err());
/// ```
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum MemoryPolicy {
    /// No block is recomputed.
    Off,
    /// Every block is recomputed.
    All,
    /// Recomputes just enough blocks to keep a step under this many bytes. It must be more than 100.
    Bytes(u64),
    /// Recomputes just enough blocks to keep a step under this percentage of its peak without
    /// recomputation, such as `60.0` for 60%. It must be at least 1.
    Percent(f64),
    /// The blocks that this file from `candle-meter plan` chooses.
    Plan(PathBuf),
    /// Any of these in the text form of `CANDLE_METER_MEMORY`, such as `8GiB`. A string converts to
    /// this variant.
    Text(String),
}

impl<T: Into<String>> From<T> for MemoryPolicy {
    fn from(text: T) -> Self {
        Self::Text(text.into())
    }
}
