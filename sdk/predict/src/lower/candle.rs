//! Lowers a layer as it must be written in candle in order to train: with the slow norms and
//! softmax, since the fused ones have no backward pass. Sixteen-bit types are handled as in the
//! BERT trainer.

use super::cost::LayerCost;
use super::graph::{Graph, Tensor};
use crate::network::{
    Activation, Architecture, Attention, Cell, Convolution, Layer, LayerKind, Workload,
};
use crate::operator::Family::{
    self, Add, AddScalar, Bmm, Broadcast, Conv, ConvTransposed, Div, Exp, Fill, Gather, Gelu,
    Linear, MaxRows, Mul, PowScalar, Random, Relu, SumRows, Tanh,
};
use crate::operator::Operator;

struct Lowering<'a> {
    graph: Graph,
    workload: &'a Workload,
}

pub(super) fn cost(layer: &Layer, workload: &Workload) -> LayerCost {
    let mut graph = Graph {
        cost: LayerCost::default(),
        times: 1.0,
    };
    for size in layer.parameters() {
        graph.backward(&[Fill], Tensor::new([1.0, size], workload.weight_dtype()));
    }
    let mut lowering = Lowering { graph, workload };
    let output = Tensor::new([layer.rows, layer.width], workload.dtype);
    lowering.lower(layer.kind, output);
    lowering.graph.cost
}

impl Lowering<'_> {
    /// `x` has the shape of the layer's output.
    fn lower(&mut self, kind: LayerKind, x: Tensor) -> Tensor {
        let [rows, width] = x.shape;
        match kind {
            LayerKind::Dense { inputs, bias, .. } => self.dense(x, inputs, bias),
            LayerKind::Embedding { entries } => {
                let table = Tensor::new([entries, width], self.workload.weight_dtype());
                let found = self.graph.select(table, x.shape, Family::IndexAdd);
                self.graph.reshape(found)
            }
            LayerKind::Attention(attention) => self.attention(x, attention),
            LayerKind::LayerNorm => self.norm(x, true),
            LayerKind::RmsNorm => self.norm(x, false),
            LayerKind::Activation(function) => self.activation(x, function),
            LayerKind::Dropout => self.dropout(x),
            LayerKind::Add { rows } => self.graph.binary(Add, x, x.shaped([rows, width])),
            LayerKind::Gate => self.graph.binary(Mul, x, x),
            LayerKind::Select { from } => {
                let flat = self.graph.reshape(x.shaped([from, width]));
                self.graph.select(flat, x.shape, Family::IndexAdd)
            }
            LayerKind::Convolution(convolution) => self.convolution(x, convolution),
            LayerKind::Pool { window } => {
                let input = x.shaped([rows * window, width]);
                self.graph.forward(&[MaxRows], input);
                self.graph
                    .backward(&[Gather, Add, AddScalar, SumRows, Gather, Mul, Add], input);
                self.graph.backward(&[Mul], x);
                self.graph.result(x)
            }
            LayerKind::Recurrent { cell, inputs } => self.recurrent(x, cell, inputs),
            LayerKind::CrossEntropy => self.cross_entropy(x),
        }
    }

    fn variable(&mut self, shape: [f64; 2]) -> Tensor {
        let variable = Tensor::new(shape, self.workload.weight_dtype());
        self.graph.cast(variable, self.workload.dtype)
    }

    fn add_bias(&mut self, x: Tensor) -> Tensor {
        let bias = self.variable([1.0, x.shape[1]]);
        self.graph.binary(Add, x, bias)
    }

    fn dense(&mut self, x: Tensor, inputs: f64, bias: bool) -> Tensor {
        let ([rows, width], Workload { batch, seq, .. }) = (x.shape, *self.workload);
        let has_three_dimensions = seq > 1.0 && rows == batch * seq;
        let weight = self.variable([width, inputs]);
        self.graph.transpose(weight);
        let y = self
            .graph
            .matmul(Linear, x.dtype, [1.0, rows, inputs, width]);
        if has_three_dimensions {
            self.graph.reshape(x.shaped([rows, inputs]));
            self.graph.reshape(y);
        }
        if bias { self.add_bias(y) } else { y }
    }

    fn norm(&mut self, input: Tensor, is_centred: bool) -> Tensor {
        let graph = &mut self.graph;
        let mean = |graph: &mut Graph, x| {
            let sum = graph.reduce(SumRows, x);
            graph.affine(sum)
        };
        let mut x = graph.cast(input, input.dtype.widened());
        if is_centred {
            let mean = mean(graph, x);
            x = graph.binary(Add, x, mean);
        }
        let squares = graph.unary(AddScalar, x, &[Mul, AddScalar]);
        let variance = mean(graph, squares);
        let with_epsilon = graph.affine(variance);
        let deviation = graph.unary(AddScalar, with_epsilon, &[Div, AddScalar]);
        let parameter = x.shaped([1.0, x.shape[1]]);
        x = graph.binary(Div, x, deviation);
        x = graph.binary(Mul, x, parameter);
        if is_centred {
            x = graph.binary(Add, x, parameter);
        }
        graph.cast(x, input.dtype)
    }

    fn activation(&mut self, x: Tensor, function: Activation) -> Tensor {
        // The forward operator, and then the derivative: a number of scalar operators, and the
        // others.
        let (family, scalings, others): (_, _, &[Family]) = match function {
            Activation::Softmax => return self.softmax(x),
            Activation::Relu => (Relu, 1, &[Fill, Add, Mul]),
            Activation::Gelu => (Gelu, 7, &[Exp, Gelu, Mul, Mul, Add]),
            Activation::GeluNew | Activation::GeluTanh => (
                Tanh,
                7,
                &[PowScalar, PowScalar, Tanh, Add, Add, Add, Mul, Mul],
            ),
            Activation::Silu => (Exp, 4, &[Exp, Mul, Mul, Add]),
            Activation::Tanh => (Tanh, 2, &[Mul]),
            Activation::Sigmoid => (Exp, 0, &[Fill, Add, Mul, Mul]),
        };
        self.graph
            .unary(family, x, &[&vec![AddScalar; scalings], others].concat())
    }

    /// The first steps of a softmax, in at least 32 bits: `x - max(x)`, its exponential, and the
    /// sum of that.
    fn exponentials(&mut self, x: Tensor) -> [Tensor; 3] {
        let x = self.graph.cast(x, x.dtype.widened());
        let max = self.graph.reduce(MaxRows, x);
        let shifted = self.graph.binary(Add, x, max);
        let exponentials = self.graph.unary(Exp, shifted, &[Mul]);
        let sum = self.graph.reduce(SumRows, exponentials);
        [shifted, exponentials, sum]
    }

    fn softmax(&mut self, x: Tensor) -> Tensor {
        let [_, exponentials, sum] = self.exponentials(x);
        let probabilities = self.graph.binary(Div, exponentials, sum);
        self.graph.cast(probabilities, x.dtype)
    }

    fn cross_entropy(&mut self, x: Tensor) -> Tensor {
        let [shifted, _, sum] = self.exponentials(x);
        let logarithm = self.graph.unary(Exp, sum, &[Div]);
        let scores = self.graph.binary(Add, shifted, logarithm);
        let picked = self.graph.select(scores, [1.0, x.shape[0]], Gather);
        let total = self.graph.reduce(SumRows, picked);
        let scalar = self.graph.reshape(total);
        self.graph.affine(scalar)
    }

    fn dropout(&mut self, x: Tensor) -> Tensor {
        self.graph
            .forward(&[Random, Broadcast, AddScalar, AddScalar], x);
        let mask = self.graph.constant(x, false);
        self.graph.binary(Mul, x, mask)
    }

    fn attention(&mut self, x: Tensor, attention: Attention) -> Tensor {
        let Attention {
            style,
            heads,
            key_heads,
            dropout,
        } = attention;
        let ([rows, width], Workload { batch, seq, .. }) = (x.shape, *self.workload);
        let size = width / heads;
        for (index, count) in [heads, key_heads, key_heads].into_iter().enumerate() {
            let mut part = x.shaped([rows, count * size]);
            if style == Architecture::Gpt2 {
                part = self
                    .graph
                    .narrow(x.shaped([rows, 3.0 * width]), width, 1 + index % 2);
                self.graph.unary(Family::Copy, part, &[]);
            } else {
                self.graph.reshape(part);
            }
            let by_head = self.graph.transpose(part.shaped([rows * count, size]));
            self.graph.unary(Family::Copy, by_head, &[]);
            if style == Architecture::Llama && index < 2 {
                self.rotate(by_head);
            }
            if count < heads {
                let shared = self.graph.concat(by_head, heads / count);
                self.graph.reshape(shared);
            }
        }
        let by_head = self.graph.transpose(x.shaped([rows * heads, size]));
        let products = self
            .graph
            .matmul(Bmm, x.dtype, [batch * heads, seq, size, seq]);
        let mut scores = self.graph.affine(products);
        if !matches!(style, Architecture::Bert | Architecture::TorchMha) {
            let mask = self.graph.constant(scores, true);
            scores = self.graph.binary(Add, scores, mask);
        }
        let probabilities = self.softmax(scores);
        if dropout && self.workload.trains() {
            self.dropout(probabilities);
        }
        self.graph
            .matmul(Bmm, x.dtype, [batch * heads, seq, seq, size]);
        self.graph.transpose(by_head);
        self.graph.unary(Family::Copy, by_head, &[])
    }

    /// Rotary position embeddings, as candle's `rope_slow` applies them.
    fn rotate(&mut self, x: Tensor) {
        let size = x.shape[1];
        let angles = x.shaped([self.workload.seq, size / 2.0]);
        self.graph.forward(&[Family::Copy; 4], angles);
        self.graph.narrow(x, size / 2.0, 1);
        let half = self.graph.narrow(x, size / 2.0, 1);
        self.graph.unary(Broadcast, half, &[]);
        self.graph.concat(half, 2.0);
        for _cosine_and_sine in 0..2 {
            let table = self.graph.constant(x, true);
            self.graph.binary(Mul, x, table);
        }
        self.graph.binary(Add, x, x);
    }

    fn convolution(&mut self, x: Tensor, conv: Convolution) -> Tensor {
        let ([rows, width], channels) = (x.shape, conv.input_channels);
        let inputs = conv.window * channels;
        let kernel = self.variable([width, inputs]);
        let product = |family, m, k, n| Operator::product(family, x.dtype, [1.0, m, k, n]);
        let input_gradient = product(ConvTransposed, rows, conv.window * width, channels);
        let kernel_gradient = product(Conv, inputs, rows, width);
        let cost = &mut self.graph.cost;
        cost.forward.add(product(Conv, rows, inputs, width), 1.0);
        cost.backward.add(input_gradient, 1.0);
        cost.backward.add(kernel_gradient, 1.0);
        self.graph
            .backward(&[Add], x.shaped([conv.input_rows, channels]));
        self.graph.backward(&[Family::Transposed], kernel);
        let y = self.graph.result(x);
        if conv.bias { self.add_bias(y) } else { y }
    }

    /// Runs one token at a time. The gradient of each token's slice is padded to the whole input.
    fn recurrent(&mut self, x: Tensor, cell: Cell, inputs: f64) -> Tensor {
        let (width, Workload { batch, seq, .. }) = (x.shape[1], *self.workload);
        let state = x.shaped([batch, width]);
        let gates = x.shaped([batch, cell.gates() * width]);
        self.graph.times = seq;
        let token = self
            .graph
            .narrow(x.shaped([batch, seq * inputs]), inputs, 2);
        self.graph.reshape(token);
        self.graph.unary(Family::Copy, token, &[]);
        self.dense(gates, inputs, true);
        self.dense(gates, width, true);
        use Activation::{Sigmoid, Tanh};
        let (slices, functions, combinations): (_, &[_], &[_]) = match cell {
            Cell::Lstm => (
                4,
                &[Sigmoid, Sigmoid, Sigmoid, Tanh, Tanh],
                &[Mul, Mul, Add, Mul],
            ),
            Cell::Gru => (
                6,
                &[Sigmoid, Sigmoid, Tanh],
                &[Add, Add, Mul, Add, Mul, Add, Mul, Add],
            ),
            Cell::Plain => (0, &[Tanh], &[]),
        };
        if cell != Cell::Gru {
            self.graph.binary(Add, gates, gates);
        }
        for slice in 0..slices {
            self.graph.narrow(gates, width, 1 + slice % 2);
        }
        for &function in functions {
            self.activation(state, function);
        }
        for &family in combinations {
            self.graph.binary(family, state, state);
        }
        self.graph.reshape(state);
        self.graph.times = 1.0;
        self.graph.concat(state, seq)
    }
}
