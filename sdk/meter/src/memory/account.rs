//! Takes what the account of a pass needs from its tensors, and then draws it up without them.

use std::ops::Range;
use std::sync::{Arc, Weak};

use candle_core::Device;
use candle_meter_record::{Backend, Memory, Pass, Stage, VariableSizes};
use rustc_hash::FxHashMap;

use super::flatten::{BlockGraph, flatten};
use crate::graph::{CallId, SnapshotView};

/// The most heap that the meter takes for each node of a detailed step. Its worker may be busy with
/// one step at the peak of the next.
const METER_BYTES_PER_NODE: u64 = 3 << 10;

/// The `Recompute` blocks that a thread has called since its last backward pass.
#[derive(Default)]
pub(crate) struct Blocks {
    /// The outermost, in order.
    pub(crate) calls: Vec<BlockCall>,
    /// The graphs of any that were recomputed, each with the id of the node that stands for it. That
    /// node owns the graph.
    pub(crate) graphs: Vec<(usize, Weak<BlockGraph>)>,
}

pub(crate) struct BlockCall {
    /// `None` if no plan decides whether it is recomputed.
    pub(crate) name: Option<String>,
    /// The ids of the tensors that it created.
    pub(crate) tensor_ids: Range<usize>,
    pub(crate) call: CallId,
    pub(crate) is_recomputed: bool,
    pub(crate) drawn_bytes: u64,
}

/// What is known of the memory outside a pass's graph.
#[derive(Default)]
pub(crate) struct HeldOutside {
    /// All that was allocated when the backward pass began, the graph included.
    pub(crate) allocated_bytes: Option<u64>,
    /// The size of the variables in the meter's maps.
    pub(crate) mapped_bytes: u64,
    pub(crate) optimizers: OptimizerMemory,
    /// Whether the step has had a pass before.
    pub(crate) is_accumulating: bool,
}

/// The memory of a thread's optimizers.
#[derive(Clone, Copy, Default)]
pub(crate) struct OptimizerMemory {
    /// `None` unless the types and the variables of all are known.
    pub(crate) state_bytes: Option<u64>,
    /// How many tensors one keeps for each variable at most, if all their types are known.
    pub(crate) state_tensors: Option<u64>,
    /// The most tensors of a variable's size that an update has at once.
    pub(crate) update_tensors: u64,
    /// Their variables, if all are known.
    pub(crate) variables: Option<VariableSizes>,
}

/// One pass as plain data.
pub(crate) struct MemorySnapshot {
    pub(crate) pass: Pass,
    /// The tensor id of each of its nodes.
    pub(crate) tensor_ids: Vec<usize>,
    pub(crate) stages: Vec<Stage>,
    /// The layer call of each stage that is a `Recompute` block.
    pub(crate) calls: Vec<Option<CallId>>,
    held: HeldOutside,
}

impl MemorySnapshot {
    pub(crate) fn new(
        loss: SnapshotView<'_>,
        device: &Device,
        blocks: &Blocks,
        held: HeldOutside,
    ) -> Self {
        let alive =
            (blocks.graphs.iter()).filter_map(|(node, graph)| Some((*node, graph.upgrade()?)));
        let alive: Vec<_> = alive.collect();
        let by_node: FxHashMap<_, _> = alive
            .iter()
            .map(|(node, graph)| (*node, &**graph))
            .collect();
        let (graph, tensor_ids) = flatten(loss, &by_node);
        let backend = match device.is_cpu() {
            true => Backend::Cpu(candle_core::utils::get_num_threads()),
            false => Backend::Gpu,
        };
        let mut taken = Self {
            pass: Pass {
                graph,
                stages: Vec::new(),
                backend,
            },
            tensor_ids,
            stages: Vec::new(),
            calls: Vec::new(),
            held,
        };

        let calls = &blocks.calls;
        let block_of = |id: usize| {
            let next = calls.partition_point(|block| block.tensor_ids.end <= id);
            calls.get(next)?.tensor_ids.contains(&id).then_some(next)
        };
        for block in taken.divide(block_of) {
            let block = block.map(|block| &calls[block]);
            taken.calls.push(block.map(|block| block.call));
            taken
                .stages
                .push(block.map_or_else(Stage::default, |block| Stage {
                    name: block.name.clone(),
                    recomputed: block.is_recomputed,
                    drawn_bytes: block.drawn_bytes,
                    ..Stage::default()
                }));
        }
        taken
    }

    /// Starts a new stage wherever the block of a tensor id changes. Returns each stage's block.
    pub(crate) fn divide<B: PartialEq>(
        &mut self,
        block_of: impl Fn(usize) -> Option<B>,
    ) -> Vec<Option<B>> {
        let mut blocks = Vec::new();
        let stage_of = |&id: &usize| {
            let block = block_of(id);
            if blocks.last() != Some(&block) {
                blocks.push(block);
            }
            blocks.len() as u32 - 1
        };
        self.pass.stages = self.tensor_ids.iter().map(stage_of).collect();
        blocks
    }

    /// Walks the graph, and finds what else was held.
    pub(crate) fn account(mut self) -> Memory {
        let (pass, held) = (&self.pass, self.held);
        pass.measure(&mut self.stages);
        let gradient_bytes = pass.variable_bytes().sum();
        let frozen = pass
            .graph
            .retained()
            .into_iter()
            .map(|node| node.frozen_bytes as u64);
        let optimized =
            (held.optimizers.variables).unwrap_or_else(|| pass.variable_bytes().collect());
        let mut memory = Memory {
            parameter_bytes: held.mapped_bytes.max(gradient_bytes),
            frozen_bytes: frozen.sum(),
            gradient_bytes,
            optimizer_bytes: held.optimizers.state_bytes,
            optimizer_is_counted: held.optimizers.state_bytes.is_some(),
            update_bytes: held.optimizers.update_tensors * optimized.largest_bytes,
            optimized,
            reserve_bytes: u64::from(pass.backend != Backend::Gpu)
                * METER_BYTES_PER_NODE
                * pass.graph.nodes.len() as u64,
            stages: self.stages,
            pass: Some(Arc::new(self.pass)),
            ..Memory::default()
        };
        let known_bytes =
            memory.held_bytes() + memory.level(|stage| stage.recomputed).retained_bytes;
        let mut rest = held
            .allocated_bytes
            .map(|all| all.saturating_sub(known_bytes));
        // A wrapped optimizer is taken to hold every variable in the graph, as far as there is room.
        if let (None, Some(tensors)) = (memory.optimizer_bytes, held.optimizers.state_tensors) {
            let state_bytes = (tensors * gradient_bytes).min(rest.unwrap_or(u64::MAX));
            memory.optimizer_bytes = Some(state_bytes);
            rest = rest.map(|rest| rest - state_bytes);
        }
        if held.is_accumulating {
            memory.accumulated_bytes = gradient_bytes.min(rest.unwrap_or(u64::MAX));
        }
        memory.other_bytes = rest.map(|rest| rest - memory.accumulated_bytes);
        memory
    }
}
