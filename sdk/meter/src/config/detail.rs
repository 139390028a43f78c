//! The setting for how many steps are timed layer by layer.

/// Which steps are timed layer by layer. Every step's totals are recorded regardless.
///
/// ```
/// # use candle_meter::{Detail, Meter};
/// let builder = Meter::builder("bert").detail(Detail::Every(100));
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Detail {
    /// The first few, then as many as keep the meter's cost to about 0.5% of the run.
    #[default]
    Auto,
    /// Every step.
    All,
    /// The first step, and then one step of every N, at a varying position.
    Every(u64),
}
