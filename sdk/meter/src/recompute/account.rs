//! Counts the memory of a pass, block by block, from its graph and its gradients.

use std::cell::RefCell;
use std::ops::Range;

use candle_core::Tensor;
use candle_meter_record::{Footprint, Memory, Stage};
use rustc_hash::FxHashSet;

use super::block::InnerGraph;
use super::draws::drawn_bytes;
use crate::capture::{self, CallId, Gradients, Roster, bytes, ordinal, storage_address};

/// Calls that no backward pass has come for, as in evaluation, are forgotten beyond this many.
const MAX_ENTRIES: usize = 10_000;
/// A constant's gradient that is in a graph keeps the zeros, the product and the gradient it is from.
const TRACKED_LEFTOVERS: u64 = 4;
/// `SGD` has so many tensors of a variable's size at once, and `AdamW` so many.
const UPDATE_TENSORS: [u64; 2] = [2, 15];

thread_local! {
    static ENTRIES: RefCell<Vec<Entry>> = const { RefCell::new(Vec::new()) };
}

/// One call of an outermost block.
pub(crate) struct Entry {
    /// `None` if no plan decides on it.
    name: Option<String>,
    /// The numbers of the tensors that it made.
    made: Range<usize>,
    pub(crate) call: CallId,
    /// Unknown for a layer that is in no `Recompute`.
    output_bytes: Option<u64>,
    inner: Option<InnerGraph>,
    drawn_before: u64,
}

impl Entry {
    pub(super) fn begin() -> Option<Self> {
        let call = capture::with_active_lane(|lane| Some(lane.trace_mut().place()?.call));
        let first = capture::next_ordinal()?;
        Some(Self {
            drawn_before: drawn_bytes(),
            ..Self::of_layer(call.unwrap_or_default(), first..first)
        })
    }

    /// `name` is the block's, if a plan decides on it.
    pub(super) fn end(mut self, name: Option<&str>, output: &Tensor, inner: Option<InnerGraph>) {
        self.name = name.map(String::from);
        self.made.end = capture::next_ordinal().unwrap_or(self.made.start);
        self.output_bytes = Some(bytes(output) + drawn_bytes().wrapping_sub(self.drawn_before));
        self.inner = inner;
        ENTRIES.with_borrow_mut(|entries| {
            if entries.len() >= MAX_ENTRIES {
                entries.drain(..MAX_ENTRIES / 2);
            }
            entries.push(self);
        });
    }

    /// A layer that could be put in a `Recompute`.
    pub(crate) fn of_layer(call: CallId, made: Range<usize>) -> Self {
        Self {
            name: None,
            made,
            call,
            output_bytes: None,
            inner: None,
            drawn_before: 0,
        }
    }

    pub(crate) fn is_recomputed(&self) -> bool {
        self.inner.as_ref().is_some_and(|inner| inner.is_dropped)
    }

    pub(crate) fn take_all() -> Vec<Self> {
        ENTRIES.try_with(RefCell::take).unwrap_or_default()
    }
}

/// A stage's share of a graph.
#[derive(Clone, Copy, Default)]
struct Part {
    footprint: Footprint,
    /// The number and the size of its newest result.
    newest: Option<(usize, u64)>,
}

/// Returns each stage with the call of its block. `held_bytes` is what was in use before the pass,
/// and `mapped_bytes` the size of the variables that are known of.
pub(crate) fn account(
    loss: &Tensor,
    gradients: Gradients<'_>,
    entries: &[Entry],
    (held_bytes, mapped_bytes): (Option<u64>, u64),
) -> (Memory, Vec<CallId>) {
    // Block n is the stage 2n + 1, and those on either side are for the work between blocks.
    let stage_of = |ordinal: usize| {
        let next = entries.partition_point(|entry| entry.made.end <= ordinal);
        2 * next
            + usize::from(
                entries
                    .get(next)
                    .is_some_and(|it| it.made.contains(&ordinal)),
            )
    };
    let (nodes, mut parts) = (
        loss.sorted_nodes(),
        vec![Part::default(); 2 * entries.len() + 1],
    );
    divide(&nodes, gradients, &[], &mut parts, stage_of);

    let stages = parts.iter().enumerate().filter_map(|(index, part)| {
        let (_, result_bytes) = part
            .newest
            .or((part.footprint.saved_bytes > 0).then_some((0, 0)))?;
        let entry = entries.get(index / 2).filter(|_| index % 2 == 1);
        let inner = entry.and_then(|entry| entry.inner.as_ref()?.footprint.get().copied());
        let stage = Stage {
            name: entry.and_then(|entry| entry.name.clone()),
            path: None,
            recomputed: inner.is_some() && entry.is_some_and(Entry::is_recomputed),
            output_bytes: entry
                .and_then(|entry| entry.output_bytes)
                .unwrap_or(result_bytes),
            footprint: inner.unwrap_or(part.footprint),
        };
        Some((stage, entry.map_or(CallId::UNOWNED, |entry| entry.call)))
    });
    let (stages, calls) = stages.unzip();

    let variables = || {
        nodes
            .iter()
            .filter(|node| node.is_variable())
            .map(|node| bytes(node))
    };
    let (gradient_bytes, moments) = (variables().sum(), Roster::moments());
    let (parameter_bytes, optimizer_bytes) = (
        mapped_bytes.max(gradient_bytes),
        moments.map(|it| it * gradient_bytes),
    );
    let memory = Memory {
        parameter_bytes,
        gradient_bytes,
        optimizer_bytes,
        // A program with an allocator of its own seems to hold less than its parameters.
        other_bytes: held_bytes
            .and_then(|held| held.checked_sub(parameter_bytes + optimizer_bytes.unwrap_or(0))),
        update_bytes: variables().max().unwrap_or(0)
            * UPDATE_TENSORS[usize::from(moments != Some(0))],
        samples: None,
        stages,
    };
    (memory, calls)
}

/// Of a block's own graph, in which some variables only stand in for its inputs.
pub(super) fn footprint(
    output: &Tensor,
    gradients: Gradients<'_>,
    stand_ins: &[usize],
) -> Footprint {
    let mut whole = [Part::default()];
    divide(
        &output.sorted_nodes(),
        gradients,
        stand_ins,
        &mut whole,
        |_| 0,
    );
    whole[0].footprint
}

fn divide(
    nodes: &[&Tensor],
    gradients: Gradients<'_>,
    stand_ins: &[usize],
    parts: &mut [Part],
    stage_of: impl Fn(usize) -> usize,
) {
    let variables = || nodes.iter().copied().filter(|node| node.is_variable());
    let parameters = variables().filter(|it| !stand_ins.contains(&ordinal(it)));
    let parameters: FxHashSet<_> = parameters.map(storage_address).collect();
    let mut counted: FxHashSet<_> = variables().map(storage_address).collect();
    for node in nodes.iter().rev().filter(|node| !node.is_variable()) {
        let (storage, bytes) = (storage_address(node), bytes(node));
        let Part { footprint, newest } = &mut parts[stage_of(ordinal(node))];
        *newest = (*newest).max(Some((ordinal(node), bytes)));
        footprint.saved_bytes += if counted.insert(storage) { bytes } else { 0 };
        // A weight that is broadcast over the batch gets a gradient of that whole size.
        let largest = match parameters.contains(&storage) && !node.stride().contains(&0) {
            true => &mut footprint.largest_parameter_bytes,
            false => &mut footprint.largest_bytes,
        };
        *largest = bytes.max(*largest);
    }

    let mut leftovers = gradients.list();
    for variable in variables() {
        leftovers.remove(&ordinal(variable));
    }
    for (constant, gradient) in leftovers {
        let footprint = &mut parts[stage_of(constant)].footprint;
        footprint.saved_bytes += gradient.bytes;
        footprint.leftover_bytes += match gradient.is_tracked {
            true => TRACKED_LEFTOVERS * gradient.bytes,
            false => gradient.bytes,
        };
    }
}
