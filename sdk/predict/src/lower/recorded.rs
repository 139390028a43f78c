//! Approximates the operators of a layer in a stored run from the totals of its graph, so that the
//! layer can be predicted on another device.

use candle_meter_analysis::Dtype;
use candle_meter_analysis::forecast::{KERNELS_PER_NODE, PARAMETER_PASSES, PASSES, Work};

use super::cost::Operators;
use crate::operator::{Family, Operator};

/// The assumed width of an attention head, which the graph does not show.
const HEAD_SIZE: f64 = 64.0;

/// Operators that add up to about `work`. `direction` is 0 for the forward pass and 1 for the
/// backward.
pub(crate) fn approximate_operators(work: &Work, direction: usize, dtype: Dtype) -> Operators {
    let mut products: Vec<_> = work
        .products
        .iter()
        .map(|&[m, k, n]| Operator::product(Family::Linear, dtype, [1.0, m, k, n]))
        .collect();
    if let Some([rows, seq, width]) = work.attention {
        let size = HEAD_SIZE.min(width);
        let count = rows / seq * (width / HEAD_SIZE).max(1.0);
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
        let elements = (moved / dtype.bytes() / kernels).max(1.0);
        operators.add_traffic(dtype, [1.0, elements], 1.0, kernels);
    }
    operators
}
