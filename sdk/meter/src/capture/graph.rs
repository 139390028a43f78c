//! One walk over a loss's graph: who owns each node, and where probes must go.
//!
//! candle lists a graph depth first, each node after its inputs, and `backward` goes through that
//! list from the end. A *run* is a stretch of the list that one layer call owns, and a probe on its
//! last node fires just before the run's gradients are computed.
//!
//! Probes must not reorder the list, or gradients would be summed in another order and differ in
//! their last bits. Each probe starts a walk of its own at its node, which finds only that node's
//! inputs. So every node that the plain walk reached from *outside* its run needs a probe too.

use std::ops::Range;

use candle_core::{DType, Tensor};
use rustc_hash::FxHashMap;

use super::CallId;
use super::operator::known_inputs;
use super::watermark::{Owners, ordinal};

/// What the worker needs to know of a graph. It holds no tensor, so it keeps no memory alive.
#[derive(Default)]
pub(crate) struct Survey {
    pub(crate) nodes: Vec<Node>,
    pub(crate) variables: Vec<Variable>,
    pub(crate) uses: Vec<Use>,
    /// In a recomputed block, the variables that are only copies of its inputs.
    pub(crate) stand_ins: Vec<Variable>,
    /// The last node of each run.
    pub(crate) results: Vec<RunResult>,
    pub(super) dims: Vec<usize>,
}

pub(crate) struct Node {
    pub(crate) ordinal: usize,
    pub(crate) owner: CallId,
    /// The storage's address, which a view shares with the earlier node that it views.
    pub(crate) storage: usize,
    pub(crate) bytes: usize,
    pub(crate) is_square: bool,
}

pub(crate) struct Variable {
    pub(crate) ordinal: usize,
    /// The call that the walk first saw using it.
    pub(crate) user: CallId,
    pub(crate) storage: usize,
    pub(crate) shape: Range<usize>,
}

/// A variable as an input of one of a call's own operations.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Use {
    pub(crate) call: usize,
    pub(crate) variable: usize,
    pub(crate) elements: usize,
}

impl Use {
    pub(super) fn all_of(node: &Tensor, owner: CallId) -> impl Iterator<Item = Self> {
        let variables = known_inputs(node).filter(|input| input.is_variable());
        variables.map(move |variable| Self {
            call: owner.index(),
            variable: ordinal(variable),
            elements: variable.elem_count(),
        })
    }
}

pub(crate) struct RunResult {
    pub(crate) ordinal: usize,
    pub(crate) owner: CallId,
    pub(crate) dtype: DType,
    pub(crate) shape: Range<usize>,
}

/// A node that needs a probe.
pub(super) struct Anchor<'a> {
    pub(super) node: &'a Tensor,
    /// Whose run ends here. Without one, the probe only keeps the order.
    pub(super) run: Option<CallId>,
}

impl Survey {
    fn keep_shape(&mut self, tensor: &Tensor) -> Range<usize> {
        let start = self.dims.len();
        self.dims.extend_from_slice(tensor.dims());
        start..self.dims.len()
    }
}

/// Returns the anchors in the order of the walk.
pub(super) fn survey<'a>(loss: &'a Tensor, owners: &Owners) -> (Survey, Vec<Anchor<'a>>) {
    let (mut survey, anchors) = walk(loss, owners);
    // In `penalty + loss` the walk meets the weights in the penalty, outside every layer. A second
    // walk, from the last result of a layer, finds the layers that use them.
    let is_unowned = |variable: &Variable| variable.user == CallId::UNOWNED;
    let in_layers = anchors
        .iter()
        .filter(|anchor| anchor.run.is_some_and(|run| run != CallId::UNOWNED));
    if survey.variables.iter().any(is_unowned)
        && let Some(output) = in_layers.max_by_key(|anchor| ordinal(anchor.node))
    {
        let inner = walk(output.node, owners).0.variables;
        let users: FxHashMap<_, _> = inner
            .iter()
            .map(|variable| (variable.ordinal, variable.user))
            .collect();
        for variable in survey
            .variables
            .iter_mut()
            .filter(|variable| is_unowned(variable))
        {
            variable.user = users.get(&variable.ordinal).copied().unwrap_or_default();
        }
    }
    (survey, anchors)
}

fn walk<'a>(loss: &'a Tensor, owners: &Owners) -> (Survey, Vec<Anchor<'a>>) {
    let sorted = loss.sorted_nodes();
    let mut walk = Walk::default();
    // In a step of many passes, most of the owners are of earlier ones.
    let runs = owners.len().min(sorted.len());
    walk.survey.nodes.reserve(sorted.len());
    walk.survey.results.reserve(runs);
    walk.anchors.reserve(runs);
    let mut owner_of = owners.cursor();
    for &tensor in sorted.iter().rev() {
        match tensor.is_variable() {
            true => walk.visit_variable(tensor),
            false => walk.visit_node(tensor, owner_of(ordinal(tensor))),
        }
    }
    walk.end_run();
    (walk.survey, walk.anchors)
}

#[derive(Default)]
struct Walk<'a> {
    survey: Survey,
    anchors: Vec<Anchor<'a>>,
    /// Nodes of the current run whose consumer has not come yet.
    unconsumed: Vec<&'a Tensor>,
    /// The same for variables, with their places in the survey. They never need a probe.
    unused: Vec<(&'a Tensor, usize)>,
    /// The variables from here on have had no node after them yet.
    first_unfollowed: usize,
}

impl<'a> Walk<'a> {
    fn visit_variable(&mut self, variable: &'a Tensor) {
        self.unused.push((variable, self.survey.variables.len()));
        let shape = self.survey.keep_shape(variable);
        self.survey.variables.push(Variable {
            ordinal: ordinal(variable),
            user: CallId::UNOWNED,
            storage: storage_address(variable),
            shape,
        });
    }

    fn visit_node(&mut self, node: &'a Tensor, owner: CallId) {
        if self
            .survey
            .nodes
            .last()
            .is_some_and(|last| last.owner != owner)
        {
            self.end_run();
        }
        while self
            .unconsumed
            .pop_if(|input| was_reached_from(input, node))
            .is_some()
        {}
        self.unconsumed.push(node);

        // The next node is the best guess at a variable's user, until its consumer shows.
        let variables = &mut self.survey.variables;
        for variable in &mut variables[self.first_unfollowed..] {
            variable.user = owner;
        }
        self.first_unfollowed = variables.len();
        while let Some((_, index)) = self
            .unused
            .pop_if(|(input, _)| was_reached_from(input, node))
        {
            variables[index].user = owner;
        }

        self.survey.uses.extend(Use::all_of(node, owner));
        self.survey.nodes.push(Node {
            ordinal: ordinal(node),
            owner,
            storage: storage_address(node),
            bytes: bytes(node) as usize,
            is_square: matches!(node.dims(), [_, _, rows, columns] if rows == columns),
        });
    }

    fn end_run(&mut self) {
        let (Some(node), Some(last)) = (self.unconsumed.pop(), self.survey.nodes.last()) else {
            return;
        };
        let (ordinal, owner) = (last.ordinal, last.owner);
        let keep_order = self
            .unconsumed
            .drain(..)
            .map(|node| Anchor { node, run: None });
        self.anchors.extend(keep_order);
        self.anchors.push(Anchor {
            node,
            run: Some(owner),
        });
        let shape = self.survey.keep_shape(node);
        self.survey.results.push(RunResult {
            ordinal,
            owner,
            dtype: node.dtype(),
            shape,
        });
    }
}

/// candle keeps a node's inputs private, but each reference that `sorted_nodes` returns points at
/// the field through which the walk came. If that field lies inside `node`, the walk came from it.
///
/// A yes is always right. A wrong no, as for `cat`, which keeps its inputs in a `Vec`, only costs
/// an extra probe.
fn was_reached_from(input: &Tensor, node: &Tensor) -> bool {
    let body = &**node;
    let start = std::ptr::from_ref(body).addr();
    (start..start + size_of_val(body)).contains(&std::ptr::from_ref(input).addr())
}

pub(crate) fn bytes(tensor: &Tensor) -> u64 {
    (tensor.elem_count() as u64).saturating_mul(tensor.dtype().size_in_bytes() as u64)
}

pub(crate) fn storage_address(tensor: &Tensor) -> usize {
    std::ptr::from_ref(&*tensor.storage_and_layout().0).addr()
}
