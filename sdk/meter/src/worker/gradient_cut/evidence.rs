//! Collects the signs of cuts from the graphs of some detailed steps.

use candle_meter_record::{LayerId, Operator};
use rustc_hash::{FxHashMap, FxHashSet};

use super::operation::Operation;
use crate::capture::Trace;
use crate::graph::{CallId, Dims, Role};
use crate::health::{AttentionCut, NormKind, Suspect, SuspectValues};
use crate::worker::detail::Detail;
use crate::worker::model::Model;
use crate::worker::node_layers::NodeLayers;

/// A fused operation makes one tensor, and its layer perhaps a few views. The same work in
/// operations that have a backward pass makes seven or more.
const MAX_FUSED_TENSORS: usize = 4;
/// Of each list, the last so many are kept.
const MAX_ENTRIES: usize = 1024;

#[derive(Default)]
pub(super) struct Evidence {
    pub(super) signs: Vec<Sign>,
    pub(super) constants: Vec<Constant>,
    /// Whether a marked norm ran that is not fused.
    pub(super) has_slow_norm: bool,
}

/// An operation with no backward pass that is known to have run.
pub(super) struct Sign {
    pub(super) operation: Operation,
    pub(super) layer: LayerId,
    pub(super) source: Source,
    /// How many tensors its step had made before it.
    pub(super) position: usize,
}

/// How a [`Sign`] is known.
pub(super) enum Source {
    /// A tracked tensor goes into it, and other paths lead on from there. So a part of the gradient is lost,
    /// and perhaps all that of these variables.
    Bypassed(Vec<usize>),
    /// It ran after these variables. That is a cut if any of them has no gradient.
    After(Vec<usize>),
    /// The name of a marked layer that made only a few tensors, none of them tracked.
    Marked,
    /// A marked layer's tracked result went into one operation, whose own result is a constant.
    DeadResult,
}

/// A constant that was made in a step, and fed its graph.
pub(super) struct Constant {
    pub(super) dims: Dims,
    pub(super) layer: LayerId,
    /// Whether it goes into a product, as a layer's input does and a target or a mask does not.
    pub(super) is_input: bool,
    /// How many tensors the step had made before it that are in no graph.
    pub(super) untracked_before: usize,
}

/// One step with its layers.
struct Step<'a> {
    trace: &'a Trace,
    nodes: &'a NodeLayers,
    first_id: usize,
    /// The ids of the tensors in its graphs, in order.
    in_graphs: Vec<usize>,
}

impl Evidence {
    pub(super) fn add(
        &mut self,
        trace: &Trace,
        model: &Model,
        nodes: &NodeLayers,
        detail: &Detail,
    ) {
        let Some(&first_id) = trace.calls.meter_ids.first() else {
            return;
        };
        let in_graphs = trace.graphs().flat_map(|graph| graph.nodes);
        let mut in_graphs: Vec<_> = in_graphs
            .filter(|node| node.role != Role::Input)
            .map(|node| node.tensor_id)
            .collect();
        in_graphs.sort_unstable();
        in_graphs.dedup();
        let step = Step {
            trace,
            nodes,
            first_id,
            in_graphs,
        };

        self.signs.extend(
            trace
                .suspects
                .iter()
                .filter_map(|suspect| step.test(suspect)),
        );
        self.add_marked(&step, detail);
        self.add_constants(&step, model, detail);
        self.signs
            .drain(..self.signs.len().saturating_sub(MAX_ENTRIES));
        self.constants
            .drain(..self.constants.len().saturating_sub(MAX_ENTRIES));
    }

    fn add_marked(&mut self, step: &Step<'_>, detail: &Detail) {
        let calls = &step.trace.calls;
        let mut in_graph = vec![false; calls.len().max(1)];
        for node in step
            .trace
            .graphs()
            .flat_map(|graph| graph.with_role(Role::Differentiated))
        {
            in_graph[node.owner.index()] = true;
        }
        for (index, call) in calls.iter().enumerate().rev() {
            in_graph[call.parent.index()] |= in_graph[index];
        }
        let named = calls.tensors_created().filter_map(|(call, created)| {
            let site = &calls[call.index()];
            let labels = [calls.name(site), site.origin.kind, site.origin.type_name()];
            Some((
                call,
                labels.into_iter().find_map(Operation::named)?,
                created,
            ))
        });
        let named: Vec<_> = named.collect();
        // Other threads' tensors count too, so the call with the fewest decides for all calls of
        // its operation.
        let small = named
            .iter()
            .filter(|(.., created)| (1..=MAX_FUSED_TENSORS).contains(&created.count));
        let is_fused: FxHashSet<_> = small.map(|&(_, operation, _)| operation).collect();
        self.has_slow_norm |= (named.iter())
            .any(|(_, operation, _)| operation.is_norm() && !is_fused.contains(operation));

        // One after the last constant only computes a metric.
        let last_constant = step
            .constants()
            .map(|(id, _)| id)
            .max()
            .unwrap_or(usize::MAX);
        for (call, operation, created) in named {
            if is_fused.contains(&operation)
                && !in_graph[call.index()]
                && created.first <= last_constant
            {
                self.signs.push(Sign {
                    operation,
                    layer: detail.row(call),
                    source: Source::Marked,
                    position: step.position(created.first),
                });
            }
        }
    }

    fn add_constants(&mut self, step: &Step<'_>, model: &Model, detail: &Detail) {
        let (trace, mut creator) = (step.trace, step.trace.calls.creators());
        let mut constants: Vec<_> = step
            .constants()
            .filter(|&(id, _)| model.find(Some(id)).is_none())
            .collect();
        constants.sort_by_key(|&(id, _)| id);
        let read = trace.graphs().flat_map(|graph| {
            let nodes = graph.with_role(Role::Differentiated).rev();
            nodes.flat_map(move |node| {
                graph
                    .inputs(node)
                    .map(|input| (input.tensor_id, (input, node.tensor_id)))
            })
        });
        let readers: FxHashMap<_, _> = read
            .filter(|(_, (input, _))| input.op == Operator::Constant)
            .collect();
        let inputs = trace.graphs().flat_map(|graph| {
            let products = graph.nodes.iter().filter(|node| node.op.is_product());
            products.filter_map(move |node| Some(graph.inputs(node).next()?.tensor_id))
        });
        let inputs: FxHashSet<_> = inputs.collect();
        for (index, (id, dims)) in constants.into_iter().enumerate() {
            let layer = match (readers.get(&id), creator(id)) {
                (Some(&(_, reader)), _) => step.nodes.of_constant(id, reader),
                (None, CallId::UNOWNED) => LayerId::UNOWNED,
                (None, call) => detail.row(call),
            };
            let tracked = |end: usize| step.in_graphs.partition_point(|&node| node < end);
            let untracked_before = step
                .position(id)
                .saturating_sub(tracked(id) - tracked(step.first_id));
            let results = trace
                .observed
                .as_ref()
                .map_or(&[][..], |observed| &observed.results);
            let before = results[..results.partition_point(|result| result.tensor_id < id)].last();
            if let Some((result, (constant, _))) = before.zip(readers.get(&id))
                && step.in_graphs.binary_search(&result.tensor_id).is_err()
                && (result.bytes, result.storage == constant.storage) == (constant.bytes, false)
                // A linear layer flattens its input first.
                && trace.calls.count_tensors(result.tensor_id + 1..id) == usize::from(dims.len() < result.rank)
            {
                self.signs.push(Sign {
                    operation: Operation::Unknown,
                    layer,
                    source: Source::DeadResult,
                    position: step.position(id),
                });
            }
            let constant = Constant {
                dims,
                layer,
                is_input: inputs.contains(&id),
                untracked_before,
            };
            // Other threads' tensors count too, so of all steps the one with the fewest is right.
            match self
                .constants
                .get_mut(index)
                .filter(|known| (&known.dims, known.layer) == (&constant.dims, layer))
            {
                Some(known) => {
                    known.untracked_before = known.untracked_before.min(untracked_before)
                }
                None => self.constants.push(constant),
            }
        }
    }
}

impl Step<'_> {
    fn position(&self, tensor_id: usize) -> usize {
        (self.trace.calls).count_tensors(self.first_id..tensor_id.max(self.first_id))
    }

    /// The floats that were made in the step and fed a graph, with some variables among them.
    fn constants(&self) -> impl Iterator<Item = (usize, Dims)> {
        let in_graphs = self.trace.graphs().flat_map(|graph| {
            let constants = graph
                .nodes
                .iter()
                .filter(|node| node.op == Operator::Constant && node.dtype.is_float());
            constants.map(move |node| (node.tensor_id, graph.dims(node).into()))
        });
        // If the pass was not metered, only its gradients show them.
        let coverage = self
            .trace
            .coverage
            .iter()
            .filter(|_| self.trace.snapshots.is_empty());
        let with_gradients = coverage.flat_map(|coverage| coverage.gradients.clone());
        in_graphs
            .chain(with_gradients)
            .filter(|&(id, _)| id > self.first_id)
    }

    fn test(&self, suspect: &Suspect) -> Option<Sign> {
        let norm = |kind| match kind {
            NormKind::Layer => Operation::LayerNorm,
            NormKind::Rms => Operation::RmsNorm,
        };
        let (operation, source) = match &suspect.values {
            SuspectValues::Norm(values) => match values.norm_of_residual() {
                Some(kind) => (norm(kind), Source::Bypassed(Vec::new())),
                None => values
                    .norm_with_absent_scale()
                    .map(|(kind, scales)| (norm(kind), Source::After(scales)))?,
            },
            SuspectValues::Rounding(rounding) => (
                Operation::Rounding(rounding.operator),
                Source::After(rounding.variables.clone()),
            ),
            SuspectValues::Attention(values) => {
                let operation = match values.test()? {
                    AttentionCut::AtSoftmax => Operation::Softmax,
                    AttentionCut::BeforeScores => Operation::BeforeScores,
                    AttentionCut::Unknown => Operation::InAttention,
                };
                match (values.loses_gradient, values.matrices.len()) {
                    (true, _) => (operation, Source::Bypassed(values.matrices.clone())),
                    (false, 2) => (operation, Source::After(values.matrices.clone())),
                    _ => return None,
                }
            }
        };
        Some(Sign {
            operation,
            layer: self.nodes.of_constant(suspect.constant, suspect.product),
            source,
            position: self.position(suspect.constant),
        })
    }
}
