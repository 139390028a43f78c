//! Where a step's graph ends, and the layer calls that left nothing in it.

use std::collections::BTreeSet;

use rustc_hash::FxHashSet;

use super::Model;
use super::operation::Operation;
use crate::capture::{CallId, Census, Trace};

/// A fused operation makes one tensor, and its layer perhaps a few views. The same work in
/// operations that have a backward pass makes seven or more.
const MOST_FUSED_TENSORS: usize = 4;

/// A constant that fed the graph.
pub(super) struct End<'a> {
    ordinal: usize,
    pub(super) maker: CallId,
    dims: &'a [usize],
    /// Whether nothing else that its maker made is in the graph, so that it is no mask of its own.
    pub(super) is_a_layers_result: bool,
}

pub(super) struct Ends<'a> {
    /// In the order in which they were made.
    ends: Vec<End<'a>>,
    /// The calls that ran an operation with no backward pass, up to the last end.
    pub(super) fused: Vec<(CallId, Operation)>,
    /// Whether a norm ran that is not fused.
    pub(super) has_slow_norm: bool,
}

impl<'a> Ends<'a> {
    pub(super) fn new(trace: &Trace, census: &'a Census, model: &Model<'_>) -> Self {
        let calls = &trace.calls;
        let mut in_graph = vec![false; calls.len().max(1)];
        let mut variables: FxHashSet<_> = model.parameters.iter().map(|it| it.0.ordinal).collect();
        for survey in trace.graphs() {
            (survey.nodes.iter()).for_each(|node| in_graph[node.owner.index()] = true);
            variables.extend(survey.variables.iter().map(|variable| variable.ordinal));
        }
        for (index, call) in calls.iter().enumerate().rev() {
            in_graph[call.parent.index()] |= in_graph[index];
        }
        let is_outside = |call: CallId| call != CallId::UNOWNED && !in_graph[call.index()];

        let mut maker_of = calls.makers();
        let constants = census
            .gradients
            .iter()
            .filter(|(it, _)| !variables.contains(it));
        let mut ends: Vec<_> = constants
            .map(|(&ordinal, dims)| End {
                ordinal,
                maker: maker_of(ordinal),
                dims,
                is_a_layers_result: !trace.surveys.is_empty() && is_outside(maker_of(ordinal)),
            })
            .collect();
        ends.sort_by_key(|end| end.ordinal);

        let named: Vec<_> = calls
            .tensors_made()
            .filter_map(|(call, made)| {
                let site = &calls[call.index()];
                let labels = [calls.name(site), site.origin.kind, site.origin.type_name()];
                let operation = labels.into_iter().find_map(Operation::named)?;
                Some((call, operation, made))
            })
            .collect();
        // Other threads' tensors count too, so the call with the fewest speaks for all of its sort.
        let small = named
            .iter()
            .filter(|(.., made)| made.count <= MOST_FUSED_TENSORS);
        let is_fused: BTreeSet<_> = small.map(|&(_, operation, _)| operation).collect();
        let last_end = ends.last().map_or(usize::MAX, |end| end.ordinal);
        let fused = named.iter().filter(|(call, operation, made)| {
            is_fused.contains(operation) && is_outside(*call) && made.first <= last_end
        });
        Self {
            fused: fused
                .map(|&(call, operation, _)| (call, operation))
                .collect(),
            has_slow_norm: (named.iter()).any(|(_, it, _)| it.is_norm() && !is_fused.contains(it)),
            ends,
        }
    }

    /// Those that could be the result of a layer of one of these widths, the latest first.
    pub(super) fn fitting(&self, widths: &FxHashSet<usize>) -> impl Iterator<Item = &End<'a>> {
        let fits = |end: &&End<'_>| end.dims.iter().skip(1).any(|size| widths.contains(size));
        self.ends.iter().rev().filter(fits)
    }

    pub(super) fn has_width(&self, width: usize) -> bool {
        self.ends.iter().any(|end| end.dims.last() == Some(&width))
    }
}
