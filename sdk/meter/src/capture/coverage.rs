//! Which tensors got a gradient in a training step, and which should have.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::optimizers::{OptimizerParams, Optimizers};
use crate::graph::{Dims, GradientSource, Parameter};

pub(crate) struct GradientCoverage {
    /// The variables in the meter's maps.
    pub(crate) mapped: Vec<Parameter>,
    pub(crate) optimizers: Optimizers,
    /// Those that made an update.
    pub(crate) stepped: Vec<Arc<OptimizerParams>>,
    /// The gradients' shapes, by tensor id. candle leaves a gradient for each variable that it
    /// reached, and also for each constant that fed the graph, so these show where the graph ends.
    pub(crate) gradients: FxHashMap<usize, Dims>,
}

impl GradientCoverage {
    pub(super) fn new(mapped: Vec<Parameter>, optimizers: Optimizers) -> Self {
        Self {
            mapped,
            optimizers,
            stepped: Vec::new(),
            gradients: FxHashMap::default(),
        }
    }

    pub(super) fn add(&mut self, gradients: GradientSource<'_>) {
        self.gradients.extend(gradients.list());
    }
}
