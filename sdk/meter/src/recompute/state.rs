//! Finds the blocks that change state when they run, which a second run would change again.
//!
//! candle keeps such state in variables, and does not tell when one is set. So the variables that
//! the meter or an optimizer was given are compared around each call, and candle-nn's batch norm is
//! also known by its graph.

use std::cell::RefCell;
use std::fmt::{self, Debug};
use std::sync::{Arc, Weak};

use candle_core::op::{BinaryOp, Op};
use candle_core::{DeviceLocation, Result, Tensor, Var};
use candle_nn::VarMap;
use rustc_hash::FxHashMap;

use super::fingerprint::checksum;
use super::reproduction::are_equal;
use crate::capture::{operator, ordinal, variables};

thread_local! {
    /// By thread, as another thread's variables may change at any time.
    static REGISTRY: RefCell<Registry> = RefCell::default();
}

#[derive(Default)]
struct Registry {
    sources: Vec<Weak<Source>>,
    /// For each variable that is a weight, the serial of the block that uses it, if one does. Other
    /// blocks need not watch it.
    owners: FxHashMap<usize, Option<u64>>,
    /// Whether the weights outside blocks are yet to be learnt from a backward pass.
    has_new_blocks: bool,
}

enum Source {
    Variables(Vec<Var>),
    Maps(Vec<VarMap>),
}

/// Has this thread's blocks watch some variables, for as long as it is kept.
pub(crate) struct Watched {
    source: Arc<Source>,
}

impl Watched {
    pub(crate) fn variables(variables: &[Var]) -> Self {
        Self::new(Source::Variables(variables.to_vec()))
    }

    pub(crate) fn maps(maps: &[VarMap]) -> Self {
        Self::new(Source::Maps(maps.to_vec()))
    }

    fn new(source: Source) -> Self {
        let watched = Self {
            source: Arc::new(source),
        };
        watched.on_this_thread();
        watched
    }

    /// The loop may run on another thread than the one that set it up.
    pub(crate) fn on_this_thread(&self) {
        let _ = REGISTRY.try_with(|registry| {
            let Registry {
                sources, owners, ..
            } = &mut *registry.borrow_mut();
            if !(sources.iter()).any(|known| known.as_ptr() == Arc::as_ptr(&self.source)) {
                sources.retain(|source| source.strong_count() > 0);
                sources.push(Arc::downgrade(&self.source));
                owners.clear();
            }
        });
    }
}

impl Debug for Watched {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Watched").finish_non_exhaustive()
    }
}

impl Source {
    fn for_each(&self, mut visit: impl FnMut(&Var)) {
        match self {
            Self::Variables(variables) => variables.iter().for_each(visit),
            // Another thread holds the lock for as long as it takes to save a checkpoint.
            Self::Maps(maps) => (maps.iter())
                .filter_map(|map| map.data().try_lock().ok())
                .for_each(|variables| variables.values().for_each(&mut visit)),
        }
    }
}

/// Spares the blocks from watching the weights outside them all, such as a large embedding table.
pub(crate) fn learn_weights(loss: &Tensor) {
    REGISTRY.with_borrow_mut(|registry| {
        if std::mem::take(&mut registry.has_new_blocks) {
            for weight in variables(loss) {
                registry.owners.entry(ordinal(weight)).or_default();
            }
        }
    });
}

/// Checksums of each variable that a block might change, from before its call.
pub(super) struct Snapshot {
    block: u64,
    variables: FxHashMap<usize, Var>,
    checksums: Vec<Tensor>,
}

impl Snapshot {
    /// In its first call a block may prove to use any variable.
    pub(super) fn take(block: u64, is_first_call: bool) -> Result<Self> {
        let mut variables = FxHashMap::default();
        REGISTRY.with_borrow_mut(|registry| {
            registry.has_new_blocks |= is_first_call;
            for source in registry.sources.iter().filter_map(Weak::upgrade) {
                source.for_each(|variable| {
                    let number = ordinal(variable);
                    let owner = registry.owners.get(&number);
                    if is_first_call || owner.is_none_or(|&owner| owner == Some(block)) {
                        variables.insert(number, variable.clone());
                    }
                });
            }
        });
        let checksums = checksums_by_device(variables.values())?;
        Ok(Self {
            block,
            variables,
            checksums,
        })
    }

    /// Whether the call that made these `nodes` changed any state. This waits for the device.
    pub(super) fn has_changed(self, nodes: &[&Tensor]) -> Result<bool> {
        if nodes.iter().any(|node| ends_a_batch_norm(node).is_some()) {
            return Ok(true);
        }
        let now = checksums_by_device(self.variables.values())?;
        for (before, after) in self.checksums.iter().zip(&now) {
            if !are_equal(before, after)? {
                return Ok(true);
            }
        }
        let numbers = nodes.iter().map(|node| ordinal(node));
        let weights = numbers.filter(|number| self.variables.contains_key(number));
        REGISTRY.with_borrow_mut(|registry| {
            (registry.owners).extend(weights.map(|number| (number, Some(self.block))));
        });
        Ok(false)
    }
}

fn checksums_by_device<'a>(variables: impl Iterator<Item = &'a Var>) -> Result<Vec<Tensor>> {
    let mut checksums = FxHashMap::<DeviceLocation, Vec<Tensor>>::default();
    for variable in variables.filter(|variable| variable.elem_count() > 0) {
        let on_device = checksums.entry(variable.device().location()).or_default();
        on_device.extend(checksum(variable, false)?);
    }
    checksums.values().map(|all| Tensor::cat(all, 0)).collect()
}

/// In training, `BatchNorm` works on one row for each channel, and ends by scaling those rows and
/// transposing them back. In evaluation it transposes nothing.
fn ends_a_batch_norm(node: &Tensor) -> Option<()> {
    let Op::Transpose(rows, 0, 1) = operator(node)? else {
        return None;
    };
    let mut rows = rows;
    while let Some(Op::Reshape(input) | Op::ToDType(input)) = operator(rows) {
        rows = input;
    }
    let is_one_for_each_row = |factor: &Tensor| matches!(factor.stride(), [_, 0]);
    match operator(rows)? {
        Op::Binary(_, deviation, BinaryOp::Div) => is_one_for_each_row(deviation),
        Op::Binary(scaled, bias, BinaryOp::Add) if is_one_for_each_row(bias) => matches!(
            operator(scaled)?,
            Op::Binary(_, weight, BinaryOp::Mul) if is_one_for_each_row(weight)
        ),
        _ => false,
    }
    .then_some(())
}
