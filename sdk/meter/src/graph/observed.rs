//! Finds the variables that layers use when no backward pass shows them, as in evaluation. The
//! worker needs them to tell two models of the same type apart.

use candle_core::Tensor;
use rustc_hash::{FxHashMap, FxHashSet};

use super::ids::tensor_id;
use super::op_reader::known_inputs;
use super::owners::TensorOwners;
use super::storage::{bytes, storage_address};

/// A variable as an input of one of a call's own operations.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct VariableUse {
    pub(crate) call: usize,
    pub(crate) variable: usize,
    pub(crate) elements: usize,
}

/// A layer's result that is tracked.
pub(crate) struct TrackedResult {
    pub(crate) tensor_id: usize,
    pub(crate) storage: usize,
    pub(crate) bytes: u64,
    pub(crate) rank: usize,
}

#[derive(Default)]
pub(crate) struct ObservedUses {
    pub(crate) uses: Vec<VariableUse>,
    /// In the order of their ids.
    pub(crate) results: Vec<TrackedResult>,
    /// The tensor id of the newest result.
    pub(crate) newest: usize,
    /// The size of the tracked results of each call.
    pub(crate) bytes_of_call: FxHashMap<usize, u64>,
    /// The size of the largest graph, and of the latest.
    pub(crate) largest_bytes: u64,
    latest_bytes: u64,
    visited: FxHashSet<usize>,
}

impl ObservedUses {
    /// Its size, in the unit of the queue's limits.
    pub(crate) fn entries(&self) -> usize {
        self.uses.len() + self.visited.len()
    }

    /// Walks the nodes behind `result` that are newer than the first layer call, and that no
    /// earlier result led to.
    pub(crate) fn add(&mut self, result: &Tensor, owners: &TensorOwners) {
        let newest_before = self.newest;
        self.newest = newest_before.max(tensor_id(result));
        if self.newest > newest_before {
            self.results.push(TrackedResult {
                tensor_id: self.newest,
                storage: storage_address(result),
                bytes: bytes(result),
                rank: result.rank(),
            });
        }
        let (oldest, mut owner_of) = (owners.first(), owners.cursor());
        let (mut waiting, mut new_bytes, mut extends_graph) = (vec![result], 0, false);
        while let Some(node) = waiting.pop() {
            let id = tensor_id(node);
            extends_graph |= id > oldest && id <= newest_before;
            if id > oldest && self.visited.insert(id) {
                if known_inputs(node).all(|input| storage_address(input) != storage_address(node)) {
                    *self.bytes_of_call.entry(owner_of(id).index()).or_default() += bytes(node);
                    new_bytes += bytes(node);
                }
                let variables = known_inputs(node).filter(|input| input.is_variable());
                self.uses.extend(variables.map(|variable| VariableUse {
                    call: owner_of(id).index(),
                    variable: tensor_id(variable),
                    elements: variable.elem_count(),
                }));
                waiting.extend(known_inputs(node).filter(|input| input.track_op()));
            }
        }
        self.latest_bytes = u64::from(extends_graph) * self.latest_bytes + new_bytes;
        self.largest_bytes = self.largest_bytes.max(self.latest_bytes);
    }
}
