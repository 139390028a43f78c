//! [`LayerCost`], the result of lowering one layer: its operators and its memory.

use candle_meter_analysis::Dtype;
use candle_meter_record::{Kernel, KernelKind};

use crate::operator::{Family, Operator};

/// The calls that a framework makes, each with how often it runs.
#[derive(Clone, Debug, Default)]
pub(crate) struct Operators {
    pub(crate) pytorch: Vec<(Operator, f64)>,
    pub(crate) candle: Vec<(Kernel, f64)>,
}

impl Operators {
    pub(crate) fn add(&mut self, operator: Operator, times: f64) {
        match self
            .pytorch
            .iter_mut()
            .find(|(known, _)| *known == operator)
        {
            Some((_, count)) => *count += times,
            None if times > 0.0 => self.pytorch.push((operator, times)),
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

    /// How many kernels candle launches for them on a GPU.
    pub(super) fn launches(&self) -> f64 {
        let launches = |kernel: &Kernel| match kernel.kind {
            KernelKind::View => 0.0,
            KernelKind::Join { parts, .. } => parts,
            // It works on a copy.
            KernelKind::IndexAdd { .. } => 2.0,
            _ => 1.0,
        };
        self.candle
            .iter()
            .map(|(kernel, times)| times * launches(kernel))
            .sum()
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
    /// The most temporary memory during its backward pass, if it has a graph.
    pub(crate) working_bytes: Option<f64>,
}

impl LayerCost {
    /// `direction` is 0 for the forward pass and 1 for the backward.
    pub(super) fn add_kernel(&mut self, direction: usize, kernel: Kernel, times: f64) {
        let operators = if direction == 0 {
            &mut self.forward
        } else {
            &mut self.backward
        };
        operators.candle.push((kernel, times));
    }
}
