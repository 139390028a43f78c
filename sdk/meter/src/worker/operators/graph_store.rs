//! Writes each different graph once, up to a limit.

use candle_meter_record::{Graph, LayerId, Record};
use rustc_hash::FxHashMap;

use crate::worker::output::Output;
use crate::worker::step_graph::{StepGraph, to_record};

/// No graph is stored once the stored ones have this many nodes, of about 100 bytes each. Without
/// a limit, every batch of another length would add one.
const MAX_NODES: usize = 20_000;

#[derive(Default)]
pub(in crate::worker) struct GraphStore {
    ids: FxHashMap<Graph, u32>,
    nodes: usize,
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
            let (graph, _) = to_record(view, |node| {
                step.find(node.tensor_id)
                    .map_or(LayerId::UNOWNED, &layer_of)
            });
            let id = self
                .ids
                .get(&graph)
                .copied()
                .or_else(|| self.add(graph, output));
            ids.extend(id.filter(|id| !ids.contains(id)));
        }
        ids
    }

    fn add(&mut self, graph: Graph, output: &mut Output) -> Option<u32> {
        if self.nodes >= MAX_NODES {
            return None;
        }
        let id = self.ids.len() as u32;
        self.nodes += graph.nodes.len();
        output.record(&Record::Graph(Graph {
            id,
            ..graph.clone()
        }));
        self.ids.insert(graph, id);
        Some(id)
    }
}
