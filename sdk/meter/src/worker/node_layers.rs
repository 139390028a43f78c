//! Remembers the layers of the latest detailed graphs, so that a finding can name one in any step.

use std::collections::VecDeque;

use candle_meter_record::LayerId;
use rustc_hash::FxHashMap;

use super::instances::Placement;
use super::node_slots::NodeSlots;
use super::step_graph::{Source, StepGraph};
use crate::graph::Role;
use crate::health::NodePosition;

const MAX_STRUCTURES: usize = 8;
/// A program may make new variables in every step.
const MAX_VARIABLES: usize = 1 << 16;

/// All its layers are rows, and not stored ids.
#[derive(Default)]
pub(super) struct NodeLayers {
    /// The nodes of the last step, in the order of their tensor ids.
    nodes: Vec<PlacedNode>,
    /// The layer of each node of a loss's graph, by the graph's structure.
    structures: VecDeque<(u64, Vec<LayerId>)>,
    /// The layer that first uses each variable, by its tensor id.
    variables: FxHashMap<usize, LayerId>,
}

struct PlacedNode {
    tensor_id: usize,
    layer: LayerId,
    /// The layer of any untracked work just before it.
    before: LayerId,
}

impl NodeLayers {
    pub(super) fn update(
        &mut self,
        graph: &StepGraph<'_>,
        slots: &NodeSlots,
        placement: &Placement,
    ) {
        if graph.nodes.is_empty() {
            return;
        }
        let layer = |slot: usize| placement.slots[slot].layer;
        let place = |index: usize| PlacedNode {
            tensor_id: graph.nodes[index].tensor_id,
            layer: layer(slots.of_node[index]),
            before: layer(slots.before_node[index]),
        };
        self.nodes.clear();
        self.nodes.extend((0..graph.nodes.len()).map(place));

        if self.variables.len() > MAX_VARIABLES {
            self.variables.clear();
        }
        for (index, node) in graph.nodes.iter().enumerate().rev() {
            let variables = graph.inputs(index).iter().map(|&input| &graph.nodes[input]);
            for variable in variables.filter(|input| input.role == Role::Variable && node.bytes > 0)
            {
                self.variables
                    .insert(variable.tensor_id, self.nodes[index].layer);
            }
        }

        let losses = graph
            .snapshots
            .iter()
            .filter(|(source, _)| *source == Source::Loss);
        for (_, view) in losses.rev().take(MAX_STRUCTURES) {
            let structure = view.structure();
            let layers = view
                .nodes
                .iter()
                .map(|node| self.of_node(node.tensor_id))
                .collect();
            self.structures.retain(|(known, _)| *known != structure);
            self.structures.truncate(MAX_STRUCTURES - 1);
            self.structures.push_front((structure, layers));
        }
    }

    /// For a node of the last detailed step.
    pub(super) fn of_node(&self, tensor_id: usize) -> LayerId {
        self.find(tensor_id)
            .map_or(LayerId::UNOWNED, |node| node.layer)
    }

    /// The layer in which a `constant` was made that the node `reader` uses, or else the reader's.
    pub(super) fn of_constant(&self, constant: usize, reader: usize) -> LayerId {
        let places = [
            self.find(constant).map(|node| node.layer),
            self.find(reader).map(|node| node.before),
        ];
        let known = places
            .into_iter()
            .flatten()
            .find(|&layer| layer != LayerId::UNOWNED);
        known.unwrap_or_else(|| self.of_node(reader))
    }

    /// `None` unless a recent detailed step had the same graph.
    pub(super) fn at(&self, position: NodePosition) -> Option<LayerId> {
        let (_, layers) = self
            .structures
            .iter()
            .find(|(known, _)| *known == position.structure)?;
        layers.get(position.index).copied()
    }

    pub(super) fn of_variable(&self, tensor_id: usize) -> Option<LayerId> {
        self.variables.get(&tensor_id).copied()
    }

    fn find(&self, tensor_id: usize) -> Option<&PlacedNode> {
        let index = self
            .nodes
            .binary_search_by_key(&tensor_id, |node| node.tensor_id);
        self.nodes.get(index.ok()?)
    }
}
