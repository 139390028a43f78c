//! A graph with its tensors.

use candle_core::Tensor;

use crate::graph::SnapshotView;

#[derive(Clone, Copy)]
pub(super) struct LiveGraph<'a> {
    pub(super) view: SnapshotView<'a>,
    pub(super) tensors: &'a [&'a Tensor],
    pub(super) is_weight: &'a [bool],
    /// The model's variables that are not in it, in the order of their creation.
    pub(super) absent: &'a [Tensor],
}
