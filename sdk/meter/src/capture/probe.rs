//! Empty nodes that hang beside a graph and note the time when `backward` reaches them.
//!
//! A probe takes a real node as an input and gives it no gradient, so nothing is copied or summed.
//! The probes form a balanced tree, not a chain: candle walks and drops graphs by recursion, and a
//! chain as long as the model has layer calls could overflow a stack that the plain graph fits.

use std::sync::Arc;

use candle_core::backend::{BackendDevice, BackendStorage};
use candle_core::{
    CpuStorage, CudaStorage, CustomOp1, CustomOp2, CustomOp3, DType, Layout, MetalStorage, Result,
    Shape, Tensor,
};

use super::graph::Anchor;
use super::{CallId, Token, Trace};

/// A tree whose backward pass fires the probes from last to first. One on `end`, a variable outside
/// the loss's graph, fires after them all.
pub(super) fn beside(
    end: Option<&Tensor>,
    anchors: &[Anchor<'_>],
    loss: &Tensor,
) -> Result<Option<Tensor>> {
    let layers = match anchors {
        [] => None,
        _ => tree(anchors, &[Probe::KeepOrder, Probe::StartRun].map(Ops::new))?,
    };
    let end = end.map(|end| end.apply_op1(Probe::EndPass)).transpose()?;
    match (end, layers) {
        (Some(end), Some(layers)) => end.apply_op3(&layers, loss, Probe::KeepOrder).map(Some),
        (end, layers) => Ok(end.or(layers)),
    }
}

/// Returns a tensor with the loss's value and gradients, whose backward pass goes through `tree`.
pub(super) fn join(
    trace: Token,
    tree: Option<Tensor>,
    anchors: &[Anchor<'_>],
    loss: &Tensor,
) -> Result<Tensor> {
    let Some(tree) = tree else {
        return Ok(loss.clone());
    };
    let runs = anchors.iter().filter_map(|anchor| anchor.run).collect();
    tree.apply_op2(loss, Root { trace, runs })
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
    EndPass,
}

impl Probe {
    fn fire(self) {
        match self {
            Self::KeepOrder => {}
            Self::StartRun => super::with_active_trace(Trace::start_next_run),
            Self::EndPass => super::with_each_lane(|lane| lane.trace_mut().end_pass()),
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

        // A scalar on a device without memory pools, where `cuMemAlloc` refuses a size of 0.
        fn cuda_fwd(&self, first: &CudaStorage, _: &Layout $(, $more: &CudaStorage, $more: &Layout)*)
        -> Result<(CudaStorage, Shape)> {
            let zeros = |shape: Shape| Ok((first.device().zeros_impl(&shape, DType::F32)?, shape));
            zeros(Shape::from($shape)).or_else(|_: candle_core::Error| zeros(Shape::from(())))
        }

        // Always a scalar, as Metal has no empty buffers.
        fn metal_fwd(&self, first: &MetalStorage, _: &Layout $(, $more: &MetalStorage, $more: &Layout)*)
        -> Result<(MetalStorage, Shape)> {
            let shape = Shape::from(());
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

/// Joins the tree and the loss. It has the loss's value, and passes its gradient on to the loss.
struct Root {
    trace: Token,
    /// The owners of the runs that the tree's probes start, the first to fire last.
    runs: Vec<CallId>,
}

/// The name and the forward passes of a `CustomOp2` that gives a copy of its second input.
macro_rules! copy_of_second {
    ($name:literal) => {
        fn name(&self) -> &'static str {
            $name
        }

        copy_of_second!(cpu_fwd, CpuStorage);
        copy_of_second!(cuda_fwd, CudaStorage);
        copy_of_second!(metal_fwd, MetalStorage);
    };
    ($method:ident, $storage:ty) => {
        fn $method(
            &self,
            _: &$storage,
            _: &Layout,
            second: &$storage,
            layout: &Layout,
        ) -> Result<($storage, Shape)> {
            copy_storage(second, layout)
        }
    };
}

pub(crate) use copy_of_second;

impl CustomOp2 for Root {
    copy_of_second!("candle-meter's copy of a loss");

    fn bwd(
        &self,
        tree: &Tensor,
        _: &Tensor,
        _: &Tensor,
        gradient: &Tensor,
    ) -> Result<(Option<Tensor>, Option<Tensor>)> {
        super::with_each_lane(|lane| lane.trace_mut().start_pass(self.trace, &self.runs));
        Ok((Some(tree.detach()), Some(gradient.clone())))
    }
}

/// A contiguous copy, as the result of a custom operation.
pub(crate) fn copy_storage<S>(source: &S, layout: &Layout) -> Result<(S, Shape)>
where
    S: BackendStorage<Device: BackendDevice<Storage = S>>,
{
    let mut copy = source.device().zeros_impl(layout.shape(), source.dtype())?;
    source.copy_strided_src(&mut copy, 0, layout)?;
    Ok((copy, layout.shape().clone()))
}
