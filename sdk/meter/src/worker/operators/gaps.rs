//! Finds the gaps in the ids of a forward pass's nodes, and tells which are this thread's work.
//!
//! Untracked work shows as such a gap. So do the tensors of other threads, which must not take time
//! from this thread's operators.

use std::hash::BuildHasher;
use std::ops::Range;

use rustc_hash::{FxBuildHasher, FxHashMap, FxHashSet};

use crate::capture::{Activity, Trace};
use crate::worker::step_graph::{Source, StepGraph};

/// With more entries than this, the history starts again.
const MAX_ENTRIES: usize = 1 << 16;
/// A gap that has the same size in this share of the steps is regular.
const REGULAR_SHARE: f64 = 0.9;

/// The ids between two nodes, or between a node and a mark.
pub(super) struct Gap {
    pub(super) mark: usize,
    pub(super) ids: Range<usize>,
    /// The node after it, unless the next mark comes first.
    pub(super) next: Option<usize>,
    /// The end of the ids that are this thread's work.
    pub(super) own_end: usize,
}

/// In order. Only the ids up to a constant that the graph uses are yet known to be this thread's.
fn find(trace: &Trace, graph: &StepGraph<'_>) -> Vec<Gap> {
    let mut gaps = Vec::new();
    for (mark, marks) in trace.marks.windows(2).enumerate() {
        let (Activity::Forward(_) | Activity::Recompute(_), Some(first), Some(end)) = (
            marks[0].activity,
            marks[0].position.boundary(),
            marks[1].position.boundary(),
        ) else {
            continue;
        };
        let (mut start, mut own_end) = (first + 1, first + 1);
        for index in graph.between(first..end) {
            let id = graph.nodes[index].tensor_id;
            if !graph.nodes[index].op.is_leaf() {
                gaps.push(Gap {
                    mark,
                    ids: start..id,
                    next: Some(index),
                    own_end,
                });
                start = id + 1;
            }
            own_end = id + 1;
        }
        gaps.push(Gap {
            mark,
            ids: start..end,
            next: None,
            own_end: end,
        });
    }
    gaps
}

/// The number of gaps in a step, which stands for its graph, and the position of one of them.
type Place = (usize, usize);

/// Remembers the tensors that no constant explains. If they repeat from step to step, they are this
/// thread's dead ends, such as a metric. If not, another thread is making them.
#[derive(Default)]
pub(super) struct GapHistory {
    /// How many steps have had each number of gaps.
    steps: FxHashMap<usize, u64>,
    /// How many have had so many tensors in a place.
    sizes: FxHashMap<(Place, usize), u64>,
    /// A hash of all the sizes in each step.
    patterns: FxHashSet<u64>,
    /// Where a tensor has appeared that fed a later step, as a loader thread's batch does.
    loader_places: FxHashSet<Place>,
    /// Their ids in the last detailed step, and the storages of its nodes.
    last_ids: Vec<(Place, Range<usize>)>,
    last_storages: FxHashSet<usize>,
}

impl GapHistory {
    /// The gaps of all forward marks, in order.
    pub(super) fn gaps(&mut self, trace: &Trace, graph: &StepGraph<'_>) -> Vec<Gap> {
        let entries = self.steps.len() + self.sizes.len() + self.patterns.len();
        if entries > MAX_ENTRIES {
            *self = Self::default();
        }
        self.find_loader(graph);

        let mut gaps = find(trace, graph);
        let mut sizes = Vec::new();
        for (position, gap) in gaps.iter().enumerate() {
            let (place, ids) = ((gaps.len(), position), gap.own_end..gap.ids.end);
            if let tensors @ 1.. = trace.calls.count_tensors(ids.clone()) {
                sizes.push((place, tensors));
                self.last_ids.push((place, ids));
            }
        }
        if !sizes.is_empty() {
            let kept = graph
                .nodes
                .iter()
                .filter(|node| node.source == Source::Loss);
            self.last_storages.extend(kept.map(|node| node.storage));
        }

        // A loader has so few places that its patterns repeat by chance.
        let is_repeat =
            !self.patterns.insert(FxBuildHasher.hash_one(&sizes)) && self.loader_places.is_empty();
        let steps = self.steps.entry(gaps.len()).or_default();
        *steps += 1;
        for (place, tensors) in sizes {
            let count = self.sizes.entry((place, tensors)).or_default();
            *count += 1;
            let is_regular = *count as f64 >= REGULAR_SHARE * *steps as f64;
            if is_repeat || (is_regular && !self.loader_places.contains(&place)) {
                let gap = &mut gaps[place.1];
                gap.own_end = gap.ids.end;
            }
        }
        gaps
    }

    /// A recurrent state also feeds the next step, but it is a view of a node in the last.
    fn find_loader(&mut self, graph: &StepGraph<'_>) {
        for (place, ids) in self.last_ids.drain(..) {
            let mut fed = graph.nodes[graph.between(ids)].iter();
            if fed.any(|node| node.op.is_leaf() && !self.last_storages.contains(&node.storage)) {
                self.loader_places.insert(place);
            }
        }
        self.last_storages.clear();
    }
}
