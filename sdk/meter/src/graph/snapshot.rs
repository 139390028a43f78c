//! Walks a loss's graph once, to find which layer call owns each node and where probes must go.
//!
//! candle lists a graph depth first, each node after its inputs, and `backward` goes through that
//! list from the end. A *segment* is a contiguous part of the list that one layer call owns. A
//! probe on its last node fires just before the segment's gradients are computed.
//!
//! Probes must not reorder the list, or gradients would be summed in another order and differ in
//! their last bits. Each probe starts a walk of its own at its node, which finds only that node's
//! inputs. So every node that the plain walk reached from *outside* its segment needs a probe too.

use std::ops::Range;

use candle_core::{DType, Tensor};
use rustc_hash::FxHashMap;

use super::ids::tensor_id;
use super::operator::known_inputs;
use super::owners::{CallId, TensorOwners};
use super::storage::{bytes, storage_address};

/// What the worker needs to know of a graph. It holds no tensor, so it keeps no memory alive.
#[derive(Default)]
pub(crate) struct GraphSnapshot {
    pub(crate) nodes: Vec<Node>,
    pub(crate) variables: Vec<Variable>,
    pub(crate) uses: Vec<VariableUse>,
    /// In a recomputed block, the variables that are only copies of its inputs.
    pub(crate) proxies: Vec<Variable>,
    /// The last node of each segment.
    pub(crate) results: Vec<SegmentOutput>,
    pub(super) dims: Vec<usize>,
}

pub(crate) struct Node {
    pub(crate) tensor_id: usize,
    pub(crate) owner: CallId,
    /// The storage's address, which a view shares with the earlier node that it views.
    pub(crate) storage: usize,
    pub(crate) bytes: usize,
    /// Whether it has the shape of attention scores: four dimensions, the last two equal.
    pub(crate) is_square: bool,
}

pub(crate) struct Variable {
    pub(crate) tensor_id: usize,
    /// The call that the walk first saw using it.
    pub(crate) user: CallId,
    pub(crate) storage: usize,
    /// Its dimensions, as a range in the snapshot's `dims`.
    pub(crate) shape: Range<usize>,
}

/// A variable as an input of one of a call's own operations.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct VariableUse {
    pub(crate) call: usize,
    pub(crate) variable: usize,
    pub(crate) elements: usize,
}

impl VariableUse {
    pub(super) fn all_of(node: &Tensor, owner: CallId) -> impl Iterator<Item = Self> {
        let variables = known_inputs(node).filter(|input| input.is_variable());
        variables.map(move |variable| Self {
            call: owner.index(),
            variable: tensor_id(variable),
            elements: variable.elem_count(),
        })
    }
}

pub(crate) struct SegmentOutput {
    pub(crate) tensor_id: usize,
    pub(crate) owner: CallId,
    pub(crate) dtype: DType,
    /// Its dimensions, as a range in the snapshot's `dims`.
    pub(crate) shape: Range<usize>,
}

/// A node that needs a probe.
pub(crate) struct ProbePoint<'a> {
    pub(crate) node: &'a Tensor,
    /// The call whose segment ends here. Without one, the probe only keeps the order.
    pub(crate) segment: Option<CallId>,
}

impl GraphSnapshot {
    /// Also returns the nodes that need a probe, in the order of the walk.
    pub(crate) fn take<'a>(loss: &'a Tensor, owners: &TensorOwners) -> (Self, Vec<ProbePoint<'a>>) {
        let (mut snapshot, points) = walk(loss, owners);
        // In `penalty + loss` the walk meets the weights in the penalty, outside every layer. A
        // second walk, from the last result of a layer, finds the layers that use them.
        let is_unowned = |variable: &Variable| variable.user == CallId::UNOWNED;
        let is_in_layer =
            |point: &&ProbePoint<'_>| point.segment.is_some_and(|call| call != CallId::UNOWNED);
        let in_layers = points.iter().filter(is_in_layer);
        if snapshot.variables.iter().any(is_unowned)
            && let Some(output) = in_layers.max_by_key(|point| tensor_id(point.node))
        {
            let inner = walk(output.node, owners).0.variables.into_iter();
            let users: FxHashMap<_, _> = inner.map(|var| (var.tensor_id, var.user)).collect();
            for variable in snapshot.variables.iter_mut().filter(|var| is_unowned(var)) {
                variable.user = users.get(&variable.tensor_id).copied().unwrap_or_default();
            }
        }
        (snapshot, points)
    }

    /// Moves the variables with these ids to `proxies`, and forgets their uses.
    pub(crate) fn separate_proxies(&mut self, ids: &[usize]) {
        let is_proxy = |variable: &mut Variable| ids.contains(&variable.tensor_id);
        self.proxies = self.variables.extract_if(.., is_proxy).collect();
        self.uses.retain(|used| !ids.contains(&used.variable));
    }

    fn keep_shape(&mut self, tensor: &Tensor) -> Range<usize> {
        let start = self.dims.len();
        self.dims.extend_from_slice(tensor.dims());
        start..self.dims.len()
    }
}

fn walk<'a>(loss: &'a Tensor, owners: &TensorOwners) -> (GraphSnapshot, Vec<ProbePoint<'a>>) {
    let sorted = loss.sorted_nodes();
    let mut walk = Walk::default();
    // In a step of many passes, most of the owners are of earlier ones.
    let segments = owners.len().min(sorted.len());
    walk.snapshot.nodes.reserve(sorted.len());
    walk.snapshot.results.reserve(segments);
    walk.points.reserve(segments);
    let mut owner_of = owners.cursor();
    for &tensor in sorted.iter().rev() {
        match tensor.is_variable() {
            true => walk.visit_variable(tensor),
            false => walk.visit_node(tensor, owner_of(tensor_id(tensor))),
        }
    }
    walk.end_segment();
    (walk.snapshot, walk.points)
}

#[derive(Default)]
struct Walk<'a> {
    snapshot: GraphSnapshot,
    points: Vec<ProbePoint<'a>>,
    /// Nodes of the current segment whose consumer has not come yet.
    unconsumed: Vec<&'a Tensor>,
    /// Variables whose consumer has not come yet, with their indices in the snapshot. They never
    /// need a probe.
    unused: Vec<(&'a Tensor, usize)>,
    /// The index of the first variable that no node has followed yet.
    first_unfollowed: usize,
}

impl<'a> Walk<'a> {
    fn visit_variable(&mut self, variable: &'a Tensor) {
        self.unused.push((variable, self.snapshot.variables.len()));
        let shape = self.snapshot.keep_shape(variable);
        self.snapshot.variables.push(Variable {
            tensor_id: tensor_id(variable),
            user: CallId::UNOWNED,
            storage: storage_address(variable),
            shape,
        });
    }

    fn visit_node(&mut self, node: &'a Tensor, owner: CallId) {
        if (self.snapshot.nodes.last()).is_some_and(|last| last.owner != owner) {
            self.end_segment();
        }
        let is_input = |input: &mut &Tensor| was_reached_from(input, node);
        while self.unconsumed.pop_if(is_input).is_some() {}
        self.unconsumed.push(node);

        // The next node is the best guess at a variable's user, until its consumer shows.
        let variables = &mut self.snapshot.variables;
        for variable in &mut variables[self.first_unfollowed..] {
            variable.user = owner;
        }
        self.first_unfollowed = variables.len();
        let is_used = |(input, _): &mut (&Tensor, usize)| was_reached_from(input, node);
        while let Some((_, index)) = self.unused.pop_if(is_used) {
            variables[index].user = owner;
        }

        self.snapshot.uses.extend(VariableUse::all_of(node, owner));
        self.snapshot.nodes.push(Node {
            tensor_id: tensor_id(node),
            owner,
            storage: storage_address(node),
            bytes: bytes(node) as usize,
            is_square: matches!(node.dims(), [_, _, rows, columns] if rows == columns),
        });
    }

    fn end_segment(&mut self) {
        let (Some(node), Some(last)) = (self.unconsumed.pop(), self.snapshot.nodes.last()) else {
            return;
        };
        let (tensor_id, owner) = (last.tensor_id, last.owner);
        for node in self.unconsumed.drain(..) {
            self.points.push(ProbePoint {
                node,
                segment: None,
            });
        }
        self.points.push(ProbePoint {
            node,
            segment: Some(owner),
        });
        let shape = self.snapshot.keep_shape(node);
        self.snapshot.results.push(SegmentOutput {
            tensor_id,
            owner,
            dtype: node.dtype(),
            shape,
        });
    }
}

/// candle keeps a node's inputs private, but each reference that `sorted_nodes` returns points at
/// the field through which the walk came. If that field lies inside `node`, the walk came from it.
///
/// `true` is always right. A wrong `false`, as for `cat`, which keeps its inputs in a `Vec`, only
/// costs an extra probe.
fn was_reached_from(input: &Tensor, node: &Tensor) -> bool {
    let body = &**node;
    let start = std::ptr::from_ref(body).addr();
    (start..start + size_of_val(body)).contains(&std::ptr::from_ref(input).addr())
}
