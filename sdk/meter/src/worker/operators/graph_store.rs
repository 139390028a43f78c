//! Writes each different graph once, up to a limit.

use candle_meter_record::{Graph, LayerId, Record};
use rustc_hash::FxHashMap;

use crate::graph::{Node, Role};
use crate::worker::output::Output;
use crate::worker::step_graph::{StepGraph, to_record};

/// No graph is stored once the stored ones have this many nodes, of about 100 bytes each. Without
/// a limit, every batch of another length would add one.
const MAX_NODES: usize = 20_000;

#[derive(Default)]
pub(in crate::worker) struct GraphStore {
    ids: FxHashMap<Graph, u32>,
    nodes: usize,
    /// The tensor id of each variable, by its graph's id and its index there.
    variables: Vec<((u32, u32), usize)>,
}

impl GraphStore {
    /// Returns the ids of those of the step's graphs that are stored, now or from before.
    pub(in crate::worker) fn store(
        &mut self,
        step: &StepGraph<'_>,
        layer_of: impl Fn(usize) -> LayerId,
        output: &mut Output,
    ) -> Vec<u32> {
        let mut ids = Vec::new();
        for &(_, view) in &step.snapshots {
            let (graph, order) = to_record(view, |node| {
                step.find(node.tensor_id)
                    .map_or(LayerId::UNOWNED, &layer_of)
            });
            let id = self
                .ids
                .get(&graph)
                .copied()
                .or_else(|| self.add(graph, &order, output));
            ids.extend(id.filter(|id| !ids.contains(id)));
        }
        ids
    }

    /// The graph's id and the node's index of each variable whose tensor id `is_chosen`.
    pub(in crate::worker) fn variables(
        &self,
        is_chosen: impl Fn(usize) -> bool,
    ) -> Vec<(u32, u32)> {
        let chosen = self
            .variables
            .iter()
            .filter(|&&(_, tensor_id)| is_chosen(tensor_id));
        chosen.map(|&(place, _)| place).collect()
    }

    fn add(&mut self, graph: Graph, order: &[&Node], output: &mut Output) -> Option<u32> {
        if self.nodes >= MAX_NODES {
            return None;
        }
        let id = self.ids.len() as u32;
        self.nodes += graph.nodes.len();
        let variables = (0..)
            .zip(order)
            .filter(|(_, node)| node.role == Role::Variable);
        self.variables
            .extend(variables.map(|(index, node)| ((id, index), node.tensor_id)));
        output.record(&Record::Graph(Graph {
            id,
            ..graph.clone()
        }));
        self.ids.insert(graph, id);
        Some(id)
    }
}
