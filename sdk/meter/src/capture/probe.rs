//! Probes: empty nodes that are attached to a graph, and write a mark when `backward` reaches them.
//! They split the backward pass by operator, which candle has no hooks for.
//!
//! A probe takes a real node as an input and gives it no gradient, so nothing is copied or summed.
//! Each node gets one, in candle's own order, so the pass keeps that order and sums every gradient
//! as it would have.
//!
//! The probes form a balanced tree, not a chain: candle walks and drops graphs by recursion, and a
//! chain as long as the model has layer calls could overflow a stack that the plain graph fits.

use std::sync::Arc;

use candle_core::backend::{BackendDevice, BackendStorage};
use candle_core::{
    CpuStorage, CudaStorage, CustomOp1, CustomOp2, CustomOp3, DType, Layout, MetalStorage, Result,
    Shape, Tensor,
};
use candle_meter_record::clock;

use super::local;
use super::mark::Activity;
use super::scope_id::ScopeId;
use super::trace::{ProbedNode, Trace};
use crate::graph::{CallId, Role, SnapshotView, copy_of_second, copy_storage, zeros_of_shape};

/// Sorting, running and freeing a probe takes about this many times as long as creating it.
const RUN_TO_CREATE_RATIO: u32 = 4;

/// A node that gets a probe.
pub(super) struct ProbePoint<'a> {
    tensor: &'a Tensor,
    node: ProbedNode,
}

/// The nodes of `graph` that the pass differentiates, given their `tensors`. Returns `None` if they
/// cannot be probed, because a probe's inputs must all be on the device of the `root`.
pub(super) fn points<'a>(
    graph: SnapshotView<'_>,
    tensors: &[&'a Tensor],
    root: &Tensor,
) -> Option<Vec<ProbePoint<'a>>> {
    let nodes = (graph.nodes.iter().zip(tensors)).scan(None, |variable, (node, tensor)| {
        *variable = (node.role == Role::Variable)
            .then_some(node.tensor_id)
            .or(*variable);
        Some((node, tensor, *variable))
    });
    let mut nodes = nodes
        .filter(|(node, ..)| node.role == Role::Differentiated)
        .peekable();
    let (mut points, device) = (Vec::with_capacity(tensors.len()), root.device().location());
    while let Some((node, tensor, variable)) = nodes.next() {
        let (tensor_id, owner) = (node.tensor_id, node.owner);
        if tensor.device().location() == device {
            let node = ProbedNode {
                tensor_id,
                owner,
                variable,
            };
            points.push(ProbePoint { tensor, node });
            continue;
        }
        // As an input of the next node it keeps its place in the order, and is timed with that one.
        let (next, ..) = nodes.peek()?;
        if next.owner != owner || graph.inputs(next).all(|input| input.tensor_id != tensor_id) {
            return None;
        }
    }
    Some(points)
}

/// Returns a tensor with the value and the gradients of `loss`, whose backward pass fires a probe
/// at each of the `points`, from last to first, and then one on `end`.
///
/// The probes cannot be timed apart from the pass, so their cost is estimated and added to the trace here.
pub(super) fn attach(
    trace: &mut Trace,
    end: Option<&Tensor>,
    points: &[ProbePoint<'_>],
    loss: &Tensor,
) -> Result<Tensor> {
    let start = clock::now();
    let probes = create_probes(end, points, loss)?;
    let created = clock::now();
    let probed = join(trace.id, probes, points, loss);
    trace.untimed_cost += (created - start) * RUN_TO_CREATE_RATIO;
    if loss.device().is_cuda() {
        trace.launch_time += clock::since(created);
    }
    probed
}

/// Like [`attach`], with only the probe on `end` and no cost recorded.
pub(super) fn attach_end(trace: &Trace, end: &Tensor, loss: &Tensor) -> Result<Tensor> {
    join(trace.id, create_probes(Some(end), &[], loss)?, &[], loss)
}

/// `end` is a variable outside the loss's graph.
fn create_probes(
    end: Option<&Tensor>,
    points: &[ProbePoint<'_>],
    loss: &Tensor,
) -> Result<Option<Tensor>> {
    let nodes = match points {
        [] => None,
        _ => tree(points, &ProbeOps::new(Probe::StartNode))?,
    };
    let end = end.map(|end| end.apply_op1(Probe::EndPass)).transpose()?;
    match (end, nodes) {
        (Some(end), Some(nodes)) => end.apply_op3(&nodes, loss, Probe::Join).map(Some),
        (end, nodes) => Ok(end.or(nodes)),
    }
}

/// Puts a [`Root`] over the probes and the loss.
fn join(
    trace: ScopeId,
    probes: Option<Tensor>,
    points: &[ProbePoint<'_>],
    loss: &Tensor,
) -> Result<Tensor> {
    let Some(probes) = probes else {
        return Ok(loss.clone());
    };
    let nodes = points.iter().map(|point| point.node).collect();
    probes.apply_op2(loss, Root { trace, nodes })
}

/// candle visits a node's inputs from left to right, so it meets the `points` in their order.
fn tree(points: &[ProbePoint<'_>], probes: &ProbeOps) -> Result<Option<Tensor>> {
    let Some((ProbePoint { tensor: node, .. }, earlier)) = points.split_last() else {
        return Ok(None);
    };
    let ProbeOps(leaf, branch, fork) = probes;
    let (left, right) = earlier.split_at(earlier.len() / 2);
    let probe = match (tree(left, probes)?, tree(right, probes)?) {
        (None, None) => node.apply_op1_arc(leaf.clone()),
        (Some(only), None) | (None, Some(only)) => only.apply_op2_arc(node, branch.clone()),
        (Some(left), Some(right)) => left.apply_op3_arc(&right, node, fork.clone()),
    };
    probe.map(Some)
}

/// One kind of probe as an operation with one, two and three inputs. A whole tree shares them.
struct ProbeOps(
    Arc<Box<dyn CustomOp1 + Send + Sync>>,
    Arc<Box<dyn CustomOp2 + Send + Sync>>,
    Arc<Box<dyn CustomOp3 + Send + Sync>>,
);

impl ProbeOps {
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
    /// Writes no mark. It only joins other probes.
    Join,
    /// The pass moves on to the next node.
    StartNode,
    /// The pass is over, and the optimizer's update begins.
    EndPass,
}

impl Probe {
    fn fire(self) {
        match self {
            Self::Join => {}
            Self::StartNode => local::with_active_trace(Trace::start_next_node),
            Self::EndPass => local::with_active_and_outer(|state| {
                if let Activity::Backward(_) = state.trace_mut().activity() {
                    state.session.memory.end_of_work();
                    state.trace_mut().switch(Activity::Optimizer);
                }
            }),
        }
    }
}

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

/// The node over the probes and the loss, which the backward pass reaches first. It has the loss's
/// value, and passes its gradient on to the loss.
struct Root {
    trace: ScopeId,
    /// The node that each [`Probe::StartNode`] starts. The last one fires first.
    nodes: Vec<ProbedNode>,
}

impl Root {
    /// An optimizer may run the pass twice, or keep the loss until a later step and another trace.
    fn start_pass(&self, trace: &mut Trace) {
        if !std::mem::replace(&mut trace.pass_has_started, true) {
            split_off_preparation(trace);
        }
        if self.trace == trace.id {
            trace.pending_nodes.extend(&self.nodes);
            trace.pass_is_probed |= !self.nodes.is_empty();
        }
        if trace.activity() == Activity::Optimizer {
            trace.switch(Activity::Backward(CallId::UNOWNED));
        }
    }
}

impl CustomOp2 for Root {
    copy_of_second!("candle-meter's copy of a loss");

    fn bwd(
        &self,
        probes: &Tensor,
        _: &Tensor,
        _: &Tensor,
        gradient: &Tensor,
    ) -> Result<(Option<Tensor>, Option<Tensor>)> {
        local::with_active_and_outer(|state| self.start_pass(state.trace_mut()));
        Ok((Some(probes.detach()), Some(gradient.clone())))
    }
}

/// Of the time from the start of a `backward_step` to the first probe, only candle's sort of the
/// graph is backward time. This gives the rest to the optimizer.
fn split_off_preparation(trace: &mut Trace) {
    if let (Some(sort_time), Some(last)) = (trace.sort_time.take(), trace.marks.last_mut())
        && let backward @ Activity::Backward(_) = last.activity
        && last.at + sort_time < clock::now()
    {
        last.activity = Activity::Optimizer;
        trace.switch(backward);
        if let Some(mark) = trace.marks.last_mut() {
            mark.at -= sort_time;
        }
    }
}
