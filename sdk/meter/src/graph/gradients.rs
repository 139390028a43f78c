//! Lists the tensors that a backward pass gave a gradient.

use std::sync::LazyLock;

use candle_core::Tensor;
use candle_core::backprop::GradStore;
use candle_core::op::Op;
use rustc_hash::{FxHashMap, FxHashSet};
use smallvec::SmallVec;

use super::ids::{id_value, tensor_id};
use super::op_reader::{known_inputs, operator};

/// Where the gradients of a pass can be read from.
#[derive(Clone, Copy)]
pub(crate) enum GradientSource<'a> {
    Stored(&'a GradStore),
    /// Inferred from the graph of this loss, because an optimizer's `backward_step` does not return
    /// its store.
    Implied(&'a Tensor),
}

/// A shape. It is inline because small allocations fragment the heap: see
/// [`SnapshotList`](super::SnapshotList).
pub(crate) type Dims = SmallVec<[usize; 6]>;

impl GradientSource<'_> {
    /// The shapes of the gradients, by the id of the tensor that each belongs to.
    pub(crate) fn list(self) -> FxHashMap<usize, Dims> {
        match self {
            Self::Stored(store) => {
                let entries = store.get_ids().filter_map(|&id| {
                    let gradient = store.get_id(id)?;
                    Some((id_value(id), gradient.dims().into()))
                });
                entries.collect()
            }
            Self::Implied(loss) => implied(loss),
        }
    }
}

/// Whether candle is set to return gradients that can themselves be differentiated.
pub(crate) fn keeps_gradient_graphs() -> bool {
    static IS_SET: LazyLock<bool> = LazyLock::new(|| {
        std::env::var("CANDLE_GRAD_DO_NOT_DETACH").is_ok_and(|value| !matches!(&*value, "" | "0"))
    });
    *IS_SET
}

/// The gradients that candle's backward pass would store for this graph.
fn implied(loss: &Tensor) -> FxHashMap<usize, Dims> {
    let nodes = loss.sorted_nodes();
    let in_graph: FxHashSet<_> = nodes.iter().map(|node| node.id()).collect();
    let mut gradients = FxHashMap::default();
    for node in nodes {
        if node.is_variable() {
            gradients.insert(tensor_id(node), node.dims().into());
        }
        if matches!(
            operator(node),
            None | Some(Op::CustomOp2(..) | Op::CustomOp3(..))
        ) {
            continue;
        }
        let is_constant =
            |input: &&Tensor| input.dtype().is_float() && !in_graph.contains(&input.id());
        for constant in known_inputs(node).filter(is_constant) {
            gradients.insert(tensor_id(constant), constant.dims().into());
        }
    }
    gradients
}

#[cfg(test)]
mod tests {
    use candle_core::{DType, Device, Var};

    use super::*;

    #[test]
    fn a_graph_implies_the_store_that_candle_makes() -> candle_core::Result<()> {
        let constant = || Tensor::ones((1, 2, 2), DType::F32, &Device::Cpu).unwrap();
        let weight = Var::from_tensor(&constant())?;
        let indices = Tensor::new(&[1u32, 0], &Device::Cpu)?;
        let x = constant().matmul(&weight)?.add(&constant())?;
        let x = x.div(&constant())?.maximum(&constant())?.mul(&x.floor()?)?;
        let x = x.ge(0.)?.where_cond(&x, &constant())?;
        let x = Tensor::cat(&[&x, &constant()], 2)?.index_select(&indices, 1)?;
        let kernel = Tensor::ones((1, 2, 2), DType::F32, &Device::Cpu)?;
        let loss = x.conv1d(&kernel, 0, 1, 1, 1)?.sum_all()?;

        let stored = GradientSource::Stored(&loss.backward()?).list();
        assert_eq!(stored.len(), 9);
        assert_eq!(GradientSource::Implied(&loss).list(), stored);
        Ok(())
    }
}
