//! The totals of a layer's part of the graph. They stand in where a profile has no graph: one from release
//! 0.1, or one whose run could not store a graph.

use candle_meter_record::{CallGraph, Function, Kernel, KernelKind};
use serde::{Deserialize, Serialize};

use crate::Dtype;

/// The bytes moved for each byte that a node stores, forward and backward, as in a BERT.
const PASSES: [f64; 2] = [3.0, 14.0];
/// The same for each byte of weights.
const PARAMETER_PASSES: [f64; 2] = [0.0, 8.0];
/// Kernels for each node.
const KERNELS_PER_NODE: [f64; 2] = [0.75, 3.5];
/// The assumed width of an attention head.
const HEAD_SIZE: f64 = 64.0;

/// One layer's forward pass in one step.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Totals {
    /// The number of graph nodes.
    pub nodes: f64,
    /// The size of its weights.
    pub parameter_bytes: f64,
    /// The size of the activations that grow with its rows.
    pub bytes: f64,
    /// The size of the activations that grow with pairs of tokens.
    pub pair_bytes: f64,
    /// The rows, inputs and outputs of each product with a weight.
    pub products: Vec<[f64; 3]>,
    /// The rows, sequence length and width of its attention. Each of attention's two matrix
    /// products has rows × length × width terms.
    pub attention: Option<[f64; 3]>,
}

impl Totals {
    /// Adds a call of a layer that has these `weights`.
    pub(super) fn add(&mut self, graph: &CallGraph, weights: &[Vec<usize>]) {
        let bytes = graph.activation_bytes.saturating_add(graph.dropped_bytes);
        let pair_bytes = graph.score_bytes.min(bytes);
        self.nodes += graph.nodes as f64;
        self.bytes += (bytes - pair_bytes) as f64;
        self.pair_bytes += pair_bytes as f64;

        let elements = |shape: &Vec<usize>| shape.iter().map(|&size| size as f64).product::<f64>();
        let element_bytes = graph.dtype.parse().map_or(4.0, Dtype::bytes);
        self.parameter_bytes += element_bytes * weights.iter().map(elements).sum::<f64>();
        for product in &graph.products {
            let mut known = self.products.iter_mut();
            match known.find(|known| known[1..] == product[1..]) {
                Some(known) => known[0] += product[0],
                None => self.products.push(*product),
            }
        }
        if let Some([rows, seq, width]) = graph.attention {
            self.attention.get_or_insert([0.0, seq, width])[0] += rows;
        }
    }

    /// The totals with their rows multiplied by `rows`, and their sequence length by `seq`.
    pub(super) fn scaled(&self, rows: f64, seq: f64) -> Self {
        let scale_product = |&[m, k, n]: &[f64; 3]| [m * rows, k, n];
        let scale_attention = |[m, length, width]: [f64; 3]| [m * rows, length * seq, width];
        Self {
            bytes: self.bytes * rows,
            pair_bytes: self.pair_bytes * rows * seq,
            products: self.products.iter().map(scale_product).collect(),
            attention: self.attention.map(scale_attention),
            ..*self
        }
    }

    /// Visits kernels that add up to about these totals, each with its direction and how often it runs.
    pub(super) fn kernels(&self, element_bytes: f64, mut visit: impl FnMut(usize, Kernel, f64)) {
        let mut products: Vec<_> = self
            .products
            .iter()
            .map(|&[m, k, n]| [1.0, m, k, n])
            .collect();
        if let Some([rows, seq, width]) = self.attention {
            let (size, count) = (
                HEAD_SIZE.min(width),
                rows / seq * (width / HEAD_SIZE).max(1.0),
            );
            products.extend([[count, seq, size, seq], [count, seq, seq, size]]);
        }
        for [b, m, k, n] in products
            .into_iter()
            .filter(|sizes| sizes.iter().all(|&size| size > 0.0))
        {
            for (direction, sizes) in [(0, [b, m, k, n]), (1, [b, m, n, k]), (1, [b, k, m, n])] {
                visit(
                    direction,
                    Kernel::product(KernelKind::Matmul(sizes), sizes, element_bytes),
                    1.0,
                );
            }
        }
        for direction in (0..2).filter(|_| self.nodes > 0.0) {
            let kernels = self.nodes * KERNELS_PER_NODE[direction];
            let moved = (self.bytes + self.pair_bytes) * PASSES[direction]
                + self.parameter_bytes * PARAMETER_PASSES[direction];
            let elements = moved / (3.0 * element_bytes * kernels);
            visit(
                direction,
                Kernel::map(Function::Binary, elements, element_bytes),
                kernels,
            );
        }
    }
}
