//! The norms of a run's layers, and the checks that were made of its training.

use serde::{Deserialize, Serialize};

use crate::{LayerId, Nanos};

/// The norms of each layer's own variables around one update.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Health {
    /// The step that had the update.
    pub step: u64,
    /// What measuring them cost the training.
    pub cost_ns: Nanos,
    /// Each layer that has variables in the graph, unless its norms are not finite.
    pub layers: Vec<LayerHealth>,
}

/// A layer, and the L2 norms of its gradient, of its weights and of their change.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct LayerHealth(pub LayerId, pub Option<f32>, pub f32, pub f32);

/// The kinds of fault that the meter has looked for in a run, and those that it could not.
///
/// ```
/// # use candle_meter_record::Checks;
/// fn warn_of_gaps(checks: &Checks) {
///     checks.unchecked.iter().for_each(|check| eprintln!("not checked: {check}"));
/// }
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Checks {
    /// Such as `gradient cuts`.
    pub checked: Vec<String>,
    /// Each with the reason in brackets.
    pub unchecked: Vec<String>,
}
