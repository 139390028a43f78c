//! Finds where a step's graph ends: the constants that fed it, and the layer calls that left no
//! node in it.

use candle_meter_record::sort;
use rustc_hash::FxHashSet;

use super::fused_op::FusedOp;
use crate::capture::{GradientCoverage, Trace};
use crate::graph::{CallId, Role};

/// A fused operation makes one tensor, and its layer perhaps a few views. The same work in
/// operations that have a backward pass makes seven or more.
const MAX_FUSED_TENSORS: usize = 4;

/// A constant that fed the graph.
pub(super) struct Constant<'a> {
    tensor_id: usize,
    pub(super) creator: CallId,
    dims: &'a [usize],
    /// Whether the call that created it has no node in the graph. It is then that call's result,
    /// and not something like a mask.
    pub(super) is_layer_output: bool,
}

pub(super) struct GraphBoundary<'a> {
    /// In the order in which they were made.
    constants: Vec<Constant<'a>>,
    /// The calls that ran an operation with no backward pass, up to the last constant.
    pub(super) fused: Vec<(CallId, FusedOp)>,
    /// Whether a norm ran that is not fused.
    pub(super) has_slow_norm: bool,
}

impl<'a> GraphBoundary<'a> {
    /// `variables` are the ids of the model's parameters.
    pub(super) fn new(
        trace: &Trace,
        coverage: &'a GradientCoverage,
        mut variables: FxHashSet<usize>,
    ) -> Self {
        let calls = &trace.calls;
        let mut in_graph = vec![false; calls.len().max(1)];

        for snapshot in trace.graphs() {
            for node in snapshot.with_role(Role::Differentiated) {
                in_graph[node.owner.index()] = true;
            }
            variables.extend(
                snapshot
                    .with_role(Role::Variable)
                    .map(|variable| variable.tensor_id),
            );
        }
        for (index, call) in calls.iter().enumerate().rev() {
            in_graph[call.parent.index()] |= in_graph[index];
        }
        let is_outside = |call: CallId| call != CallId::UNOWNED && !in_graph[call.index()];

        let mut creator_of = calls.creators();
        let mut constants: Vec<_> = (coverage.gradients.iter())
            .filter(|(id, _)| !variables.contains(id))
            .map(|(&tensor_id, dims)| Constant {
                tensor_id,
                creator: creator_of(tensor_id),
                dims,
                is_layer_output: !trace.snapshots.is_empty() && is_outside(creator_of(tensor_id)),
            })
            .collect();
        sort::by(&mut constants, |a, b| a.tensor_id.cmp(&b.tensor_id));

        let named: Vec<_> = calls
            .tensors_created()
            .filter_map(|(call, created)| {
                let site = &calls[call.index()];
                let labels = [calls.name(site), site.origin.kind, site.origin.type_name()];
                let operation = labels.into_iter().find_map(FusedOp::named)?;
                Some((call, operation, created))
            })
            .collect();
        // Other threads' tensors count too, so the call with the fewest decides for all calls of
        // its operation.
        let small = named
            .iter()
            .filter(|(.., created)| created.count <= MAX_FUSED_TENSORS);
        let is_fused: FxHashSet<_> = small.map(|&(_, operation, _)| operation).collect();
        let last_constant = constants
            .last()
            .map_or(usize::MAX, |constant| constant.tensor_id);
        let fused = named.iter().filter(|(call, operation, created)| {
            is_fused.contains(operation) && is_outside(*call) && created.first <= last_constant
        });
        Self {
            fused: fused
                .map(|&(call, operation, _)| (call, operation))
                .collect(),
            has_slow_norm: (named.iter()).any(|(_, op, _)| op.is_norm() && !is_fused.contains(op)),
            constants,
        }
    }

    /// The constants that could be the result of a layer of one of these widths, the latest first.
    pub(super) fn with_widths(
        &self,
        widths: &FxHashSet<usize>,
    ) -> impl Iterator<Item = &Constant<'a>> {
        let fits = |constant: &&Constant<'_>| {
            constant
                .dims
                .iter()
                .skip(1)
                .any(|size| widths.contains(size))
        };
        self.constants.iter().rev().filter(fits)
    }

    pub(super) fn has_width(&self, width: usize) -> bool {
        self.constants
            .iter()
            .any(|constant| constant.dims.last() == Some(&width))
    }
}
