//! The graph of attention between its projections, as the models of candle-transformers write it.

use candle_meter_record::Operator::{Add, Affine, Constant, Mul, Neg};
use candle_meter_record::{Function, Kernel};

use super::{Lowering, Tensor};
use crate::network::{Architecture, Attention, Layer};

/// More query heads than this that share a key are copied as so many.
const MAX_GROUP: usize = 1024;

impl Lowering<'_> {
    pub(super) fn attention(&mut self, layer: &Layer, attention: Attention) -> Tensor {
        let Attention { style, dropout, .. } = attention;
        let (seq, keys) = (layer.extent.positions(), attention.keys_for(layer));
        let [batch, seq, keys, width, heads, key_heads] = [
            layer.rows / seq,
            seq,
            keys,
            layer.width,
            attention.heads,
            attention.key_heads,
        ]
        .map(|size| size as usize);
        let size = width / heads;
        let fused = attention
            .is_fused
            .then(|| self.input(&[batch, seq, width + 2 * key_heads * size]));
        let [query, key, value] = [(0, heads, seq), (1, key_heads, keys), (2, key_heads, keys)]
            .map(|(index, count, length)| {
                let part = match fused {
                    Some(all) => self.graph.narrow(
                        all,
                        2,
                        [0, heads, heads + key_heads][index] * size,
                        count * size,
                    ),
                    None => self.input(&[batch, length, count * size]),
                };
                let split = self.graph.reshape(part, &[batch, length, count, size]);
                let transposed = self.graph.transpose(split, 1, 2);
                let mut by_head = self.graph.contiguous(transposed);
                if style == Architecture::Llama && index < 2 {
                    by_head = self.rotate(by_head, [length, size]);
                }
                if count < heads {
                    let shared = self
                        .graph
                        .cat(&vec![by_head; (heads / count).min(MAX_GROUP)], 2);
                    by_head = self.graph.reshape(shared, &[batch, heads, length, size]);
                }
                by_head
            });
        let transposed = self.graph.transpose(key, 2, 3);
        let products = self.graph.matmul(query, transposed);
        let mut scores = self.graph.unary(Affine, products);
        if attention.is_masked {
            let mask = self.graph.source(Constant, &[seq, keys], scores.dtype);
            scores = self.graph.binary(Add, scores, mask);
        }
        let mut probabilities = self.softmax(scores);
        if dropout && self.workload.trains() {
            probabilities = self.dropout(probabilities);
        }
        let mixed = self.graph.matmul(probabilities, value);
        let transposed = self.graph.transpose(mixed, 1, 2);
        self.graph.reshape(transposed, &[batch, seq, width])
    }

    /// Rotary position embeddings, as candle's `rope_slow` applies them. It doubles both tables in each call.
    fn rotate(&mut self, x: Tensor, dims @ [seq, size]: [usize; 2]) -> Tensor {
        let half = size.div_ceil(2);
        for _ in 0..4 {
            self.add_untracked(
                0,
                Kernel::map(Function::Copy, seq as f64 * half as f64, x.dtype.bytes()),
            );
        }
        let graph = &mut self.graph;
        let [first, second] = [0, size - half].map(|start| graph.narrow(x, 3, start, half));
        let negated = graph.unary(Neg, second);
        let rotated = graph.cat(&[negated, first], 3);
        let [straight, turned] = [x, rotated].map(|x| {
            let table = graph.source(Constant, &dims, x.dtype);
            graph.binary(Mul, x, table)
        });
        graph.binary(Add, straight, turned)
    }
}
