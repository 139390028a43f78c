//! Joins the graph of a loss and those of its recomputed blocks into the graph that the pass would
//! have had without recomputation.

use candle_meter_record::{Graph, LayerId, Operator};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::graph::{GraphSnapshot, Node, Role, SnapshotView};

/// The graph that one call of a recomputed block had.
pub(crate) struct BlockGraph {
    pub(crate) snapshot: GraphSnapshot,
    /// The id of its result.
    pub(crate) output: usize,
    /// The ids of the copies of its inputs, each with that of its original.
    pub(crate) inputs: Vec<(usize, usize)>,
}

/// A node whose links are still tensor ids.
struct Entry {
    tensor_id: usize,
    node: candle_meter_record::Node,
    inputs: Vec<usize>,
    storage: usize,
}

struct Flattener<'a> {
    /// By the id of the node that stands for each.
    blocks: &'a FxHashMap<usize, &'a BlockGraph>,
    entries: Vec<Entry>,
    backward: Vec<usize>,
}

/// Also returns each node's tensor id.
pub(super) fn flatten(
    loss: SnapshotView<'_>,
    blocks: &FxHashMap<usize, &BlockGraph>,
) -> (Graph, Vec<usize>) {
    let mut all = Flattener {
        blocks,
        entries: Vec::new(),
        backward: Vec::new(),
    };
    all.add(loss, &[]);
    all.entries.sort_by_key(|entry| entry.tensor_id);
    all.entries.dedup_by_key(|entry| entry.tensor_id);
    let ids: Vec<_> = all.entries.iter().map(|entry| entry.tensor_id).collect();
    let index = |id: &usize| Some(ids.binary_search(id).ok()? as u32);

    let (mut graph, mut seen) = (Graph::default(), FxHashSet::default());
    for (own, mut entry) in (0..).zip(all.entries) {
        let viewed = index(&entry.storage).and_then(|first| graph.nodes.get(first as usize));
        entry.node.storage = viewed.map_or(own, |viewed| viewed.storage);
        entry.node.inputs = entry.inputs.iter().filter_map(index).collect();
        graph.nodes.push(entry.node);
    }
    graph.backward = all
        .backward
        .iter()
        .filter(|&&id| seen.insert(id))
        .filter_map(index)
        .collect();
    (graph, ids)
}

impl Flattener<'_> {
    /// A block's result becomes a view of its graph's, and each of the `copies` of its inputs a view
    /// of the original.
    fn add(&mut self, view: SnapshotView<'_>, copies: &[(usize, usize)]) {
        // An address identifies a storage only while its graph exists.
        let mut storages = FxHashMap::default();
        for node in view.nodes {
            let first = storages.entry(node.storage).or_insert(node.tensor_id);
            *first = node.tensor_id.min(*first);
        }
        let is_link = |node: &Node| node.op == Operator::Recompute && node.bytes == 0;
        for node in view.nodes.iter().rev().filter(|node| !is_link(node)) {
            let block = self.blocks.get(&node.tensor_id).copied();
            let original = copies.iter().find(|(copy, _)| *copy == node.tensor_id);
            let viewed = (block.map(|block| block.output)).or(original.map(|&(_, id)| id));
            let op = match node.role {
                _ if viewed.is_some() => Operator::Permute,
                Role::Proxy => Operator::Constant,
                _ => node.op.clone(),
            };
            self.entries.push(Entry {
                tensor_id: node.tensor_id,
                node: candle_meter_record::Node {
                    op,
                    ..view.to_record(node, LayerId::UNOWNED)
                },
                inputs: match viewed {
                    Some(id) => vec![id],
                    None => view.inputs(node).map(|input| input.tensor_id).collect(),
                },
                storage: viewed.unwrap_or(storages[&node.storage]),
            });
            if node.role == Role::Differentiated {
                self.backward.push(node.tensor_id);
            }
            if let Some(block) = block {
                self.add(block.snapshot.view(), &block.inputs);
            }
        }
        self.backward.extend(copies.iter().map(|&(copy, _)| copy));
    }
}
