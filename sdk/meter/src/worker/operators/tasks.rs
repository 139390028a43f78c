//! Lists the *tasks* of a forward pass: its nodes, and the untracked work in the gaps between them.

use std::ops::Range;

use super::gaps::Gap;
use crate::capture::Trace;
use crate::worker::node_slots::NodeSlots;
use crate::worker::slices::{Content, Slice};
use crate::worker::step_graph::StepGraph;

// A rough model of a CPU. Only the ratios matter, and only until there are measurements.
const TENSOR_NS: f64 = 200.0;
const NS_PER_BYTE: f64 = 0.05;
const NS_PER_FLOP: f64 = 0.02;
/// The last tensors of candle's `Linear` are its product, and at most a reshape, a view of the bias
/// and the sum.
const FROZEN_PRODUCT_TENSORS: usize = 4;

pub(super) struct Task {
    pub(super) mark: usize,
    pub(super) slot: usize,
    pub(super) content: Content,
    /// The id of the last tensor that it made. It was running at every sample before that, back to
    /// the task before it.
    pub(super) last_id: usize,
    pub(super) modelled_ns: f64,
    /// For untracked work, whether it made floats that the graph uses, and not only indices or views.
    pub(super) made_values: bool,
}

/// The tasks of all forward marks, in order. The last of each mark is untracked.
pub(super) fn find(
    trace: &Trace,
    graph: &StepGraph<'_>,
    slots: &NodeSlots,
    gaps: &[Gap],
    by_mark: &[Slice],
) -> Vec<Task> {
    let mut tasks = Vec::with_capacity(gaps.len());
    for &Gap {
        mark,
        ref ids,
        next,
        own_end,
    } in gaps
    {
        let mut slot = next.map_or(by_mark[mark].slot, |node| slots.before_node[node]);
        let mut own = ids.start..own_end;
        let is_frozen = |constant: &usize| slots.frozen_products.contains(constant);
        for constant in graph.between(own.clone()).filter(is_frozen) {
            let start = start_of_frozen_product(trace, graph, constant).max(own.start);
            let before = untracked(trace, graph, mark, slot, own.start..start);
            tasks.extend(Some(before).filter(Task::made_tensors));
            (slot, own.start) = (slots.of_node[constant], start);
        }
        let rest = untracked(trace, graph, mark, slot, own);
        let Some(node) = next else {
            tasks.push(Task {
                last_id: ids.end,
                ..rest
            });
            continue;
        };
        tasks.extend(Some(rest).filter(Task::made_tensors));
        tasks.push(Task {
            mark,
            slot: slots.of_node[node],
            content: Content::Node(node),
            last_id: ids.end,
            modelled_ns: modelled_ns(graph, node),
            made_values: true,
        });
    }
    tasks
}

impl Task {
    fn made_tensors(&self) -> bool {
        !matches!(self.content, Content::Untracked(0))
    }
}

fn untracked(
    trace: &Trace,
    graph: &StepGraph<'_>,
    mark: usize,
    slot: usize,
    ids: Range<usize>,
) -> Task {
    let is_values = |&leaf: &usize| graph.nodes[leaf].dtype.is_float() && !graph.is_broadcast(leaf);
    let values = graph.between(ids.clone()).filter(is_values);
    let value_bytes = values
        .map(|leaf| graph.nodes[leaf].bytes)
        .max()
        .unwrap_or(0);
    let tensors = trace.calls.count_tensors(ids.clone());
    Task {
        mark,
        slot,
        content: Content::Untracked(tensors),
        last_id: trace.calls.last_tensor(ids),
        modelled_ns: TENSOR_NS * (tensors as f64).max(0.25)
            + NS_PER_BYTE * value_bytes as f64 * tensors as f64,
        made_values: value_bytes > 0,
    }
}

/// The id of the first tensor that went into a frozen product's result, after any in the graph.
fn start_of_frozen_product(trace: &Trace, graph: &StepGraph<'_>, constant: usize) -> usize {
    let first = (graph.nodes[..constant].last()).map_or(0, |before| before.tensor_id + 1);
    let last_before = |end, _| trace.calls.last_tensor(first..end);
    (0..FROZEN_PRODUCT_TENSORS).fold(graph.nodes[constant].tensor_id + 1, last_before)
}

/// A custom operation is taken to read its inputs and write its result.
fn modelled_ns(graph: &StepGraph<'_>, index: usize) -> f64 {
    let node = &graph.nodes[index];
    let tensors = graph.inputs(index).iter().chain([&index]);
    let bytes = match node.work.forward.bytes {
        0.0 if !node.is_view => tensors
            .map(|&tensor| graph.nodes[tensor].bytes as f64)
            .sum(),
        known => known,
    };
    TENSOR_NS + NS_PER_BYTE * bytes + NS_PER_FLOP * node.work.forward.flops
}
