//! Reads a loss's graph into plain data, in one pass over candle's own list of its nodes.
//!
//! candle lists a graph depth first, each node after its inputs, and `backward` goes through that
//! list from the end. A snapshot has those nodes in that order, and then their other inputs.

use std::hash::{Hash, Hasher};
use std::ops::Range;

use candle_core::{DType, Tensor};
use candle_meter_record::{LayerId, Operator};
use rustc_hash::{FxHashMap, FxHasher};

use super::ids::tensor_id;
use super::op_reader::{known_inputs, operator};
use super::operator::describe;
use super::owners::{CallId, TensorOwners};
use super::storage::{bytes, storage_address};

/// What the worker needs to know of a graph. It holds no tensor, so it keeps no memory alive.
#[derive(Default)]
pub(crate) struct GraphSnapshot {
    pub(super) nodes: Vec<Node>,
    pub(super) inputs: Vec<u32>,
    pub(super) layouts: Vec<usize>,
}

/// One tensor.
pub(crate) struct Node {
    pub(crate) tensor_id: usize,
    /// The call that created it.
    pub(crate) owner: CallId,
    pub(crate) role: Role,
    pub(crate) op: Operator,
    pub(crate) dtype: DType,
    /// The storage's address, which a view shares with the node that it views.
    pub(crate) storage: usize,
    pub(crate) bytes: u64,
    /// Its inputs' indices, as a range in the snapshot's `inputs`.
    inputs: Range<u32>,
    /// Its dimensions and, unless it is contiguous, its strides, in the snapshot's `layouts`.
    dims: Range<u32>,
    strides: Range<u32>,
}

/// What the backward pass does with a node. The variants go from the most to the least.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Role {
    /// It runs the node's backward pass.
    Differentiated,
    /// It gives this variable a gradient.
    Variable,
    /// In a recomputed block, a variable that is only a copy of an input.
    Proxy,
    /// Nothing: it is a constant, or no gradient passes through it, as with a comparison.
    Input,
}

/// A [`GraphSnapshot`], or one in a [`SnapshotList`](super::SnapshotList).
#[derive(Clone, Copy)]
pub(crate) struct SnapshotView<'a> {
    pub(crate) nodes: &'a [Node],
    pub(super) inputs: &'a [u32],
    pub(super) layouts: &'a [usize],
}

impl GraphSnapshot {
    /// Also returns the tensor of each node. `proxies` are the ids of the variables that are only
    /// copies of a recomputed block's inputs.
    pub(crate) fn take<'a>(
        root: &'a Tensor,
        owners: &TensorOwners,
        proxies: &[usize],
    ) -> (Self, Vec<&'a Tensor>) {
        let mut tensors = root.sorted_nodes();
        tensors.reverse();
        let walked = tensors.len();
        let ids = tensors.iter().map(|tensor| tensor_id(tensor));
        let mut indices: FxHashMap<_, u32> = ids.zip(0..).collect();
        let mut snapshot = Self {
            nodes: Vec::with_capacity(walked + walked / 8),
            inputs: Vec::with_capacity(2 * walked),
            layouts: Vec::with_capacity(4 * walked),
        };
        let mut owner_of = owners.cursor();
        while let Some(&tensor) = tensors.get(snapshot.nodes.len()) {
            let id = tensor_id(tensor);
            let role = match tensor.is_variable() {
                _ if snapshot.nodes.len() >= walked => Role::Input,
                true if proxies.contains(&id) => Role::Proxy,
                true => Role::Variable,
                false => Role::Differentiated,
            };
            let index_of = |input: &'a Tensor| {
                *indices.entry(tensor_id(input)).or_insert_with(|| {
                    tensors.push(input);
                    tensors.len() as u32 - 1
                })
            };
            let inputs = append(&mut snapshot.inputs, known_inputs(tensor).map(index_of));
            snapshot.push(tensor, owner_of(id), role, inputs);
        }
        (snapshot, tensors)
    }

    fn push(&mut self, tensor: &Tensor, owner: CallId, role: Role, inputs: Range<u32>) {
        let op = match operator(tensor) {
            Some(op) => describe(op),
            None if tensor.is_variable() => Operator::Variable,
            None if tensor.track_op() => Operator::Unknown,
            None => Operator::Constant,
        };
        let strides = if tensor.is_contiguous() {
            &[]
        } else {
            tensor.stride()
        };
        self.nodes.push(Node {
            tensor_id: tensor_id(tensor),
            owner,
            role,
            op,
            dtype: tensor.dtype(),
            storage: storage_address(tensor),
            bytes: bytes(tensor),
            inputs,
            dims: append(&mut self.layouts, tensor.dims().iter().copied()),
            strides: append(&mut self.layouts, strides.iter().copied()),
        });
    }

    pub(crate) fn give_unowned_to(&mut self, owner: CallId) {
        for node in self
            .nodes
            .iter_mut()
            .filter(|node| node.owner == CallId::UNOWNED)
        {
            node.owner = owner;
        }
    }

    pub(crate) fn view(&self) -> SnapshotView<'_> {
        SnapshotView {
            nodes: &self.nodes,
            inputs: &self.inputs,
            layouts: &self.layouts,
        }
    }
}

fn append<T>(all: &mut Vec<T>, more: impl Iterator<Item = T>) -> Range<u32> {
    let start = all.len() as u32;
    all.extend(more);
    start..all.len() as u32
}

fn part<'a, T>(all: &'a [T], range: &Range<u32>) -> &'a [T] {
    &all[range.start as usize..range.end as usize]
}

impl<'a> SnapshotView<'a> {
    pub(crate) fn with_role(self, role: Role) -> impl DoubleEndedIterator<Item = &'a Node> + Clone {
        self.nodes.iter().filter(move |node| node.role == role)
    }

    /// The indices of a node's inputs.
    pub(crate) fn input_indices(self, node: &Node) -> &'a [u32] {
        part(self.inputs, &node.inputs)
    }

    pub(crate) fn inputs(self, node: &Node) -> impl Iterator<Item = &'a Node> + use<'a> {
        let indices = self.input_indices(node).iter();
        indices.map(move |&index| &self.nodes[index as usize])
    }

    pub(crate) fn dims(self, node: &Node) -> &'a [usize] {
        part(self.layouts, &node.dims)
    }

    /// Empty for a contiguous node.
    pub(crate) fn strides(self, node: &Node) -> &'a [usize] {
        part(self.layouts, &node.strides)
    }

    pub(crate) fn is_view(self, node: &Node) -> bool {
        self.inputs(node).any(|input| input.storage == node.storage)
    }

    /// The node as a run stores it, without its inputs and its storage.
    pub(crate) fn to_record(self, node: &Node, layer: LayerId) -> candle_meter_record::Node {
        candle_meter_record::Node {
            op: node.op.clone(),
            inputs: Vec::new(),
            dims: self.dims(node).to_vec(),
            strides: self.strides(node).to_vec(),
            dtype: node.dtype.as_str().into(),
            storage: 0,
            layer,
        }
    }

    /// A hash of all that the node's kernels depend on: its operator, and the types and layouts of
    /// its inputs and its result.
    pub(crate) fn signature(self, node: &Node) -> u64 {
        let mut hasher = FxHasher::default();
        node.op.hash(&mut hasher);
        let mut add = |tensor: &Node| {
            (tensor.dtype, self.dims(tensor), self.strides(tensor)).hash(&mut hasher);
        };
        add(node);
        self.inputs(node).for_each(add);
        hasher.finish()
    }

    /// A hash of its operators and their inputs, which is the same for any size of batch.
    pub(crate) fn structure(self) -> u64 {
        let mut hasher = FxHasher::default();
        for node in self.nodes {
            (std::mem::discriminant(&node.op), self.input_indices(node)).hash(&mut hasher);
        }
        hasher.finish()
    }

    /// Whether each node is a variable, or is computed from one alone.
    pub(crate) fn weights(self) -> Vec<bool> {
        let mut is_weight = vec![false; self.nodes.len()];
        for (index, node) in self.nodes.iter().enumerate() {
            is_weight[index] = match *self.input_indices(node) {
                [only] => is_weight[only as usize] && node.op != Operator::Recompute,
                _ => node.role == Role::Variable,
            };
        }
        is_weight
    }

    /// Each variable that gets a gradient, with the call that first uses it.
    pub(crate) fn variables(self) -> impl Iterator<Item = (&'a Node, CallId)> {
        // In `penalty + loss` the walk meets the weights in the penalty first, so a use outside
        // every layer counts only if a layer depends on it.
        let mut leads_to_layer = vec![false; self.nodes.len()];
        let mut users = vec![CallId::UNOWNED; self.nodes.len()];
        for (index, node) in self.nodes.iter().enumerate().rev() {
            if node.role == Role::Differentiated
                && (node.owner != CallId::UNOWNED || leads_to_layer[index])
            {
                for &input in self.input_indices(node) {
                    (leads_to_layer[input as usize], users[input as usize]) = (true, node.owner);
                }
                // Without inputs to read, a variable comes just before its first use.
                if node.op == Operator::Unknown {
                    let earlier = self.nodes[..index].iter().rev();
                    let count = earlier.take_while(|node| node.op.is_leaf()).count();
                    users[index - count..index].fill(node.owner);
                }
            }
        }
        (self.nodes.iter().zip(users)).filter(|(node, _)| node.role == Role::Variable)
    }
}
