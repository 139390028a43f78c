//! The work that a layer does, summed from its part of the graph, and the time that such work
//! takes on one device.

use candle_meter_record::CallGraph;
use serde::{Deserialize, Serialize};

use crate::least_squares::{Equations, dot};
use crate::{Device, Dtype};

/// The bytes moved for each byte that a node stores, forward and backward. candle's backward pass
/// zero-fills, differentiates and accumulates, even for views. The figures are those of a BERT.
pub const PASSES: [f64; 2] = [3.0, 14.0];
/// Kernel launches for each node, forward and backward.
pub const KERNELS_PER_NODE: [f64; 2] = [0.75, 3.5];
/// Matrix products for each one in the forward pass, forward and backward.
const PRODUCTS: [f64; 2] = [1.0, 2.0];
/// The bytes moved for each byte of weights, forward and backward. A gradient is zero-filled and
/// accumulated, for both the weight and its transpose.
pub const PARAMETER_PASSES: [f64; 2] = [0.0, 8.0];
/// The time to launch a kernel, on a CPU and on a GPU.
const LAUNCH_S: [f64; 2] = [1e-6, 5e-6];
/// The weight of the device's specifications in the fit, relative to the layers' measured times.
const SPEC_SHEET_SHARE: f64 = 0.05;

/// One layer's forward pass in one step.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Work {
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

impl Work {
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

    /// The work with its rows multiplied by `rows`, and its sequence length by `seq`.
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

    /// The constant, per-row and per-pair work, each in the four units of [`Rates`].
    fn terms(&self) -> [[f64; 4]; 3] {
        let flops = self.products.iter().map(|[m, k, n]| 2.0 * m * k * n).sum();
        let pair_flops = self
            .attention
            .map_or(0.0, |[rows, seq, width]| 4.0 * rows * seq * width);
        [
            [self.nodes, self.parameter_bytes, 0.0, 0.0],
            [0.0, 0.0, self.bytes, flops],
            [0.0, 0.0, self.pair_bytes, pair_flops],
        ]
    }
}

/// Seconds per node, per byte of parameters, per byte of activations and per FLOP, in one
/// direction.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Rates([f64; 4]);

impl Rates {
    pub(super) fn of_spec_sheet(device: &Device, dtype: Dtype, direction: usize) -> Self {
        let per_byte = 1e-9 / device.bw_gbs;
        Self([
            KERNELS_PER_NODE[direction] * LAUNCH_S[usize::from(!device.is_cpu())],
            PARAMETER_PASSES[direction] * per_byte,
            PASSES[direction] * per_byte,
            PRODUCTS[direction] * 1e-12 / device.tflops(dtype),
        ])
    }

    /// Fits the rates to the layers' times. Layers differ enough in their work for one step to tell
    /// the rates apart.
    pub(super) fn fitted_to<'a>(self, layers: impl Iterator<Item = (&'a Work, f64)>) -> Self {
        let mut equations = Equations::EMPTY;
        for (work, seconds) in layers.filter(|(work, seconds)| work.nodes > 0.0 && *seconds > 0.0) {
            let [fixed, rows, pairs] = work.terms();
            let terms: [f64; 4] =
                std::array::from_fn(|index| fixed[index] + rows[index] + pairs[index]);
            equations.observe(&terms, seconds, 1.0 / dot(&self.0, &terms));
        }
        let scale = equations.scale_for(&self.0);
        (0..4)
            .for_each(|index| equations.regularize(index, scale * self.0[index], SPEC_SHEET_SHARE));
        let fitted = equations.solve();
        if scale > 0.0 { Self(fitted) } else { self }
    }

    /// The seconds of `work` that are constant, that grow with rows, and that grow with pairs of
    /// tokens.
    pub fn split(&self, work: &Work) -> [f64; 3] {
        work.terms().map(|terms| dot(&self.0, &terms))
    }
}
