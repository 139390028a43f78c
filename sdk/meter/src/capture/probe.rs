//! Empty nodes that hang beside a graph and note the time when `backward` reaches them.
//!
//! A probe takes a real node as an input and gives it no gradient, so nothing is copied or summed.
//! The probes form a balanced tree, not a chain: candle walks and drops graphs by recursion, and a
//! chain as long as the model has layer calls could overflow a stack that the plain graph fits.

use std::sync::Arc;

use candle_core::backend::{BackendDevice, BackendStorage};
use candle_core::{
    CpuStorage, CudaStorage, CustomOp1, CustomOp2, CustomOp3, DType, Layout, Result, Shape, Tensor,
};

use super::Trace;
use super::graph::Anchor;

/// Returns a tensor whose `backward` is the loss's, with the probes firing from last to first.
pub(super) fn attach(anchors: &[Anchor<'_>], loss: &Tensor) -> Result<Tensor> {
    let probes = [Probe::KeepOrder, Probe::StartRun].map(Ops::new);
    match tree(anchors, &probes)? {
        Some(tree) => tree.apply_op2(loss, Root),
        None => Ok(loss.clone()),
    }
}

/// The walk takes a probe's inputs from left to right, so it meets the anchors in their order.
fn tree(anchors: &[Anchor<'_>], probes: &[Ops; 2]) -> Result<Option<Tensor>> {
    let Some((Anchor { node, run }, earlier)) = anchors.split_last() else {
        return Ok(None);
    };
    let Ops(leaf, branch, fork) = &probes[usize::from(run.is_some())];
    let (left, right) = earlier.split_at(earlier.len() / 2);
    let probe = match (tree(left, probes)?, tree(right, probes)?) {
        (None, None) => node.apply_op1_arc(leaf.clone()),
        (Some(only), None) | (None, Some(only)) => only.apply_op2_arc(node, branch.clone()),
        (Some(left), Some(right)) => left.apply_op3_arc(&right, node, fork.clone()),
    };
    probe.map(Some)
}

/// One probe as an operation of each arity, shared by all the nodes of a tree.
struct Ops(
    Arc<Box<dyn CustomOp1 + Send + Sync>>,
    Arc<Box<dyn CustomOp2 + Send + Sync>>,
    Arc<Box<dyn CustomOp3 + Send + Sync>>,
);

impl Ops {
    fn new(probe: Probe) -> Self {
        Self(
            Arc::new(Box::new(probe)),
            Arc::new(Box::new(probe)),
            Arc::new(Box::new(probe)),
        )
    }
}

#[derive(Clone, Copy)]
enum Probe {
    KeepOrder,
    StartRun,
}

impl Probe {
    fn fire(self) {
        if let Self::StartRun = self {
            super::with_active_trace(Trace::start_next_run);
        }
    }
}

/// The forward half of an operation with the given inputs besides its first: zeros of `$shape`.
macro_rules! zeros_of_shape {
    ($shape:expr; $($more:tt)*) => {
        fn name(&self) -> &'static str {
            "an empty operation of candle-meter's"
        }

        fn cpu_fwd(&self, _: &CpuStorage, _: &Layout $(, $more: &CpuStorage, $more: &Layout)*)
        -> Result<(CpuStorage, Shape)> {
            let shape = Shape::from($shape);
            Ok((CpuStorage::F32(vec![0.0; shape.elem_count()]), shape))
        }

        fn cuda_fwd(&self, first: &CudaStorage, _: &Layout $(, $more: &CudaStorage, $more: &Layout)*)
        -> Result<(CudaStorage, Shape)> {
            let shape = Shape::from($shape);
            Ok((first.device().zeros_impl(&shape, DType::F32)?, shape))
        }
    };
}

pub(crate) use zeros_of_shape;

// candle insists on a gradient for every node, so a probe passes its own, empty one to the probes
// below it. Adding empty tensors returns at once and launches no kernel.

impl CustomOp1 for Probe {
    zeros_of_shape!(0;);

    fn bwd(&self, _: &Tensor, _: &Tensor, _: &Tensor) -> Result<Option<Tensor>> {
        self.fire();
        Ok(None)
    }
}

impl CustomOp2 for Probe {
    zeros_of_shape!(0; _);

    fn bwd(
        &self,
        _: &Tensor,
        _: &Tensor,
        _: &Tensor,
        empty: &Tensor,
    ) -> Result<(Option<Tensor>, Option<Tensor>)> {
        self.fire();
        Ok((Some(empty.clone()), None))
    }
}

impl CustomOp3 for Probe {
    zeros_of_shape!(0; _ _);

    fn bwd(
        &self,
        _: &Tensor,
        _: &Tensor,
        _: &Tensor,
        _: &Tensor,
        empty: &Tensor,
    ) -> Result<(Option<Tensor>, Option<Tensor>, Option<Tensor>)> {
        self.fire();
        Ok((Some(empty.clone()), Some(empty.clone()), None))
    }
}

/// Joins the tree and the loss, and gives the loss the ones that `backward` would have. It is a
/// scalar, because candle starts by filling it, and CUDA refuses a kernel launch for no elements.
struct Root;

impl CustomOp2 for Root {
    zeros_of_shape!((); _);

    fn bwd(
        &self,
        tree: &Tensor,
        loss: &Tensor,
        _: &Tensor,
        _: &Tensor,
    ) -> Result<(Option<Tensor>, Option<Tensor>)> {
        Ok((Some(tree.detach()), Some(loss.ones_like()?)))
    }
}
