//! Detects blocks that change state when they run, which a second run would change again.
//!
//! candle keeps such state in variables, and does not report when one is set. So checksums of the
//! [known variables](super::registry) are compared around each call, and candle-nn's batch norm is
//! also recognised by its graph.

use std::fmt::{self, Debug};
use std::sync::Arc;

use candle_core::op::{BinaryOp, Op};
use candle_core::{DeviceLocation, Result, Tensor, Var};
use candle_nn::VarMap;
use rustc_hash::FxHashMap;

use super::compare::are_equal;
use super::fingerprint::checksum;
use super::local::STATE;
use super::registry::VariableSource;
use crate::graph::{operator, tensor_id};

/// Has this thread's blocks check some variables for changes, for as long as it is kept.
#[derive(Clone)]
pub(crate) struct WatchGuard(Arc<VariableSource>);

impl WatchGuard {
    pub(crate) fn variables(variables: &[Var]) -> Self {
        Self::new(VariableSource::Variables(variables.to_vec()))
    }

    pub(crate) fn maps(maps: &[VarMap]) -> Self {
        Self::new(VariableSource::Maps(maps.to_vec()))
    }

    fn new(source: VariableSource) -> Self {
        let guard = Self(Arc::new(source));
        guard.register();
        guard
    }

    /// Extends the check to the calling thread, as the loop may not run on the thread that set it
    /// up.
    pub(crate) fn register(&self) {
        let _ = STATE.try_with(|state| state.variables.borrow_mut().add_source(&self.0));
    }
}

impl Debug for WatchGuard {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("WatchGuard").finish_non_exhaustive()
    }
}

/// Checksums of each variable that a block might change, from before its call.
pub(super) struct StateCheck {
    block: u64,
    variables: FxHashMap<usize, Var>,
    checksums: Vec<Tensor>,
}

impl StateCheck {
    /// `block` is the block's serial.
    pub(super) fn begin(block: u64, is_first_call: bool) -> Result<Self> {
        let variables = STATE.with(|state| {
            state
                .variables
                .borrow_mut()
                .variables_to_check(block, is_first_call)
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
        let ids = nodes.iter().map(|node| tensor_id(node));
        let weights = ids.filter(|id| self.variables.contains_key(id));
        STATE.with(|state| {
            state
                .variables
                .borrow_mut()
                .add_block_weights(self.block, weights)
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
