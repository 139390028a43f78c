//! The graph of each kind of layer, as candle-nn makes it.

use candle_meter_record::Operator::{self, *};
use candle_meter_record::{self as record, Function, Kernel, KernelKind};

use super::{Lowering, Tensor};
use crate::network::{self, Activation, Extent, Layer, LayerKind};

impl Lowering<'_> {
    /// Returns the layer's result.
    pub(super) fn lower(&mut self, layer: &Layer) -> Tensor {
        let (dims, rows, width) = (layer.dims(), layer.rows as usize, layer.width as usize);
        match layer.kind {
            LayerKind::Dense { inputs, bias, .. } => {
                let x = self.input(&layer.dims_with(inputs, layer.extent));
                let weight = self.weight(&[width, inputs as usize]);
                let bias = bias.then(|| self.weight(&[width]));
                self.linear(x, weight, bias)
            }
            LayerKind::Embedding { entries } => {
                let table = self.variable(&[entries as usize, width]);
                let found = self
                    .graph
                    .select(IndexSelect { dim: 0 }, table, [rows, width]);
                self.graph.reshape(found, &dims)
            }
            LayerKind::Attention(attention) => self.attention(layer, attention),
            LayerKind::Select { from } => {
                let x = self.input(&[from as usize, width]);
                self.graph.select(IndexSelect { dim: 0 }, x, [rows, width])
            }
            LayerKind::Convolution(convolution) => self.convolution(layer, convolution),
            LayerKind::Pool {
                input,
                kernel,
                is_mean,
            } => {
                let x = self.input(&layer.dims_with(layer.width, Extent::Image(input)));
                let kernel = kernel.map(|size| size as usize);
                let op = if is_mean {
                    AvgPool2d { kernel }
                } else {
                    MaxPool2d { kernel }
                };
                self.graph.add(op, &[x], &dims, x.dtype)
            }
            LayerKind::Recurrent { cell, inputs } => self.recurrent(layer, cell, inputs as usize),
            LayerKind::CrossEntropy => {
                let x = self.input(&[rows, width]);
                self.cross_entropy(x, rows)
            }
            kind => {
                let x = self.input(&dims);
                match kind {
                    LayerKind::Activation(function) => self.activation(x, function),
                    LayerKind::Dropout => self.dropout(x),
                    LayerKind::Gate => self.graph.binary(Mul, x, x),
                    LayerKind::BatchNorm => self.batch_norm(x),
                    LayerKind::Add { rows } if rows < layer.rows => {
                        let y = self.graph.source(Unknown, &[rows as usize, width], x.dtype);
                        self.graph.binary(Add, x, y)
                    }
                    LayerKind::Add { .. } => self.graph.binary(Add, x, x),
                    _ => self.norm(x, &[width], matches!(kind, LayerKind::LayerNorm)),
                }
            }
        }
    }

    pub(super) fn linear(&mut self, x: Tensor, weight: Tensor, bias: Option<Tensor>) -> Tensor {
        let (graph, mut y) = (&mut self.graph, x);
        let transposed = graph.transpose(weight, 0, 1);
        if let [batch, seq, inputs] = graph.dims(x)[..] {
            y = graph.reshape(y, &[batch.saturating_mul(seq), inputs]);
            y = graph.matmul(y, transposed);
            y = graph.reshape(y, &[batch, seq, graph.dims(weight)[0]]);
        } else {
            y = graph.matmul(y, transposed);
        }
        bias.map_or(y, |bias| graph.binary(Add, y, bias))
    }

    /// Over the last dimension, with parameters of these `dims`.
    fn norm(&mut self, input: Tensor, dims: &[usize], is_centred: bool) -> Tensor {
        let (scale, shift) = (self.variable(dims), is_centred.then(|| self.variable(dims)));
        let graph = &mut self.graph;
        let mut x = graph.cast(input, scale.dtype);
        if is_centred {
            let mean = graph.mean(x);
            x = graph.binary(Sub, x, mean);
        }
        let squares = graph.unary(Sqr, x);
        let variance = graph.mean(squares);
        let with_epsilon = graph.unary(Affine, variance);
        let deviation = graph.unary(Sqrt, with_epsilon);
        x = graph.binary(Div, x, deviation);
        x = graph.binary(Mul, x, scale);
        x = shift.map_or(x, |shift| graph.binary(Add, x, shift));
        graph.cast(x, input.dtype)
    }

    /// Each channel is made a row. The result is a view, which is not contiguous.
    fn batch_norm(&mut self, x: Tensor) -> Tensor {
        let by_channel = self.graph.transpose(x, 0, 1);
        let dims = self.graph.dims(by_channel);
        let rows = self.graph.reshape(
            by_channel,
            &[dims[0], (self.graph.elements(x) / dims[0] as f64) as usize],
        );
        let normed = self.norm(rows, &[dims[0], 1], true);
        let by_channel = self.graph.reshape(normed, &dims);
        self.graph.transpose(by_channel, 0, 1)
    }

    pub(super) fn activation(&mut self, x: Tensor, function: Activation) -> Tensor {
        let op: Operator = match function {
            Activation::Softmax => return self.softmax(x),
            Activation::Relu => Relu,
            Activation::Gelu => GeluErf,
            Activation::GeluNew | Activation::GeluTanh => Gelu,
            Activation::Silu => Silu,
            Activation::Tanh => Tanh,
            // It is a custom operation, so the table has only the last kernel of its derivative.
            Activation::Sigmoid => {
                let (elements, size) = (self.graph.elements(x), x.dtype.bytes());
                self.add_untracked(1, Kernel::new(KernelKind::Fill, elements, size, 0.0));
                (0..2).for_each(|_| {
                    self.add_untracked(1, Kernel::map(Function::Binary, elements, size))
                });
                Custom("sigmoid".into())
            }
        };
        self.graph.unary(op, x)
    }

    /// The first steps of a softmax, in at least 32 bits: `x - max(x)`, its exponential, and the
    /// sum of that.
    fn exponentials(&mut self, x: Tensor) -> [Tensor; 3] {
        let x = self.graph.cast(x, x.dtype.widened());
        let max = self.graph.reduce(Max, x);
        let shifted = self.graph.binary(Sub, x, max);
        let exponentials = self.graph.unary(Exp, shifted);
        [shifted, exponentials, self.graph.reduce(Sum, exponentials)]
    }

    pub(super) fn softmax(&mut self, x: Tensor) -> Tensor {
        let [_, exponentials, sum] = self.exponentials(x);
        let probabilities = self.graph.binary(Div, exponentials, sum);
        self.graph.cast(probabilities, x.dtype)
    }

    fn cross_entropy(&mut self, x: Tensor, rows: usize) -> Tensor {
        let [shifted, _, sum] = self.exponentials(x);
        let graph = &mut self.graph;
        let logarithm = graph.unary(Log, sum);
        let scores = graph.binary(Sub, shifted, logarithm);
        let picked = graph.select(Gather { dim: 1 }, scores, [rows, 1]);
        let total = graph.add(Sum, &[picked], &[1, 1], picked.dtype);
        let scalar = graph.reshape(total, &[]);
        graph.unary(Affine, scalar)
    }

    pub(super) fn dropout(&mut self, x: Tensor) -> Tensor {
        for function in [
            Function::Random,
            Function::Mask,
            Function::Mask,
            Function::Affine,
        ] {
            self.add_untracked(
                0,
                Kernel::map(function, self.graph.elements(x), x.dtype.bytes()),
            );
        }
        let mask = self.graph.source(Constant, &self.graph.dims(x), x.dtype);
        self.graph.binary(Mul, x, mask)
    }

    fn convolution(&mut self, layer: &Layer, conv: network::Convolution) -> Tensor {
        let [padding, stride, channels, width] =
            [conv.padding, conv.stride, conv.input_channels, layer.width].map(|size| size as usize);
        let settings = record::Convolution {
            padding,
            stride,
            dilation: 1,
        };
        let [height, length] = conv.kernel.map(|size| size as usize);
        let mut all_dims = [
            layer.dims_with(conv.input_channels, Extent::Image(conv.input)),
            vec![width, channels, height, length],
            layer.dims(),
            vec![1, width, 1, 1],
        ];
        let is_signal = height < length;
        for dims in all_dims.iter_mut().filter(|_| is_signal) {
            dims.remove(2);
        }
        let [input_dims, kernel_dims, dims, bias_dims] = all_dims;
        let (x, kernel) = (self.input(&input_dims), self.weight(&kernel_dims));
        let op = if is_signal {
            Conv1d(settings)
        } else {
            Conv2d(settings)
        };
        let y = self.graph.add(op, &[x, kernel], &dims, x.dtype);
        if !conv.bias {
            return y;
        }
        let bias = self.weight(&[width]);
        let bias = self.graph.reshape(bias, &bias_dims);
        self.graph.binary(Add, y, bias)
    }
}
