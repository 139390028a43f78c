//! Decides what fits under a cap, and finds the largest batch that does.

use candle_meter_record::{Memory, MemoryResizer, Stage};

use super::cap::Cap;
use super::front::{Choice, Front};

/// What a pass adds, divided by this, is left free for the buffers of matrix products.
const MARGIN: u64 = 32;
const MAX_BATCH: u64 = 1 << 24;

/// A cap, and what is taken from it whichever blocks are recomputed.
#[derive(Clone, Copy)]
pub struct Room {
    /// The cap in bytes.
    pub cap_bytes: u64,
    fixed_bytes: u64,
    /// `None` for a cap of 100% or more, which asks for no saving.
    reserve_bytes: Option<u64>,
}

impl Room {
    /// `fixed_bytes` are those of `memory`, or a newer measurement of them.
    pub fn new(cap: Cap, memory: &Memory, fixed_bytes: u64) -> Self {
        Self {
            cap_bytes: cap.bytes(fixed_bytes.saturating_add(memory.level(|_| false).peak_bytes)),
            fixed_bytes,
            reserve_bytes: (!matches!(cap, Cap::Percent(100.0..))).then_some(memory.reserve_bytes),
        }
    }

    /// The smallest cap that has room for a pass which adds `variable_bytes`.
    pub fn needed_bytes(self, variable_bytes: u64) -> u64 {
        let free_bytes =
            (self.reserve_bytes).map_or(0, |bytes| bytes.saturating_add(variable_bytes / MARGIN));
        (self.fixed_bytes.saturating_add(variable_bytes)).saturating_add(free_bytes)
    }

    /// The cheapest choice that fits.
    pub fn best(self, front: &Front) -> Option<&Choice> {
        (front.choices.iter())
            .rfind(|choice| self.needed_bytes(choice.variable_bytes) <= self.cap_bytes)
    }
}

/// The largest batch that fits at this sequence length, or 0 if none does.
pub fn largest_batch(
    memory: &MemoryResizer<'_>,
    sequence: Option<u64>,
    room: Room,
    recomputes: impl Fn(&Stage) -> bool,
) -> u64 {
    let (mut fitting, mut too_large) = (0, MAX_BATCH + 1);
    while too_large - fitting > 1 {
        let batch = u64::midpoint(fitting, too_large);
        let resized = memory.resize(Some(batch), sequence);
        let room = Room {
            fixed_bytes: resized.fixed_bytes(),
            ..room
        };
        if room.needed_bytes(resized.level(&recomputes).peak_bytes) <= room.cap_bytes {
            fitting = batch;
        } else {
            too_large = batch;
        }
    }
    fitting
}

/// Returns whether the blocks are wrapped in `Recompute`. If not, it names each after its layer, so
/// that a plan can choose it.
pub fn name_blocks(memory: &mut Memory) -> bool {
    let is_wrapped = memory.stages.iter().any(|stage| stage.name.is_some());
    for stage in memory.stages.iter_mut().filter(|_| !is_wrapped) {
        stage.name = stage.path.clone();
    }
    is_wrapped
}
