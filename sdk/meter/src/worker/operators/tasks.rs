//! Lists the *tasks* of a forward pass: its nodes, and the untracked work between them.
//!
//! Untracked work shows as a gap in the nodes' ids. So do the tensors of other threads, which must
//! not take time from this thread's operators.

use std::hash::{Hash, Hasher};
use std::ops::Range;

use rustc_hash::{FxHashMap, FxHashSet, FxHasher};

use crate::capture::{Activity, Trace};
use crate::worker::node_slots::NodeSlots;
use crate::worker::slices::{Content, Slice};
use crate::worker::step_graph::StepGraph;

// A rough model of a CPU. Only the ratios matter, and only until there are measurements.
const TENSOR_NS: f64 = 200.0;
const NS_PER_BYTE: f64 = 0.05;
const NS_PER_FLOP: f64 = 0.02;
/// With more patterns of gaps than this, the history starts again.
const MAX_PATTERNS: usize = 1 << 12;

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

/// The ids between two nodes, or between a node and a mark.
struct Gap {
    ids: Range<usize>,
    /// The id after the last constant in it that the graph uses. Those ids are this thread's work.
    proven_end: usize,
    value_bytes: f64,
}

/// Remembers the gaps that no constant explains. If they repeat from step to step, they are this
/// thread's dead ends, such as a metric. If not, another thread is making tensors.
#[derive(Default)]
pub(super) struct TaskFinder {
    /// The hashes of those gaps' positions and sizes, by the number of nodes.
    patterns: FxHashMap<usize, FxHashSet<u64>>,
    pattern_count: usize,
    /// Those gaps in the last detailed step.
    last_gaps: Vec<Range<usize>>,
    /// Whether a tensor from such a gap has fed a later step, as a loader thread's batch does.
    has_loader_thread: bool,
}

impl TaskFinder {
    /// The tasks of all forward marks, in order. The last of each mark is untracked.
    pub(super) fn find(
        &mut self,
        trace: &Trace,
        graph: &StepGraph<'_>,
        slots: &NodeSlots,
        by_mark: &[Slice],
    ) -> Vec<Task> {
        let gaps = gaps(trace, graph);
        let gaps_are_own = self.are_own(trace, graph, &gaps);
        let mut tasks = Vec::with_capacity(gaps.len());
        for (mark, gap, next) in gaps {
            let end = match next {
                Some(_) if !gaps_are_own => gap.proven_end,
                _ => gap.ids.end,
            };
            let tensors = trace.calls.count_tensors(gap.ids.start..end);
            if tensors > 0 || next.is_none() {
                tasks.push(Task {
                    mark,
                    slot: next.map_or(by_mark[mark].slot, |node| slots.before_node[node]),
                    content: Content::Untracked(tensors),
                    last_id: match next {
                        Some(_) => trace.calls.last_tensor(gap.ids.start..end),
                        None => end,
                    },
                    modelled_ns: TENSOR_NS * (tensors as f64).max(0.25)
                        + NS_PER_BYTE * gap.value_bytes * tensors as f64,
                    made_values: gap.value_bytes > 0.0,
                });
            }
            tasks.extend(next.map(|node| Task {
                mark,
                slot: slots.of_node[node],
                content: Content::Node(node),
                last_id: gap.ids.end,
                modelled_ns: modelled_ns(graph, node),
                made_values: true,
            }));
        }
        tasks
    }

    fn are_own(&mut self, trace: &Trace, graph: &StepGraph<'_>, gaps: &[MarkedGap]) -> bool {
        let feeds_this_step = |ids: &Range<usize>| {
            let nodes = &graph.nodes[graph.between(ids.clone())];
            nodes.iter().any(|node| node.op.is_leaf())
        };
        self.has_loader_thread |= self.last_gaps.iter().any(feeds_this_step);

        self.last_gaps.clear();
        let mut hasher = FxHasher::default();
        for (position, (_, gap, next)) in gaps.iter().enumerate() {
            let unproven = gap.proven_end..gap.ids.end;
            if let (Some(_), tensors @ 1..) = (next, trace.calls.count_tensors(unproven.clone())) {
                (position, tensors).hash(&mut hasher);
                self.last_gaps.push(unproven);
            }
        }
        if self.pattern_count > MAX_PATTERNS {
            (self.patterns, self.pattern_count) = Default::default();
        }
        let known = self.patterns.entry(gaps.len()).or_default();
        let is_new = known.insert(hasher.finish());
        self.pattern_count += usize::from(is_new);
        !self.has_loader_thread && (!is_new || known.len() == 1)
    }
}

/// A gap with its mark, and the node after it unless the next mark comes first.
type MarkedGap = (usize, Gap, Option<usize>);

fn gaps(trace: &Trace, graph: &StepGraph<'_>) -> Vec<MarkedGap> {
    let mut gaps = Vec::new();
    for (index, marks) in trace.marks.windows(2).enumerate() {
        let (Activity::Forward(_) | Activity::Recompute(_), Some(first), Some(end)) = (
            marks[0].activity,
            marks[0].position.boundary(),
            marks[1].position.boundary(),
        ) else {
            continue;
        };
        let after = |id: usize| Gap {
            ids: id + 1..end,
            proven_end: id + 1,
            value_bytes: 0.0,
        };
        let mut gap = after(first);
        for position in graph.between(first..end) {
            let node = &graph.nodes[position];
            if node.op.is_leaf() {
                gap.proven_end = node.tensor_id + 1;
                if node.dtype.is_float() && !graph.is_broadcast(position) {
                    gap.value_bytes = gap.value_bytes.max(node.bytes as f64);
                }
            } else {
                gap.ids.end = node.tensor_id;
                let gap = std::mem::replace(&mut gap, after(node.tensor_id));
                gaps.push((index, gap, Some(position)));
            }
        }
        gaps.push((index, gap, None));
    }
    gaps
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
