//! Works out the memory of a backward pass, block by block, from its graph and its gradients.

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use candle_core::Tensor;
use candle_meter_record::{Footprint, Memory, Stage};
use rustc_hash::FxHashSet;

use crate::graph::{CallId, GradientSource, bytes, storage_address, tensor_id};

/// A constant's gradient that is itself in a graph keeps this many tensors of its size alive: also
/// the zeros it was added to, the product, and the gradient it came from.
const TRACKED_LEFTOVERS: u64 = 4;
/// How many tensors of a variable's size `SGD` has at once during its update.
const SGD_UPDATE_TENSORS: u64 = 2;
/// How many tensors of a variable's size `AdamW` has at once during its update.
const ADAMW_UPDATE_TENSORS: u64 = 15;

/// One call of an outermost `Recompute` block, or of a layer that could be put in one.
pub(crate) struct BlockCall {
    /// `None` if no plan decides whether it is recomputed.
    pub(crate) name: Option<String>,
    /// The ids of the tensors that it created.
    tensor_ids: Range<usize>,
    call: CallId,
    /// Unknown for a layer that is in no `Recompute`.
    pub(crate) output_bytes: Option<u64>,
    pub(crate) inner: Option<InnerGraph>,
}

/// The graph that a block has of its own, apart from the loss's.
pub(crate) struct InnerGraph {
    /// Known after the block's backward pass.
    pub(crate) footprint: Arc<OnceLock<Footprint>>,
    pub(crate) is_dropped: bool,
    pub(crate) node_count: usize,
}

impl BlockCall {
    pub(crate) fn new(call: CallId, tensor_ids: Range<usize>) -> Self {
        Self {
            name: None,
            tensor_ids,
            call,
            output_bytes: None,
            inner: None,
        }
    }

    pub(super) fn is_recomputed(&self) -> bool {
        self.inner.as_ref().is_some_and(|inner| inner.is_dropped)
    }
}

/// What is known of the memory outside a pass's graph.
#[derive(Default)]
pub(crate) struct Baseline {
    /// What was allocated before the pass.
    pub(crate) allocated_bytes: Option<u64>,
    /// The size of the variables in the meter's maps.
    pub(crate) mapped_bytes: u64,
    /// How many tensors the optimizer keeps for each variable.
    pub(crate) optimizer_moments: Option<u64>,
}

/// The memory breakdown of one backward pass.
pub(crate) struct MemorySnapshot {
    pub(crate) memory: Memory,
    /// The layer call of each of `memory.stages`.
    pub(crate) calls: Vec<CallId>,
}

/// One stage's share of a graph.
#[derive(Clone, Copy, Default)]
struct StageShare {
    footprint: Footprint,
    /// The id and the size of its newest tensor.
    newest: Option<(usize, u64)>,
}

impl MemorySnapshot {
    pub(crate) fn new(
        loss: &Tensor,
        gradients: GradientSource<'_>,
        blocks: &[BlockCall],
        baseline: Baseline,
    ) -> Self {
        // Block n is stage 2n + 1. The even stages are the work between blocks.
        let stage_of = |id: usize| {
            let next = blocks.partition_point(|block| block.tensor_ids.end <= id);
            let is_inside = (blocks.get(next)).is_some_and(|block| block.tensor_ids.contains(&id));
            2 * next + usize::from(is_inside)
        };
        let nodes = loss.sorted_nodes();
        let mut shares = vec![StageShare::default(); 2 * blocks.len() + 1];
        divide(&nodes, gradients, &[], &mut shares, stage_of);

        let stages = shares.iter().enumerate().filter_map(|(index, share)| {
            let saves_memory = share.footprint.saved_bytes > 0;
            let (_, result_bytes) = share.newest.or(saves_memory.then_some((0, 0)))?;
            let block = blocks.get(index / 2).filter(|_| index % 2 == 1);
            let inner = block.and_then(|block| block.inner.as_ref()?.footprint.get().copied());
            let output_bytes = block.and_then(|block| block.output_bytes);
            let stage = Stage {
                name: block.and_then(|block| block.name.clone()),
                path: None,
                recomputed: inner.is_some() && block.is_some_and(BlockCall::is_recomputed),
                output_bytes: output_bytes.unwrap_or(result_bytes),
                footprint: inner.unwrap_or(share.footprint),
            };
            Some((stage, block.map_or(CallId::UNOWNED, |block| block.call)))
        });
        let (stages, calls) = stages.unzip();

        let variables = nodes.iter().filter(|node| node.is_variable());
        let variable_bytes = variables.map(|node| bytes(node));
        let (gradient_bytes, moments) = (variable_bytes.clone().sum(), baseline.optimizer_moments);
        let parameter_bytes = baseline.mapped_bytes.max(gradient_bytes);
        let optimizer_bytes = moments.map(|moments| moments * gradient_bytes);
        let known_bytes = parameter_bytes + optimizer_bytes.unwrap_or(0);
        let update_tensors = match moments {
            Some(0) => SGD_UPDATE_TENSORS,
            _ => ADAMW_UPDATE_TENSORS,
        };
        let memory = Memory {
            parameter_bytes,
            gradient_bytes,
            optimizer_bytes,
            // A program with an allocator of its own seems to hold less than its parameters.
            other_bytes: (baseline.allocated_bytes).and_then(|all| all.checked_sub(known_bytes)),
            update_bytes: variable_bytes.max().unwrap_or(0) * update_tensors,
            samples: None,
            stages,
        };
        Self { memory, calls }
    }
}

/// The footprint of a block's own graph. `proxies` are the ids of the copies of its inputs.
pub(crate) fn block_footprint(
    output: &Tensor,
    gradients: GradientSource<'_>,
    proxies: &[usize],
) -> Footprint {
    let (nodes, mut whole) = (output.sorted_nodes(), [StageShare::default()]);
    divide(&nodes, gradients, proxies, &mut whole, |_| 0);
    whole[0].footprint
}

/// Adds each node, and each gradient of a constant, to the share of its stage.
fn divide(
    nodes: &[&Tensor],
    gradients: GradientSource<'_>,
    proxies: &[usize],
    shares: &mut [StageShare],
    stage_of: impl Fn(usize) -> usize,
) {
    let variables = || nodes.iter().copied().filter(|node| node.is_variable());
    let parameters = variables().filter(|variable| !proxies.contains(&tensor_id(variable)));
    let parameters: FxHashSet<_> = parameters.map(storage_address).collect();
    let mut counted: FxHashSet<_> = variables().map(storage_address).collect();
    for node in nodes.iter().rev().filter(|node| !node.is_variable()) {
        let (storage, bytes) = (storage_address(node), bytes(node));
        let StageShare { footprint, newest } = &mut shares[stage_of(tensor_id(node))];
        *newest = (*newest).max(Some((tensor_id(node), bytes)));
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
        leftovers.remove(&tensor_id(variable));
    }
    for (constant, gradient) in leftovers {
        let footprint = &mut shares[stage_of(constant)].footprint;
        footprint.saved_bytes += gradient.bytes;
        footprint.leftover_bytes += match gradient.is_tracked {
            true => TRACKED_LEFTOVERS * gradient.bytes,
            false => gradient.bytes,
        };
    }
}
