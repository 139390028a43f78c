//! Approximates the operators of a layer that has run, from what its graph showed.

use candle_meter_analysis::Dtype;
use candle_meter_analysis::forecast::{KERNELS_PER_NODE, PARAMETER_PASSES, PASSES, Work};

use super::Operators;
use crate::{Family, Operator};

/// The width of an attention head, which the graph does not show.
const USUAL_HEAD: f64 = 64.0;

/// Operators that come to about the same, in one direction.
pub(crate) fn operators_of(work: &Work, direction: usize, dtype: Dtype) -> Operators {
    let mut products: Vec<_> = work
        .products
        .iter()
        .map(|&[m, k, n]| Operator::product(Family::Linear, dtype, [1.0, m, k, n]))
        .collect();
    if let Some([rows, seq, width]) = work.attention {
        let (size, count) = (
            USUAL_HEAD.min(width),
            rows / seq * (width / USUAL_HEAD).max(1.0),
        );
        let sizes = [[count, seq, size, seq], [count, seq, seq, size]];
        products.extend(sizes.map(|sizes| Operator::product(Family::Bmm, dtype, sizes)));
    }
    let mut operators = Operators::default();
    for product in products.into_iter().filter(|product| product.flops() > 0.0) {
        match direction {
            0 => operators.add(product, 1.0),
            _ => operators.add_gradients_of(product, 1.0),
        }
    }
    let kernels = work.nodes * KERNELS_PER_NODE[direction];
    let moved = (work.bytes + work.pair_bytes) * PASSES[direction]
        + work.parameter_bytes * PARAMETER_PASSES[direction];
    if kernels > 0.0 {
        operators.add_traffic(
            dtype,
            [1.0, (moved / dtype.bytes() / kernels).max(1.0)],
            1.0,
            kernels,
        );
    }
    operators
}
