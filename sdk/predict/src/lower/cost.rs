//! [`LayerCost`], the result of lowering one layer: its operators and its memory.

use candle_meter_analysis::Dtype;

use crate::operator::{Family, Operator};

/// Operators, each with how often it runs.
#[derive(Clone, Debug, Default)]
pub(crate) struct Operators(pub(crate) Vec<(Operator, f64)>);

impl Operators {
    pub(crate) fn add(&mut self, operator: Operator, times: f64) {
        match self.0.iter_mut().find(|(known, _)| *known == operator) {
            Some((_, count)) => *count += times,
            None if times > 0.0 => self.0.push((operator, times)),
            None => {}
        }
    }

    /// Adds a memory-bound kernel that reads and writes `passes` tensors of this shape in all.
    pub(crate) fn add_traffic(
        &mut self,
        dtype: Dtype,
        [rows, width]: [f64; 2],
        passes: f64,
        times: f64,
    ) {
        let shape = [rows * passes / Family::Add.passes(), width];
        self.add(Operator::elementwise(Family::Add, dtype, shape), times);
    }

    /// Adds the two products that give the gradients of the product `forward`.
    pub(crate) fn add_gradients_of(&mut self, forward: Operator, times: f64) {
        let [b, m, k, n] = forward.sizes();
        for sizes in [[b, m, n, k], [b, k, m, n]] {
            self.add(
                Operator::product(forward.family, forward.dtype, sizes),
                times,
            );
        }
    }

    /// The matrix products and convolutions, each with how often it runs.
    pub(crate) fn products(&self) -> impl Iterator<Item = &(Operator, f64)> {
        self.0
            .iter()
            .filter(|(operator, _)| operator.family.is_product())
    }

    pub(super) fn count(&self) -> f64 {
        self.0.iter().map(|(_, count)| count).sum()
    }
}

/// The operators and the memory of one layer in one step.
#[derive(Clone, Debug, Default)]
pub(crate) struct LayerCost {
    pub(crate) forward: Operators,
    pub(crate) backward: Operators,
    /// The number of nodes in candle's graph.
    pub(crate) nodes: f64,
    /// The activations that the graph keeps until the backward pass.
    pub(crate) activation_bytes: f64,
    /// Other tensors that are kept as long: masks, and the gradients that candle gives them.
    pub(crate) other_bytes: f64,
    /// The size of the largest tensor.
    pub(crate) largest_bytes: f64,
}
