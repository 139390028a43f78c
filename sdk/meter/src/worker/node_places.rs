//! Where and when each tensor of a detailed step was made, for the account of its memory.

use candle_meter_record::{Call, LayerId, Nanos, Part};
use rustc_hash::FxHashMap;

use super::instances::{Row, Slot};
use super::slices::{Content, Slice};
use super::step_graph::{StepGraph, StepNode};
use crate::capture::{Activity, Trace};

#[derive(Default)]
pub(super) struct NodePlaces {
    /// In the order of their tensor ids.
    nodes: Vec<Place>,
    /// One for each stored call.
    calls: Vec<PlacedCall>,
    /// The part of the step's time that is before its guard was made.
    pub(super) gap: Nanos,
}

struct PlacedCall {
    parent: usize,
    row: LayerId,
    /// Its name and its kind without their numbers, which its like siblings have too.
    like: [String; 2],
}

struct Place {
    tensor_id: usize,
    slot: usize,
    layer: LayerId,
    is_operator: bool,
    /// How many tensors its forward pass had made before it, if it was made in one.
    tensors_before: Option<u64>,
    /// When its forward and its backward pass ended, since the step began.
    ends: [Option<Nanos>; 2],
}

impl NodePlaces {
    pub(super) fn new(
        trace: &Trace,
        graph: &StepGraph<'_>,
        slot_of_node: &[usize],
        slots: &[Slot],
        rows: &[Row],
        calls: &[Call],
        slices: &[Slice],
    ) -> Self {
        let (mut pass_start, mut pass_starts) = (None, Vec::new());
        for mark in &trace.marks {
            match mark.activity {
                Activity::Forward(_) => pass_start = pass_start.or(mark.position.boundary()),
                Activity::Backward(_) => pass_start = None,
                _ => {}
            }
            pass_starts.push(pass_start);
        }
        let place = |(node, &slot): (&StepNode<'_>, &usize)| Place {
            tensor_id: node.tensor_id,
            slot,
            layer: calls[slot].layer,
            is_operator: !node.op.is_leaf(),
            tensors_before: (node.mark.and_then(|mark| pass_starts[mark]))
                .map(|start| trace.calls.count_tensors(start..node.tensor_id) as u64),
            ends: [None; 2],
        };
        let mut nodes: Vec<_> = graph.nodes.iter().zip(slot_of_node).map(place).collect();
        let is_before =
            |slice: &&Slice| !matches!(trace.marks[slice.mark].activity, Activity::Forward(_));
        let before = slices
            .iter()
            .take_while(is_before)
            .filter(|slice| slice.part != Part::Away);
        let gap = before.fold(Nanos::ZERO, |gap, slice| {
            gap + slice.time + slice.event_time
        });
        let mut time = Nanos::ZERO;
        for slice in slices.iter().skip_while(is_before) {
            time += slice.time + slice.event_time;
            if let Content::Node(node) = slice.content {
                nodes[node].ends[usize::from(slice.part == Part::Backward)] = Some(time);
            }
        }

        let mut open = Vec::new();
        let call = |(index, slot): (usize, &Slot)| {
            open.truncate(slot.depth.into());
            let (parent, row) = (
                open.last().copied().unwrap_or(0),
                &rows[slot.layer.0 as usize],
            );
            open.extend((index > 0).then_some(index));
            let stem = row.name.trim_end_matches(|c: char| c.is_ascii_digit());
            PlacedCall {
                parent,
                row: slot.layer,
                like: [stem, row.kind.trim_end_matches(char::is_numeric)].map(String::from),
            }
        };
        let calls = slots.iter().enumerate().map(call).collect();
        Self { nodes, calls, gap }
    }

    /// A tensor that the step's graphs lack is taken to be in the layer of the next one.
    pub(super) fn layer(&self, tensor_id: usize) -> LayerId {
        let next = self
            .nodes
            .partition_point(|node| node.tensor_id < tensor_id);
        self.nodes
            .get(next)
            .map_or(LayerId::UNOWNED, |node| node.layer)
    }

    pub(super) fn end(&self, tensor_id: usize, is_backward: bool) -> Option<Nanos> {
        self.find(tensor_id)?.ends[usize::from(is_backward)]
    }

    pub(super) fn tensors_before(&self, tensor_id: usize) -> Option<u64> {
        self.find(tensor_id)?.tensors_before
    }

    fn find(&self, tensor_id: usize) -> Option<&Place> {
        let index = self
            .nodes
            .binary_search_by_key(&tensor_id, |node| node.tensor_id);
        self.nodes.get(index.ok()?)
    }

    /// Returns a function from a tensor of one pass to its *block*, as a slot and a row. Blocks are
    /// the outermost calls that have a like sibling, or else all the outermost calls.
    pub(super) fn blocks(
        &self,
        tensor_ids: &[usize],
    ) -> impl Fn(usize) -> Option<(usize, LayerId)> + use<> {
        let operators = tensor_ids
            .iter()
            .filter_map(|&id| self.find(id))
            .filter(|node| node.is_operator);
        let mut is_used = vec![false; self.calls.len()];
        operators.clone().for_each(|node| is_used[node.slot] = true);
        let mut counts = FxHashMap::<_, usize>::default();
        for (slot, PlacedCall { parent, like, .. }) in self.calls.iter().enumerate().skip(1).rev() {
            is_used[*parent] |= is_used[slot];
            *counts.entry((parent, like)).or_default() += usize::from(is_used[slot]);
        }
        let any_repeat = counts.values().any(|&count| count > 1);
        let mut blocks = vec![None];
        for (slot, PlacedCall { parent, row, like }) in self.calls.iter().enumerate().skip(1) {
            let is_block = !any_repeat || counts[&(parent, like)] > 1;
            blocks.push(blocks[*parent].or(is_block.then_some((slot, *row))));
        }

        let operators: Vec<_> = operators
            .map(|node| (node.tensor_id, blocks[node.slot]))
            .collect();
        // A constant is in a block only if it was made between two of its operators.
        move |id| {
            let next = operators.partition_point(|&(operator, _)| operator < id);
            let &(next_id, block) = operators.get(next)?;
            block.filter(|_| {
                next_id == id || operators[..next].last().is_some_and(|last| last.1 == block)
            })
        }
    }
}
