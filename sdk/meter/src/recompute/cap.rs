//! Keeps to a memory cap without a plan file. The first pass of each input size recomputes every
//! block and is measured. Later passes of that size keep as many blocks as there is room for.

use std::collections::BTreeSet;

use candle_core::Tensor;
use candle_meter_analysis::plan::{Cap, Front, Room};
use candle_meter_record::{Memory, Stage};

use super::name::BlockName;
use crate::capture;
use crate::graph::{GraphSnapshot, TensorOwners};
use crate::memory::gauge::allocated_bytes;
use crate::memory::{Blocks, HeldOutside, MemorySnapshot};
use crate::warning::Warning;

/// Beyond this many input sizes, the oldest is forgotten.
const MAX_PROFILES: usize = 256;

#[derive(Default)]
pub(super) struct CapPlanner {
    profiles: Vec<SizeProfile>,
    pass: Option<CurrentPass>,
}

/// Identifies a forward pass by its first block, and by the shapes of that block's inputs.
struct PassKey {
    block: String,
    serial: u64,
    dims: Vec<usize>,
}

/// The memory of a pass of one input size.
struct SizeProfile {
    key: PassKey,
    memory: Memory,
    front: Front,
}

struct CurrentPass {
    key: PassKey,
    /// The blocks that keep their activations. `None` if the pass is being measured.
    kept: Option<BTreeSet<String>>,
}

impl PassKey {
    /// Whether `other` starts with the same block, and is no larger in any dimension.
    fn covers(&self, other: &Self) -> bool {
        (self.serial, self.dims.len()) == (other.serial, other.dims.len())
            && (self.dims.iter().zip(&other.dims)).all(|(own, other)| own >= other)
    }
}

impl CapPlanner {
    pub(super) fn should_recompute(
        &mut self,
        cap: Cap,
        name: &BlockName,
        inputs: &[Tensor],
    ) -> bool {
        let block = name.key();
        // A pass that only evaluates has no backward pass to end it, so a repeat of its first block
        // does.
        let pass = self.pass.take().filter(|pass| pass.key.block != block);
        let pass = pass.unwrap_or_else(|| self.begin_pass(cap, name, inputs));
        let kept = &self.pass.insert(pass).kept;
        !kept.as_ref().is_some_and(|kept| kept.contains(block))
    }

    /// Whether the pass in progress is the first of its size.
    pub(super) fn is_measuring(&self) -> bool {
        self.pass.as_ref().is_some_and(|pass| pass.kept.is_none())
    }

    /// Measures a finished pass, if its input size is new.
    pub(super) fn end_pass(&mut self, loss: &Tensor, blocks: &Blocks) {
        let Some(CurrentPass { key, kept: None }) = self.pass.take() else {
            return;
        };
        let held = HeldOutside {
            optimizers: capture::optimizers().memory_to_allow(),
            ..HeldOutside::default()
        };
        let (graph, _) = GraphSnapshot::take(loss, &TensorOwners::default(), &[]);
        let mut memory = MemorySnapshot::new(graph.view(), loss.device(), blocks, held).account();
        memory.pass = None;
        if !(memory.stages.iter()).any(|stage| stage.name.as_ref() == Some(&key.block)) {
            return;
        }
        // Bytes stand in for time, which is noisy in one pass, and on a GPU would need a wait.
        let front = Front::new(&memory, |stage| stage.footprint.saved_bytes as f64);
        if self.profiles.len() == MAX_PROFILES {
            self.profiles.remove(0);
        }
        self.profiles.push(SizeProfile { key, memory, front });
    }

    fn begin_pass(&mut self, cap: Cap, name: &BlockName, inputs: &[Tensor]) -> CurrentPass {
        let key = PassKey {
            block: name.key().to_owned(),
            serial: name.serial(),
            dims: inputs.iter().flat_map(Tensor::dims).copied().collect(),
        };
        let covering = self.profiles.iter().filter(|known| known.key.covers(&key));
        let closest = covering.min_by_key(|profile| profile.front.smallest().variable_bytes);
        let Some(SizeProfile { memory, front, .. }) = closest else {
            return CurrentPass { key, kept: None };
        };

        // The allocated bytes are read again, as they may now include accumulated gradients.
        let is_other_stage = |stage: &&Stage| stage.name.as_ref() != Some(&key.block);
        let before = memory.stages.iter().take_while(is_other_stage);
        let in_this_pass: u64 = before.map(|stage| stage.footprint.saved_bytes).sum();
        let device = inputs.first().map(Tensor::device);
        let allocated = device.and_then(allocated_bytes).unwrap_or(0);
        let fixed_bytes = memory
            .fixed_bytes()
            .max(allocated.saturating_sub(in_this_pass));
        let room = Room::new(cap, memory, fixed_bytes);
        let choice = room.best(front);
        if choice.is_none() {
            let (cap_bytes, smallest_bytes) = (
                room.cap_bytes,
                room.needed_bytes(front.smallest().variable_bytes),
            );
            capture::warn(Warning::OverCap {
                cap_bytes,
                smallest_bytes,
            });
        }
        let recomputed = &choice.unwrap_or(front.smallest()).recomputed;
        let names = memory.stages.iter().filter_map(|stage| stage.name.clone());
        let kept = Some(names.filter(|name| !recomputed.contains(name)).collect());
        CurrentPass { key, kept }
    }
}
