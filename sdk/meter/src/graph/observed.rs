//! Finds the variables that layers use when no backward pass shows them, as in evaluation. The
//! worker needs them to tell two models of the same type apart.

use std::sync::Arc;

use candle_core::Tensor;
use rustc_hash::FxHashSet;

use super::ids::tensor_id;
use super::operator::known_inputs;
use super::owners::TensorOwners;
use super::snapshot::VariableUse;
use super::variable_names::VariableNames;

#[derive(Default)]
pub(crate) struct ObservedUses {
    pub(crate) uses: Vec<VariableUse>,
    pub(crate) names: Arc<VariableNames>,
    /// The tensor id of the newest result.
    pub(crate) newest: usize,
    visited: FxHashSet<usize>,
}

impl ObservedUses {
    pub(crate) fn new(names: Arc<VariableNames>) -> Self {
        Self {
            names,
            ..Self::default()
        }
    }

    /// Its size, in the unit of the queue's limits.
    pub(crate) fn entries(&self) -> usize {
        self.uses.len() + self.visited.len()
    }

    /// Walks the nodes behind `result` that are newer than the first layer call, and that no
    /// earlier result led to.
    pub(crate) fn add(&mut self, result: &Tensor, owners: &TensorOwners) {
        self.newest = self.newest.max(tensor_id(result));
        let (oldest, mut owner_of) = (owners.first(), owners.cursor());
        let mut waiting = vec![result];
        while let Some(node) = waiting.pop() {
            let id = tensor_id(node);
            if id > oldest && self.visited.insert(id) {
                self.uses.extend(VariableUse::all_of(node, owner_of(id)));
                waiting.extend(known_inputs(node).filter(|input| input.track_op()));
            }
        }
    }
}
