//! candle's graph as plain data, and the [table] of what each of its operators does.

mod backward;
mod dimensions;
mod kernel;
mod operator;
mod retained;
mod table;
#[cfg(test)]
mod tests;
mod walk;
mod work;

use std::borrow::Cow;

use serde::{Deserialize, Serialize};

pub use self::dimensions::{Dimensions, SecondShape};
pub use self::kernel::{Function, Kernel, KernelKind, Layout, Reduction, Stride};
pub use self::operator::{Convolution, Operator};
pub use self::retained::Retained;
pub use self::table::NodeWork;
pub use self::walk::Backend;
pub use self::work::Work;
use crate::{LayerId, MIN_PARALLEL_ELEMENTS};

/// The graph of one backward pass. A run stores equal graphs once.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Graph {
    /// The number by which steps refer to it.
    pub id: u32,
    /// Its tensors in the order of their creation, so each comes after its inputs.
    pub nodes: Vec<Node>,
    /// The indices of the nodes whose backward pass runs, in candle's order.
    pub backward: Vec<u32>,
}

/// One tensor of a [`Graph`], with the operator that made it.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Node {
    /// What made it.
    pub op: Operator,
    /// The indices of the operator's inputs.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub inputs: Vec<u32>,
    /// Its shape.
    pub dims: Vec<usize>,
    /// Its strides, in elements. Empty if it is contiguous.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub strides: Vec<usize>,
    /// Its element type, as candle names it.
    pub dtype: Cow<'static, str>,
    /// The index of the first node with the same storage. That is an earlier node for a view.
    pub storage: u32,
    /// The layer that made it, or that first uses it if it is a variable.
    pub layer: LayerId,
}

impl Graph {
    /// A damaged file may name an input that is no node. That and those after it are left out.
    fn inputs(&self, node: &Node) -> Vec<&Node> {
        (node.inputs.iter())
            .map_while(|&index| self.nodes.get(index as usize))
            .collect()
    }

    /// The nodes whose backward pass runs, in order, with their indices.
    fn differentiated(&self) -> impl Iterator<Item = (usize, &Node)> {
        let indices = self.backward.iter().map(|&index| index as usize);
        indices.filter_map(|index| Some((index, self.nodes.get(index)?)))
    }
}

/// The strides of a tensor in row-major order.
pub fn contiguous_strides(dims: &[usize]) -> Vec<usize> {
    let mut strides = vec![1_usize; dims.len()];
    for dim in (1..dims.len()).rev() {
        strides[dim - 1] = strides[dim].saturating_mul(dims[dim]);
    }
    strides
}

/// The size of one element of the type that candle names so.
pub(crate) fn element_bytes(dtype: &str) -> f64 {
    match dtype {
        "f64" | "i64" => 8.0,
        "f32" | "u32" | "i32" => 4.0,
        "f16" | "bf16" | "i16" => 2.0,
        _ => 1.0,
    }
}

impl Node {
    /// The number of its elements.
    pub fn elements(&self) -> f64 {
        self.dims.iter().map(|&size| size as f64).product()
    }

    /// Its strides, also if it is contiguous.
    pub fn all_strides(&self) -> Vec<usize> {
        match self.strides.is_empty() {
            true => contiguous_strides(&self.dims),
            false => self.strides.clone(),
        }
    }

    /// The size of its elements, whether or not it shares them with another tensor.
    pub fn bytes(&self) -> f64 {
        self.elements() * self.element_bytes()
    }

    /// Whether a CPU divides a function of its elements among its threads.
    pub fn is_large(&self) -> bool {
        self.elements() >= MIN_PARALLEL_ELEMENTS as f64
    }

    /// The size of the elements that it reads, in which a broadcast dimension counts once.
    fn distinct_bytes(&self) -> f64 {
        let broadcast = self.dims.iter().zip(&self.strides);
        let repeats = broadcast.filter(|&(_, &stride)| stride == 0);
        self.bytes()
            / repeats
                .map(|(&size, _)| size.max(1) as f64)
                .product::<f64>()
    }

    /// The number of elements in one channel of an image, or of taps in a convolution's kernel.
    fn spatial_size(&self) -> f64 {
        self.dims.iter().skip(2).map(|&size| size as f64).product()
    }

    /// The number of elements for each index of the dimension `dim` and of those before it.
    fn size_after(&self, dim: usize) -> f64 {
        self.dims
            .iter()
            .skip(dim.saturating_add(1))
            .map(|&size| size as f64)
            .product()
    }

    /// The last dimension that has more than one element.
    fn row_dim(&self) -> Option<usize> {
        self.dims.iter().rposition(|&size| size > 1)
    }

    /// Its last two dimensions.
    fn matrix_dims(&self) -> [f64; 2] {
        [2, 1].map(|back| self.dim(self.dims.len().wrapping_sub(back)))
    }

    /// Whether it is one matrix that is broadcast over a batch.
    fn is_shared_matrix(&self) -> bool {
        self.dims.len() > 2 && self.strides.first() == Some(&0)
    }

    fn element_bytes(&self) -> f64 {
        element_bytes(&self.dtype)
    }

    /// The size of a dimension, or 1 if it has no such dimension.
    fn dim(&self, index: usize) -> f64 {
        self.dims.get(index).map_or(1.0, |&size| size as f64)
    }
}
