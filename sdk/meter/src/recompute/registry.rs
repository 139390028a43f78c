//! The variables that blocks are checked for changing: those that the meter or a metered optimizer
//! was given.

use std::sync::{Arc, Weak};

use candle_core::{Tensor, Var};
use candle_nn::VarMap;
use rustc_hash::FxHashMap;

use crate::graph::{find_variables, tensor_id};

pub(super) enum VariableSource {
    Variables(Vec<Var>),
    Maps(Vec<VarMap>),
}

impl VariableSource {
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

#[derive(Default)]
pub(super) struct VariableRegistry {
    sources: Vec<Weak<VariableSource>>,
    /// For each variable that is known to be a weight, the serial of the block that uses it, if
    /// any does. Other blocks need not check it.
    owners: FxHashMap<usize, Option<u64>>,
    /// Whether a block has had its first call since the last backward pass.
    has_new_blocks: bool,
}

impl VariableRegistry {
    pub(super) fn add_source(&mut self, source: &Arc<VariableSource>) {
        if !(self.sources.iter()).any(|known| known.as_ptr() == Arc::as_ptr(source)) {
            self.sources.retain(|known| known.strong_count() > 0);
            self.sources.push(Arc::downgrade(source));
            self.owners.clear();
        }
    }

    /// Notes the weights that are outside all blocks, such as a large embedding table, so that no
    /// block has to check them.
    pub(super) fn add_shared_weights(&mut self, loss: &Tensor) {
        if std::mem::take(&mut self.has_new_blocks) {
            for weight in find_variables(loss) {
                self.owners.entry(tensor_id(weight)).or_default();
            }
        }
    }

    /// Notes the ids of weights that `block` uses, so that no other block has to check them.
    pub(super) fn add_block_weights(&mut self, block: u64, ids: impl Iterator<Item = usize>) {
        self.owners.extend(ids.map(|id| (id, Some(block))));
    }

    /// The variables that `block` might change, by id. In its first call, that is all of them.
    pub(super) fn variables_to_check(
        &mut self,
        block: u64,
        is_first_call: bool,
    ) -> FxHashMap<usize, Var> {
        self.has_new_blocks |= is_first_call;
        let mut variables = FxHashMap::default();
        for source in self.sources.iter().filter_map(Weak::upgrade) {
            source.for_each(|variable| {
                let id = tensor_id(variable);
                let owner = self.owners.get(&id);
                if is_first_call || owner.is_none_or(|&owner| owner == Some(block)) {
                    variables.insert(id, variable.clone());
                }
            });
        }
        variables
    }
}
