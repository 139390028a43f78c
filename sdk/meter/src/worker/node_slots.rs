//! Places the nodes of a step's graph in its stored calls.

use rustc_hash::FxHashSet;

use super::instances::Placement;
use super::step_graph::StepGraph;

/// The stored call that each node of a step's graph belongs to.
pub(super) struct NodeSlots {
    pub(super) of_node: Vec<usize>,
    /// The same for any untracked work just before each node.
    pub(super) before_node: Vec<usize>,
    /// The constants that are results of frozen layers. The work that made one is in its own call.
    pub(super) frozen_products: FxHashSet<usize>,
}

impl NodeSlots {
    pub(super) fn of_marked_calls(graph: &StepGraph<'_>, placement: &Placement) -> Self {
        let slots = graph.nodes.iter().map(|node| placement.slot(node.owner));
        let of_node: Vec<_> = slots.collect();
        Self {
            before_node: of_node.clone(),
            of_node,
            frozen_products: FxHashSet::default(),
        }
    }
}
