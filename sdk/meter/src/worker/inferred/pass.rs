//! The part of a step's graph in which layers are inferred at one time.

use candle_meter_record::Operator;

use crate::worker::step_graph::StepGraph;

/// The nodes of one forward pass that one call made, itself or in marked calls with no weights.
#[derive(Clone, Copy)]
pub(super) struct Pass<'a> {
    pub(super) graph: &'a StepGraph<'a>,
    /// Their indices in the graph, in order.
    pub(super) nodes: &'a [usize],
}

impl<'a> Pass<'a> {
    pub(super) fn op(&self, position: usize) -> &'a Operator {
        &self.graph.nodes[self.nodes[position]].op
    }

    pub(super) fn inputs(&self, position: usize) -> &'a [usize] {
        self.graph.inputs(self.nodes[position])
    }

    /// The tensor ids of the variables that a node combines with data or with each other. Adding a
    /// penalty to a loss does not count.
    pub(super) fn variables(&self, position: usize) -> impl Iterator<Item = usize> + use<'a> {
        let (graph, index) = (self.graph, self.nodes[position]);
        let is_use = graph.nodes[index].variable.is_none()
            && !graph.dims(index).is_empty()
            && *self.op(position) != Operator::Recompute;
        let weights = graph.inputs(index).iter().filter(move |_| is_use);
        weights.filter_map(move |&input| Some(graph.nodes[graph.nodes[input].variable?].tensor_id))
    }

    /// Whether the next node has this one as its only input.
    pub(super) fn follows(&self, position: usize) -> bool {
        position + 1 < self.nodes.len() && self.inputs(position + 1) == [self.nodes[position]]
    }

    /// Whether the next node gives this one back its leading dimensions, such as batch and sequence.
    pub(super) fn is_unflattened(&self, position: usize) -> bool {
        let width = |position: usize| self.graph.dims(self.nodes[position]).last();
        self.follows(position)
            && *self.op(position + 1) == Operator::Reshape
            && width(position) == width(position + 1)
    }
}
