//! Lowers a layer as PyTorch runs it eagerly, with attention unfused as in the `transformers`
//! library. An operator that has no family of its own is counted by the tensors that it reads and
//! writes.

use candle_meter_analysis::Dtype;

use super::cost::LayerCost;
use crate::network::{Activation, Architecture, Attention, Layer, LayerKind, Workload};
use crate::operator::{Family, Operator};

/// Dropout reads a tensor, writes one, and writes a mask of a quarter of that size.
const DROPOUT_PASSES: f64 = 2.25;

struct Lowering<'a> {
    cost: LayerCost,
    workload: &'a Workload,
    dtype: Dtype,
}

pub(super) fn cost(layer: &Layer, workload: &Workload) -> LayerCost {
    let mut lowering = Lowering {
        cost: LayerCost::default(),
        workload,
        dtype: workload.dtype,
    };
    lowering.lower(layer);
    lowering.cost
}

impl Lowering<'_> {
    fn lower(&mut self, layer: &Layer) {
        let shape @ [rows, width] = [layer.rows, layer.width];
        self.save(shape, 1.0);
        match layer.kind {
            LayerKind::Dense { inputs, bias, .. } => {
                self.weighted(Family::Linear, [rows, inputs, width], bias, 1.0)
            }
            LayerKind::Convolution(conv) => {
                self.weighted(Family::Conv, [rows, conv.inputs(), width], conv.bias, 1.0);
            }
            LayerKind::Embedding { entries } => {
                self.traffic(shape, &[2.0], &[3.0]);
                self.traffic([entries, width], &[], &[1.0]);
            }
            LayerKind::Attention(attention) => self.attention(layer, attention),
            // Each pass reads its tensors once for the statistics, and once more for the result.
            LayerKind::BatchNorm => self.traffic(shape, &[3.0], &[5.0]),
            LayerKind::LayerNorm => self.fused(Family::LayerNorm, shape, &[3.0, 2.0]),
            LayerKind::RmsNorm => {
                let backward = [2.0, 3.0, 1.0, 2.0, 3.0, 1.0, 2.0, 2.0, 3.0, 3.0];
                self.traffic(shape, &[2.0, 1.0, 2.0, 2.0], &backward);
                self.save(shape, 1.0);
            }
            LayerKind::Activation(function) => self.activation(shape, function),
            LayerKind::Dropout => self.traffic(shape, &[DROPOUT_PASSES], &[DROPOUT_PASSES]),
            // The backward pass adds where the two branches meet again.
            LayerKind::Add { .. } => self.fused(Family::Add, shape, &[3.0]),
            LayerKind::Gate => self.fused(Family::Mul, shape, &[3.0, 3.0]),
            LayerKind::Select { from } => self.traffic([from, width], &[], &[1.0]),
            LayerKind::Pool { kernel, .. } => {
                let window = kernel[0] * kernel[1];
                self.traffic(shape, &[window + 3.0], &[2.0 * window + 3.0])
            }
            LayerKind::Recurrent { cell, inputs } => {
                let (Workload { batch, seq, .. }, gates) = (*self.workload, cell.gates() * width);
                self.weighted(Family::Linear, [rows, inputs, gates], true, 1.0);
                self.weighted(Family::Linear, [batch, width, gates], false, seq);
                for operators in [&mut self.cost.forward, &mut self.cost.backward] {
                    operators.add_traffic(self.dtype, [batch, gates], 3.0, seq);
                }
                self.save([rows, gates], 1.0);
            }
            LayerKind::CrossEntropy => {
                self.dtype = self.dtype.widened();
                self.fused(Family::Softmax, shape, &[1.0, 3.0]);
            }
        }
    }

    /// Counts `tensors` of this shape as saved for the backward pass.
    fn save(&mut self, [rows, width]: [f64; 2], tensors: f64) {
        let bytes = rows * width * self.dtype.bytes();
        self.cost.activation_bytes += tensors * bytes;
        self.cost.largest_bytes = self.cost.largest_bytes.max(bytes);
    }

    /// Adds memory-bound kernels, each given as its number of passes over a tensor of this shape.
    fn traffic(&mut self, shape: [f64; 2], forward: &[f64], backward: &[f64]) {
        for (operators, kernels) in [
            (&mut self.cost.forward, forward),
            (&mut self.cost.backward, backward),
        ] {
            for &passes in kernels {
                operators.add_traffic(self.dtype, shape, passes, 1.0);
            }
        }
    }

    /// Adds one forward kernel of `family`, and memory-bound kernels for its backward pass.
    fn fused(&mut self, family: Family, shape: [f64; 2], backward: &[f64]) {
        self.cost
            .forward
            .add(Operator::elementwise(family, self.dtype, shape), 1.0);
        self.traffic(shape, &[], backward);
    }

    fn product(&mut self, family: Family, sizes: [f64; 4], times: f64) {
        let product = Operator::product(family, self.dtype, sizes);
        self.cost.forward.add(product, times);
        self.cost.backward.add_gradients_of(product, times);
    }

    /// Adds a product with a weight matrix, in both directions.
    fn weighted(
        &mut self,
        family: Family,
        [rows, inputs, width]: [f64; 3],
        bias: bool,
        times: f64,
    ) {
        self.product(family, [1.0, rows, inputs, width], times);
        if bias {
            self.traffic([rows, width], &[], &[1.0]);
        }
        // Autocast narrows the weight, and widens its gradient.
        if self.workload.weight_dtype() != self.dtype {
            self.traffic([width, inputs], &[3.0], &[3.0]);
            self.save([width, inputs], 1.0);
        }
    }

    fn activation(&mut self, shape: [f64; 2], function: Activation) {
        match function {
            Activation::Relu => self.fused(Family::Relu, shape, &[3.0]),
            Activation::Tanh | Activation::Sigmoid => self.fused(Family::Tanh, shape, &[3.0]),
            Activation::Gelu | Activation::GeluTanh | Activation::Silu => {
                self.fused(Family::Gelu, shape, &[3.0])
            }
            // Its backward pass is a product, and then a kernel of its own.
            Activation::Softmax => self.fused(Family::Softmax, shape, &[3.0, 3.0]),
            Activation::GeluNew => {
                self.traffic(shape, &[2.0; 6], &[2.0; 5]);
                self.traffic(shape, &[3.0; 2], &[3.0; 6]);
                self.save(shape, 3.0);
            }
        }
    }

    fn attention(&mut self, layer: &Layer, attention: Attention) {
        let Attention { style, heads, .. } = attention;
        let (shape @ [rows, width], seq) = ([layer.rows, layer.width], layer.extent.positions());
        let (batch, keys) = (rows / seq, attention.keys_for(layer));
        let (size, scores) = (width / heads, [rows * heads, keys]);
        // The queries, keys, values and result are each copied to be contiguous by head.
        self.traffic(shape, &[2.0; 4], &[2.0; 4]);
        self.product(Family::Bmm, [batch * heads, seq, size, keys], 1.0);
        self.product(Family::Bmm, [batch * heads, seq, keys, size], 1.0);
        match style {
            // A division, and the sum with a mask.
            Architecture::Bert | Architecture::Llama => self.traffic(scores, &[2.0, 2.0], &[2.0]),
            // A division, and a `where` on the mask.
            Architecture::Gpt2 => self.traffic(scores, &[2.0, 2.0], &[2.0, 2.0]),
            // The sum with a mask, and a maximum, whose derivative takes five kernels.
            Architecture::Opt => {
                self.traffic(shape, &[2.0], &[2.0]);
                self.traffic(scores, &[2.0, 2.0], &[1.25, 2.0, 3.25, 1.25, 1.5]);
                self.save(scores, 1.0);
            }
            Architecture::TorchMha => self.traffic(shape, &[2.0], &[2.0]),
        }
        if style == Architecture::Llama {
            for _queries_and_keys in 0..2 {
                let rotary_backward = [2.0, 2.0, 1.0, 3.0, 3.0, 3.0];
                self.traffic(shape, &[2.0, 1.0, 2.0, 2.0, 3.0], &rotary_backward);
            }
        }
        self.activation(scores, Activation::Softmax);
        self.save(scores, 1.0);
        if attention.dropout && self.workload.trains() {
            self.traffic(scores, &[DROPOUT_PASSES], &[DROPOUT_PASSES]);
            self.save(scores, 1.25);
        }
    }
}
