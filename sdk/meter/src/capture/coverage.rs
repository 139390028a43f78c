//! Which tensors got a gradient in the first training step, and which should have. The worker
//! looks for a `gradient-cut` in this.

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::optimizers::{OptimizerParams, Optimizers};
use crate::graph::{GradientSource, Parameter};

pub(crate) struct GradientCoverage {
    /// The variables in the meter's maps.
    pub(crate) mapped: Vec<Parameter>,
    /// The variables of all optimizers, if they are known.
    pub(crate) optimized: Option<Vec<Parameter>>,
    /// The variables of the optimizers that made an update, if any did and they are known.
    pub(crate) stepped: Option<Vec<Parameter>>,
    /// The gradients' shapes, by tensor id. candle leaves a gradient for each variable that it
    /// reached, and also for each constant that fed the graph, so these show where the graph ends.
    /// They are inline because small allocations fragment the heap: see
    /// [`SnapshotList`](crate::graph::SnapshotList).
    pub(crate) gradients: FxHashMap<usize, SmallVec<[usize; 6]>>,
}

impl GradientCoverage {
    pub(super) fn new(mapped: Vec<Parameter>, optimizers: &Optimizers) -> Self {
        Self {
            mapped,
            optimized: optimizers.variables(),
            stepped: None,
            gradients: FxHashMap::default(),
        }
    }

    pub(super) fn note_update(&mut self, params: &OptimizerParams) {
        if let Some(variables) = &params.variables {
            self.stepped
                .get_or_insert_default()
                .extend_from_slice(variables);
        }
    }

    pub(super) fn add(&mut self, gradients: GradientSource<'_>) {
        for (id, gradient) in gradients.list() {
            self.gradients
                .insert(id, SmallVec::from_slice(&gradient.dims));
        }
    }
}
