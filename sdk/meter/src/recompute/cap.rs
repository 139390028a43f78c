//! Keeps to a cap with no plan: a pass of a new size recomputes everything and is counted, and later
//! ones keep as much as there is room for.

use std::cell::RefCell;
use std::collections::BTreeSet;

use candle_core::Tensor;
use candle_meter_analysis::plan::{Cap, Front};
use candle_meter_record::Memory;

use super::name::Name;
use super::{Entry, account, warn};
use crate::capture::Gradients;
use crate::gauge::held_bytes;
use crate::warning::Warning;

/// The oldest size is forgotten beyond so many.
const MAX_SIZES: usize = 256;

thread_local! {
    static GOVERNOR: RefCell<Governor> = RefCell::default();
}

#[derive(Default)]
struct Governor {
    sizes: Vec<Size>,
    pass: Option<Pass>,
    has_warned: bool,
}

/// A forward pass is known by its first block, and by the shapes that go into that.
#[derive(Clone)]
struct Start {
    block: String,
    serial: u64,
    dims: Vec<usize>,
}

struct Size {
    start: Start,
    memory: Memory,
    front: Front,
}

struct Pass {
    start: Start,
    /// `None` while it is being counted.
    kept: Option<BTreeSet<String>>,
}

pub(super) fn recomputes(cap: Cap, name: &Name, inputs: &[Tensor]) -> bool {
    let block = name.key();
    GOVERNOR.with_borrow_mut(|governor| {
        // A pass that only evaluates ends with no notice, so its first block starts the next.
        let pass = governor
            .pass
            .take()
            .filter(|pass| pass.start.block != block);
        let pass = pass.unwrap_or_else(|| governor.begin(cap, name, inputs));
        !governor
            .pass
            .insert(pass)
            .kept
            .as_ref()
            .is_some_and(|kept| kept.contains(block))
    })
}

/// Counts a finished pass, if it is of a new size.
pub(crate) fn learn_size(loss: &Tensor, gradients: Gradients<'_>, entries: &[Entry]) {
    let _ = GOVERNOR.try_with(|governor| {
        let mut governor = governor.borrow_mut();
        let Some(Pass { start, kept: None }) = governor.pass.take() else {
            return;
        };
        let (memory, _) = account(loss, gradients, entries, (None, 0));
        if !memory
            .stages
            .iter()
            .any(|stage| stage.name.as_ref() == Some(&start.block))
        {
            return;
        }
        // Bytes stand in for time, which is noisy in one pass, and on a GPU would need a wait.
        let front = Front::new(&memory, |stage| stage.footprint.saved_bytes as f64);
        if governor.sizes.len() == MAX_SIZES {
            governor.sizes.remove(0);
        }
        governor.sizes.push(Size {
            start,
            memory,
            front,
        });
    });
}

impl Start {
    fn covers(&self, other: &Self) -> bool {
        (self.serial, self.dims.len()) == (other.serial, other.dims.len())
            && self
                .dims
                .iter()
                .zip(&other.dims)
                .all(|(own, other)| own >= other)
    }
}

impl Governor {
    fn begin(&mut self, cap: Cap, name: &Name, inputs: &[Tensor]) -> Pass {
        let block = name.key();
        let start = Start {
            block: block.to_owned(),
            serial: name.serial(),
            dims: inputs.iter().flat_map(Tensor::dims).copied().collect(),
        };
        let covering = self.sizes.iter().filter(|size| size.start.covers(&start));
        let Some(Size { memory, front, .. }) =
            covering.min_by_key(|it| it.front.smallest().variable_bytes)
        else {
            return Pass { start, kept: None };
        };

        // What is held is measured anew, as it may now include accumulated gradients.
        let before = memory
            .stages
            .iter()
            .take_while(|stage| stage.name.as_deref() != Some(block));
        let in_this_pass: u64 = before.map(|stage| stage.footprint.saved_bytes).sum();
        let held = inputs
            .first()
            .and_then(|input| held_bytes(input.device()))
            .unwrap_or(0);
        let fixed = memory
            .fixed_bytes()
            .max(held.saturating_sub(in_this_pass) + memory.gradient_bytes);
        let cap_bytes = cap.bytes(fixed + memory.level(|_| false).peak_bytes);
        let choice = cap_bytes
            .checked_sub(fixed)
            .and_then(|room| front.within(room));
        if choice.is_none() && !std::mem::replace(&mut self.has_warned, true) {
            let smallest_bytes = fixed + front.smallest().variable_bytes;
            warn(Warning::OverCap {
                cap_bytes,
                smallest_bytes,
            });
        }
        let recomputed = &choice.unwrap_or(front.smallest()).recomputed;
        let names = memory.stages.iter().filter_map(|stage| stage.name.clone());
        let kept = Some(names.filter(|name| !recomputed.contains(name)).collect());
        Pass { start, kept }
    }
}
