//! A list of graph snapshots, stored end to end in one set of buffers.

use super::snapshot::{GraphSnapshot, SnapshotView};

/// A small allocation that outlives its backward pass splits the space of a freed tensor, and the
/// next batch's tensor no longer fits there. With separate buffers for each snapshot, the process
/// would grow by a tensor for each batch that a step accumulates.
#[derive(Default)]
pub(crate) struct SnapshotList {
    all: GraphSnapshot,
    /// Where each snapshot ends in `all`.
    ends: Vec<Lengths>,
}

#[derive(Clone, Copy, Default)]
struct Lengths {
    nodes: usize,
    inputs: usize,
    layouts: usize,
}

impl SnapshotList {
    pub(crate) fn len(&self) -> usize {
        self.ends.len()
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.ends.is_empty()
    }

    /// The nodes of all its snapshots.
    pub(crate) fn node_count(&self) -> usize {
        self.all.nodes.len()
    }

    pub(crate) fn iter(&self) -> impl DoubleEndedIterator<Item = SnapshotView<'_>> {
        (0..self.len()).map(|index| {
            let start =
                (index.checked_sub(1)).map_or_else(Lengths::default, |last| self.ends[last]);
            let (all, end) = (&self.all, self.ends[index]);
            SnapshotView {
                nodes: &all.nodes[start.nodes..end.nodes],
                inputs: &all.inputs[start.inputs..end.inputs],
                layouts: &all.layouts[start.layouts..end.layouts],
            }
        })
    }

    pub(crate) fn push(&mut self, snapshot: GraphSnapshot) {
        let all = &mut self.all;
        self.ends.push(Lengths {
            nodes: append(&mut all.nodes, snapshot.nodes),
            inputs: append(&mut all.inputs, snapshot.inputs),
            layouts: append(&mut all.layouts, snapshot.layouts),
        });
    }
}

/// Returns the new length. A step's only snapshot is moved, not copied.
fn append<T>(all: &mut Vec<T>, more: Vec<T>) -> usize {
    match all.is_empty() {
        true => *all = more,
        false => all.extend(more),
    }
    all.len()
}
