//! Preserves the order of a tensor's dimensions in memory, which decides the kernels that run on
//! it.

use candle_core::{Result, Tensor};
use candle_meter_record::sort;

/// The dimensions, from the one with the longest stride to the one with the shortest.
pub(super) fn order_in_memory(tensor: &Tensor) -> Vec<usize> {
    let mut order: Vec<_> = (0..tensor.rank()).collect();
    if !tensor.is_contiguous() && !tensor.stride().contains(&0) {
        sort::by(&mut order, |&a, &b| {
            tensor.stride()[b].cmp(&tensor.stride()[a])
        });
    }
    order
}

pub(super) fn inverse(order: &[usize]) -> Vec<usize> {
    let mut inverse: Vec<_> = (0..order.len()).collect();
    sort::by(&mut inverse, |&a, &b| order[a].cmp(&order[b]));
    inverse
}

/// Adds no node to the graph if there is nothing to permute.
pub(super) fn permuted(tensor: &Tensor, order: &[usize]) -> Result<Tensor> {
    match order.is_sorted() {
        true => Ok(tensor.clone()),
        false => tensor.permute(order),
    }
}
