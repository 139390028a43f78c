//! The graph of a recurrent layer, as candle-nn's `RNN::seq` makes it.

use candle_meter_record::Operator::{Add, Affine, Constant, Copy, Mul, Sub};

use super::{Lowering, Tensor};
use crate::network::Activation::{Sigmoid, Tanh};
use crate::network::{Cell, Layer};

impl Lowering<'_> {
    /// The graph has two steps. The first stands for all but the last, in which the weights' gradients begin.
    pub(super) fn recurrent(&mut self, layer: &Layer, cell: Cell, inputs: usize) -> Tensor {
        let (seq, width) = (layer.extent.positions(), layer.width as usize);
        let (batch, gates) = ((layer.rows / seq) as usize, cell.gates() as usize * width);
        let x = self.input(&[batch, seq as usize, inputs]);
        let weights =
            [inputs, width].map(|size| (self.weight(&[gates, size]), self.weight(&[gates])));
        let mut state = [(); 2].map(|()| self.graph.source(Constant, &[batch, width], x.dtype));
        let mut output = x;
        for times in [seq - 1.0, 1.0].into_iter().filter(|&times| times > 0.0) {
            self.graph.times = times;
            let token = self.graph.narrow(x, 1, (seq / 2.0) as usize, 1);
            let token = self.graph.contiguous(token);
            let token = self.graph.reshape(token, &[batch, inputs]);
            let sums = [(token, weights[0]), (state[0], weights[1])]
                .map(|(x, (weight, bias))| self.linear(x, weight, Some(bias)));
            state = self.cell(cell, sums, state, width);
            let row = self.graph.reshape(state[0], &[batch, 1, width]);
            output = self.graph.unary(Copy, row);
        }
        output
    }

    /// The next hidden state and cell state, from the products with the input and with the hidden state.
    fn cell(
        &mut self,
        cell: Cell,
        [of_input, of_state]: [Tensor; 2],
        [hidden, memory]: [Tensor; 2],
        width: usize,
    ) -> [Tensor; 2] {
        if cell == Cell::Gru {
            let [(reset, a), (update, b), (new, c)] = [0, 1, 2].map(|gate| {
                let [x, h] = [of_input, of_state]
                    .map(|sums| self.graph.narrow(sums, 1, gate * width, width));
                (x, h)
            });
            let [reset, update] = [(reset, a), (update, b)].map(|(x, h)| {
                let sum = self.graph.binary(Add, x, h);
                self.activation(sum, Sigmoid)
            });
            let kept = self.graph.binary(Mul, reset, c);
            let sum = self.graph.binary(Add, new, kept);
            let new = self.activation(sum, Tanh);
            let graph = &mut self.graph;
            let (old, rest) = (
                graph.binary(Mul, update, hidden),
                graph.unary(Affine, update),
            );
            let new = graph.binary(Mul, rest, new);
            return [graph.binary(Sub, old, new), memory];
        }
        let sums = self.graph.binary(Add, of_input, of_state);
        if cell == Cell::Plain {
            return [self.activation(sums, Tanh), memory];
        }
        let [input, forget, new, output] = [(0, Sigmoid), (1, Sigmoid), (2, Tanh), (3, Sigmoid)]
            .map(|(gate, function)| {
                let part = self.graph.narrow(sums, 1, gate * width, width);
                self.activation(part, function)
            });
        let (kept, added) = (
            self.graph.binary(Mul, forget, memory),
            self.graph.binary(Mul, input, new),
        );
        let memory = self.graph.binary(Add, kept, added);
        let squashed = self.activation(memory, Tanh);
        [self.graph.binary(Mul, output, squashed), memory]
    }
}
