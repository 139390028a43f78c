//! All the graphs of one trace as a single list of nodes, in the order of their creation.

use std::ops::Range;

use candle_meter_record::{Graph, LayerId, NodeWork, Operator, sort};
use rustc_hash::FxHashMap;

use crate::capture::{Activity, Position, Trace};
use crate::graph::{Node, Role, SnapshotView};

/// More than any layer puts between a weight and its use.
const MAX_VIEWS: usize = 8;

pub(super) struct StepGraph<'a> {
    /// Each tensor once, so every node comes after its inputs.
    pub(super) nodes: Vec<StepNode<'a>>,
    pub(super) snapshots: Vec<(Source, SnapshotView<'a>)>,
    inputs: Vec<usize>,
}

/// Which kind of graph a node was read from. A node in several counts as in the first of these.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Source {
    /// The first run of a recomputed block.
    Dropped,
    /// The graph of a loss.
    Loss,
    /// A recomputed block's own backward pass.
    Rebuilt,
}

pub(super) struct StepNode<'a> {
    read: &'a Node,
    /// The index of the graph that it was read from.
    pub(super) snapshot: usize,
    inputs: Range<usize>,
    pub(super) source: Source,
    pub(super) is_view: bool,
    pub(super) work: NodeWork,
    pub(super) retained_bytes: u64,
    /// For a *weight*, which is a variable or a function of that alone, the variable's index.
    pub(super) variable: Option<usize>,
    /// The mark after which it was made, if that was in a forward pass of this trace.
    pub(super) mark: Option<usize>,
}

impl std::ops::Deref for StepNode<'_> {
    type Target = Node;

    fn deref(&self) -> &Node {
        self.read
    }
}

impl<'a> StepGraph<'a> {
    pub(super) fn new(trace: &'a Trace) -> Self {
        let lists = [
            (Source::Dropped, &trace.dropped_snapshots),
            (Source::Loss, &trace.snapshots),
            (Source::Rebuilt, &trace.rebuilt_snapshots),
        ];
        let mut graph = Self {
            nodes: Vec::new(),
            snapshots: Vec::new(),
            inputs: Vec::new(),
        };
        for (source, list) in lists {
            list.iter().for_each(|view| graph.add(source, view));
        }
        let key = |node: &StepNode<'_>| (node.tensor_id, node.role);
        sort::by(&mut graph.nodes, |a, b| key(a).cmp(&key(b)));
        graph.nodes.dedup_by_key(|node| node.tensor_id);
        graph.link();
        graph.find_marks(trace);
        graph
    }

    fn add(&mut self, source: Source, view: SnapshotView<'a>) {
        let (graph, order) = to_record(view, |_| LayerId::UNOWNED);
        for ((read, work), retained) in order.into_iter().zip(graph.work()).zip(graph.retained()) {
            self.nodes.push(StepNode {
                read,
                snapshot: self.snapshots.len(),
                inputs: 0..0,
                source,
                is_view: view.is_view(read),
                work,
                retained_bytes: retained.bytes as u64,
                variable: None,
                mark: None,
            });
        }
        self.snapshots.push((source, view));
    }

    fn link(&mut self) {
        for index in 0..self.nodes.len() {
            let (node, start) = (&self.nodes[index], self.inputs.len());
            for input in self.view(node).inputs(node) {
                self.inputs.extend(self.find(input.tensor_id));
            }
            let variable = match self.inputs[start..] {
                [] => (node.op == Operator::Variable && node.role != Role::Proxy).then_some(index),
                [only] if node.op != Operator::Recompute => self.nodes[only].variable,
                _ => None,
            };
            let node = &mut self.nodes[index];
            (node.inputs, node.variable) = (start..self.inputs.len(), variable);
        }
    }

    fn find_marks(&mut self, trace: &Trace) {
        let mut nodes = self.nodes.iter_mut().rev().peekable();
        for (index, mark) in trace.marks.iter().enumerate().rev() {
            let Position::Boundary(first) = mark.position else {
                continue;
            };
            let is_forward = matches!(mark.activity, Activity::Forward(_) | Activity::Recompute(_));
            while let Some(node) = nodes.next_if(|node| node.tensor_id > first) {
                node.mark = is_forward.then_some(index);
            }
        }
    }

    /// The index of the node with this id.
    pub(super) fn find(&self, tensor_id: usize) -> Option<usize> {
        (self
            .nodes
            .binary_search_by_key(&tensor_id, |node| node.tensor_id))
        .ok()
    }

    /// The indices of the nodes whose ids are in this range.
    pub(super) fn between(&self, ids: Range<usize>) -> Range<usize> {
        let position = |id| self.nodes.partition_point(|node| node.tensor_id < id);
        position(ids.start)..position(ids.end)
    }

    /// The indices of a node's inputs.
    pub(super) fn inputs(&self, index: usize) -> &[usize] {
        &self.inputs[self.nodes[index].inputs.clone()]
    }

    /// A node, its input if it has only one, that one's, and so on for as long as views usually go.
    pub(super) fn with_sole_inputs(&self, index: usize) -> impl Iterator<Item = usize> {
        let sole_input = |&node: &usize| match *self.inputs(node) {
            [only] => Some(only),
            _ => None,
        };
        std::iter::successors(Some(index), sole_input).take(MAX_VIEWS)
    }

    /// The snapshot that a node is in.
    pub(super) fn view(&self, node: &StepNode<'_>) -> SnapshotView<'a> {
        self.snapshots[node.snapshot].1
    }

    pub(super) fn dims(&self, index: usize) -> &'a [usize] {
        let node = &self.nodes[index];
        self.view(node).dims(node)
    }

    pub(super) fn elements(&self, index: usize) -> f64 {
        self.dims(index).iter().map(|&size| size as f64).product()
    }

    /// Whether a node repeats its elements along a dimension.
    pub(super) fn is_broadcast(&self, index: usize) -> bool {
        let node = &self.nodes[index];
        self.view(node).strides(node).contains(&0)
    }

    /// Whether a node is the loss of a backward pass.
    pub(super) fn is_loss(&self, index: usize) -> bool {
        let node = &self.nodes[index];
        let root = self.view(node).with_role(Role::Differentiated).next_back();
        node.source == Source::Loss && root.is_some_and(|root| root.tensor_id == node.tensor_id)
    }
}

/// A snapshot as a run stores it, and the snapshot's nodes in the order of that graph's.
pub(super) fn to_record<'a>(
    view: SnapshotView<'a>,
    layer_of: impl Fn(&Node) -> LayerId,
) -> (Graph, Vec<&'a Node>) {
    let mut order: Vec<_> = (0..view.nodes.len()).collect();
    order.sort_unstable_by_key(|&index| view.nodes[index].tensor_id);
    let mut positions = vec![0; order.len()];
    for (position, &index) in (0..).zip(&order) {
        positions[index] = position;
    }
    let order: Vec<_> = order.into_iter().map(|index| &view.nodes[index]).collect();

    let mut storages = FxHashMap::default();
    let record = |(position, node): (u32, &&Node)| candle_meter_record::Node {
        inputs: (view.input_indices(node).iter())
            .map(|&input| positions[input as usize])
            .collect(),
        storage: *storages.entry(node.storage).or_insert(position),
        ..view.to_record(node, layer_of(node))
    };
    let nodes = (0..).zip(&order).map(record).collect();
    let walk = view.nodes.iter().zip(&positions).rev();
    let backward = walk.filter(|(node, _)| node.role == Role::Differentiated);
    let graph = Graph {
        id: 0,
        nodes,
        backward: backward.map(|(_, &position)| position).collect(),
    };
    (graph, order)
}

/// Such as `8x64`.
pub(super) fn dims_text(dims: &[usize]) -> String {
    match dims {
        [] => "scalar".to_owned(),
        dims => (dims.iter().map(usize::to_string).collect::<Vec<_>>()).join("x"),
    }
}
