//! The modelled cost of a whole step.

use super::shape::Sizes;
use crate::cost_model::Cost;

/// The cost of a step of one shape.
#[derive(Clone, Debug)]
pub struct StepCost {
    /// Each group's, forward and backward.
    pub groups: Vec<[Cost; 2]>,
    /// Their sum.
    pub total: Cost,
    /// The most that the step's tensors hold, on a CPU.
    pub peak_bytes: f64,
    /// The step's tokens.
    pub(super) tokens: f64,
}

/// The costs of a profile's step. They depend only on its graphs, so each refit reuses them.
#[derive(Debug)]
pub(super) struct ReferenceCosts {
    /// In its own shape, at twice the batch, and at twice the sequence.
    pub(super) costs: [StepCost; 3],
    pub(super) sizes: Sizes,
}
