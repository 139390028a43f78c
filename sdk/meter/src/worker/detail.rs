//! Turns a detailed trace into its layer calls, its timeline and its operators.

use std::sync::Arc;

use candle_meter_record::{Call, LayerId, Operator, Segment, StepOperators};

use super::attribution::Attribution;
use super::declarations::Declarations;
use super::inferred::{self, LayerInference};
use super::instances::{Instances, Row};
use super::model::Model;
use super::node_layers::NodeLayers;
use super::node_places::NodePlaces;
use super::node_slots::NodeSlots;
use super::operators::OperatorProfiler;
use super::output::Output;
use super::parameters::Parameters;
use super::step_graph::StepGraph;
use super::timelines::Timelines;
use super::{call_graphs, slices};
use crate::capture::{IdSampler, Trace};
use crate::graph::{CallId, Parameter};
use crate::warning::Warning;

/// What is known of the run's layers and operators so far.
pub(super) struct DetailBuilder {
    instances: Instances,
    parameters: Parameters,
    inference: LayerInference,
    declarations: Declarations,
    pub(super) operators: OperatorProfiler,
    pub(super) nodes: NodeLayers,
}

/// The detail of one trace. All but the timeline is empty if it has none.
#[derive(Default)]
pub(super) struct Detail {
    pub(super) calls: Vec<Call>,
    pub(super) timeline: Vec<Segment>,
    pub(super) operators: Option<Arc<StepOperators>>,
    /// Empty unless the trace has a snapshot of its memory.
    pub(super) places: NodePlaces,
    /// The row of each of the trace's calls.
    row_of_call: Vec<LayerId>,
}

impl Detail {
    /// The row of one of the calls that the program marked.
    pub(super) fn row(&self, call: CallId) -> LayerId {
        self.row_of_call
            .get(call.index())
            .copied()
            .unwrap_or(LayerId::UNOWNED)
    }
}

impl DetailBuilder {
    pub(super) fn new(id_sampler: Option<IdSampler>) -> Self {
        Self {
            instances: Instances::new(),
            parameters: Parameters::default(),
            inference: LayerInference::default(),
            declarations: Declarations::default(),
            operators: OperatorProfiler::new(id_sampler),
            nodes: NodeLayers::default(),
        }
    }

    pub(super) fn rows(&self) -> &[Row] {
        self.instances.rows()
    }

    /// The path of the layer of one of the calls that the program marked.
    pub(super) fn path(&self, detail: &Detail, call: CallId) -> Option<&str> {
        self.path_of_row(detail.row(call))
    }

    pub(super) fn path_of_row(&self, row: LayerId) -> Option<&str> {
        self.declarations.path(row)
    }

    pub(super) fn stored_id(&self, row: LayerId) -> LayerId {
        self.declarations.stored_id(row)
    }

    /// For a variable that is in no graph: the innermost layer whose path its name begins with, or else
    /// the layer of the next variable.
    pub(super) fn nearest_layer(&self, variable: &Parameter, model: &Model) -> Option<LayerId> {
        let rows = (1..self.rows().len() as u32).map(LayerId);
        let paths = rows.filter_map(|row| Some((self.path_of_row(row)?, row)));
        let is_around = |path: &str| {
            variable
                .name
                .strip_prefix(path)
                .is_some_and(|rest| rest.starts_with('.'))
        };
        let around = paths
            .filter(|(path, _)| is_around(path))
            .max_by_key(|(path, _)| path.len());
        let mut later = model
            .parameters()
            .iter()
            .filter(|next| next.tensor_id > variable.tensor_id);
        (around.map(|(_, row)| row))
            .or_else(|| later.find_map(|next| self.nodes.of_variable(next.tensor_id)))
    }

    /// Also declares the layers that are new, or about which more is now known.
    pub(super) fn build(
        &mut self,
        trace: &Trace,
        timelines: &Timelines,
        attribution: &Attribution,
        output: &mut Output,
    ) -> Detail {
        if !trace.has_detail() {
            let (timeline, _) = slices::segments(&slices::of_marks(timelines, attribution, &[]));
            return Detail {
                timeline,
                ..Detail::default()
            };
        }
        let graph = StepGraph::new(trace);
        let mut placement = self.instances.place(trace);
        let mut changes = self.parameters.update(trace, &placement);
        let cuts = inferred::find_cuts(trace, &graph);
        (self.parameters).hide_behind(&cuts, trace, &placement, &changes);

        let has_operators = self.has_operators(trace, &graph, timelines, output);
        let mut slots = NodeSlots::of_marked_calls(&graph, &placement);
        if changes.has_named() {
            self.inference.forget_scopes();
        }
        if has_operators {
            let layers = inferred::Layers {
                instances: &mut self.instances,
                parameters: &mut self.parameters,
                changes: &mut changes,
                placement: &mut placement,
            };
            (self.inference).add_layers(trace, &graph, &cuts, layers, &mut slots);
        }
        if let Some(limit) = placement.limit {
            output.warn(Warning::Limit(limit));
        }
        let rows = self.instances.rows();
        (self.declarations).update(rows, &placement, &self.parameters, changes, output);

        self.nodes.update(&graph, &slots, &placement);

        let mut calls: Vec<Call> = (placement.slots.iter())
            .map(|slot| Call {
                layer: self.declarations.stored_id(slot.layer),
                depth: slot.depth,
                ..Call::default()
            })
            .collect();
        call_graphs::add(&graph, &slots.of_node, &mut calls);
        let mut slices = slices::of_marks(timelines, attribution, &placement.slot_of_call);
        if has_operators {
            slices = (self.operators).divide(trace, &graph, &slots, &calls, &slices);
        }
        slices::add_times(trace, &slices, &mut calls);
        let (timeline, segment_of_slice) = slices::segments(&slices);
        let operators = has_operators.then(|| {
            let summer = &mut self.operators.summer;
            let mut operators = summer.sum(trace, &graph, &calls, &slices, &segment_of_slice);
            let layer_of = |node: usize| calls[slots.of_node[node]].layer;
            operators.graphs = self.operators.graphs.store(&graph, layer_of, output);
            Arc::new(operators)
        });
        let places = (trace.memory.as_ref()).map(|_| {
            NodePlaces::new(
                trace,
                &graph,
                &slots.of_node,
                &placement.slots,
                rows,
                &calls,
                &slices,
            )
        });
        Detail {
            places: places.unwrap_or_default(),
            calls,
            timeline,
            operators,
            row_of_call: (placement.slot_of_call.iter())
                .map(|&slot| placement.slots[slot].layer)
                .collect(),
        }
    }

    /// Whether the trace's time can be divided among operators. Warns if it should have been.
    fn has_operators(
        &self,
        trace: &Trace,
        graph: &StepGraph<'_>,
        timelines: &Timelines,
        output: &mut Output,
    ) -> bool {
        if !trace.is_step() || !trace.is_split() {
            return false;
        }
        let problem = if graph.nodes.iter().any(|node| node.op == Operator::Unknown) {
            "the meter cannot read the graph of this version of candle"
        } else if trace.lacks_node_marks {
            "a step has more than 200,000 operator calls"
        } else if timelines.host.is_none() && !self.operators.has_sampler() {
            "the thread that samples operators could not start"
        } else {
            return true;
        };
        output.warn(Warning::NoOperators(problem));
        false
    }
}
