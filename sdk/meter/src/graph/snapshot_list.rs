//! A list of graph snapshots, stored end to end in one set of buffers.

use std::ops::Range;
use std::sync::Arc;

use super::snapshot::{GraphSnapshot, Node, SegmentOutput, Variable, VariableUse};
use super::variable_names::VariableNames;

/// A small allocation that outlives its backward pass splits the space of a freed tensor, and the
/// next batch's tensor no longer fits there. With separate buffers for each snapshot, the process
/// would grow by a tensor for each batch that a step accumulates.
#[derive(Default)]
pub(crate) struct SnapshotList {
    all: GraphSnapshot,
    /// Where each snapshot ends in `all`.
    ends: Vec<Lengths>,
    pub(crate) names: Arc<VariableNames>,
}

/// One snapshot in a [`SnapshotList`]. The fields are those of a [`GraphSnapshot`].
#[derive(Clone, Copy)]
pub(crate) struct SnapshotView<'a> {
    pub(crate) nodes: &'a [Node],
    pub(crate) variables: &'a [Variable],
    pub(crate) uses: &'a [VariableUse],
    pub(crate) proxies: &'a [Variable],
    pub(crate) results: &'a [SegmentOutput],
    pub(crate) names: &'a VariableNames,
    dims: &'a [usize],
}

#[derive(Clone, Copy, Default)]
struct Lengths {
    nodes: usize,
    variables: usize,
    uses: usize,
    proxies: usize,
    results: usize,
    dims: usize,
}

impl SnapshotList {
    pub(crate) fn len(&self) -> usize {
        self.ends.len()
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.ends.is_empty()
    }

    pub(crate) fn iter(&self) -> impl DoubleEndedIterator<Item = SnapshotView<'_>> {
        (0..self.len()).map(|index| {
            let start =
                (index.checked_sub(1)).map_or_else(Lengths::default, |last| self.ends[last]);
            let (all, end) = (&self.all, self.ends[index]);
            SnapshotView {
                nodes: &all.nodes[start.nodes..end.nodes],
                variables: &all.variables[start.variables..end.variables],
                uses: &all.uses[start.uses..end.uses],
                proxies: &all.proxies[start.proxies..end.proxies],
                results: &all.results[start.results..end.results],
                names: &self.names,
                dims: &all.dims[start.dims..end.dims],
            }
        })
    }

    pub(crate) fn push(&mut self, snapshot: GraphSnapshot) {
        let all = &mut self.all;
        self.ends.push(Lengths {
            nodes: append(&mut all.nodes, snapshot.nodes),
            variables: append(&mut all.variables, snapshot.variables),
            uses: append(&mut all.uses, snapshot.uses),
            proxies: append(&mut all.proxies, snapshot.proxies),
            results: append(&mut all.results, snapshot.results),
            dims: append(&mut all.dims, snapshot.dims),
        });
    }
}

impl<'a> SnapshotView<'a> {
    pub(crate) fn dims(&self, shape: &Range<usize>) -> &'a [usize] {
        &self.dims[shape.clone()]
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
