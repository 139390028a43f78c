//! Adds the layers that the program did not mark, from the graph and the variables' names.
//!
//! An inferred layer takes some of the nodes that a marked call made itself, or that are outside
//! every call. So marked layers keep their paths and their total times. One that runs inside an
//! inferred layer, as a dropout does, is shown there.

mod adapters;
mod assign;
mod calls;
mod cuts;
mod modules;
mod norms;
mod pass;
mod repeats;

use std::sync::Arc;

use rustc_hash::FxHashMap;

pub(super) use self::adapters::merged_weight;
use self::assign::Assignment;
use self::calls::CallBuilder;
pub(super) use self::calls::Layers;
pub(super) use self::cuts::{Cut, find_cuts};
use self::modules::Modules;
use super::node_slots::NodeSlots;
use super::step_graph::StepGraph;
use crate::capture::{Activity, Mark, Trace};
use crate::graph::VariableNames;

#[derive(Default)]
pub(super) struct LayerInference {
    /// With the names that they were built from.
    modules: Option<(Arc<VariableNames>, Modules)>,
}

impl LayerInference {
    /// To be called when a marked layer has shown more of its variables.
    pub(super) fn forget_scopes(&mut self) {
        self.modules = None;
    }

    pub(super) fn add_layers(
        &mut self,
        trace: &Trace,
        graph: &StepGraph<'_>,
        cuts: &[Cut],
        layers: Layers<'_>,
        slots: &mut NodeSlots,
    ) {
        self.modules
            .take_if(|(names, _)| !Arc::ptr_eq(names, &trace.names));
        let (_, modules) = &*self.modules.get_or_insert_with(|| {
            let modules = Modules::new(&trace.names, layers.instances.rows(), layers.parameters);
            (trace.names.clone(), modules)
        });
        let mut builder = CallBuilder::new(trace, cuts, modules.unreached, layers);
        let holders = builder.holders(|layer| modules.inside(layer).is_some());
        let holder_of_node: Vec<_> = slots.of_node.iter().map(|&slot| holders[slot]).collect();
        for (slot, is_replay, nodes) in forward_passes(trace, graph, &holder_of_node) {
            let layer = builder.layer(slot);
            let Some(scope) = modules.inside(layer).filter(|scope| scope.has_modules()) else {
                continue;
            };
            let is_from_other_layer = |node: usize| {
                !graph.nodes[node].op.is_leaf()
                    && builder.child_towards(slot, holder_of_node[node]).is_some()
            };
            let parameters = builder.parameters();
            let assignment = Assignment::new(graph, scope, &nodes, parameters, is_from_other_layer);
            builder.add(&assignment, slot, is_replay, slots);
        }
        builder.place_by_names(modules);
        builder.finish(graph, slots);
    }
}

/// The nodes of each slot, between one backward pass and the next. Each list
/// comes with the slot, and with whether it is a recomputed block's second run.
fn forward_passes(
    trace: &Trace,
    graph: &StepGraph<'_>,
    slot_of_node: &[usize],
) -> Vec<(usize, bool, Vec<usize>)> {
    let mut backward_marks = 0;
    let count = |mark: &Mark| {
        backward_marks += usize::from(matches!(mark.activity, Activity::Backward(_)));
        backward_marks
    };
    let pass_of_mark: Vec<_> = trace.marks.iter().map(count).collect();
    let (mut passes, mut indices) = (Vec::<(_, _, Vec<_>)>::new(), FxHashMap::default());
    for (index, node) in graph.nodes.iter().enumerate() {
        let Some(mark) = node.mark.filter(|_| !node.op.is_leaf()) else {
            continue;
        };
        let slot = slot_of_node[index];
        let pass = *indices
            .entry((slot, pass_of_mark[mark]))
            .or_insert_with(|| {
                let is_replay = matches!(trace.marks[mark].activity, Activity::Recompute(_));
                passes.push((slot, is_replay, Vec::new()));
                passes.len() - 1
            });
        passes[pass].2.push(index);
    }
    passes
}
