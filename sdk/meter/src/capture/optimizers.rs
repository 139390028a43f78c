//! What is known about the metered optimizers. It separates parameters that are frozen on purpose
//! from those whose gradient is cut, and gives the size of the optimizers' state.

use std::any::type_name;
use std::sync::Arc;

use candle_core::{Tensor, Var};
use candle_nn::{AdamW, SGD};
use rustc_hash::FxHashSet;

use crate::graph::{Parameter, tensor_id};
use crate::memory::OptimizerMemory;

/// How many tensors of a variable's size an optimizer has, in `optim.rs` of candle-nn.
#[derive(Clone, Copy, Debug)]
struct TensorsPerVariable {
    /// For each variable, all the time.
    state: u64,
    /// While it updates one. Its state is made of variables, so a graph keeps each step of the formula.
    update: u64,
}

const SGD_TENSORS: TensorsPerVariable = TensorsPerVariable {
    state: 0,
    update: 2,
};
const ADAMW_TENSORS: TensorsPerVariable = TensorsPerVariable {
    state: 2,
    update: 14,
};

/// The variables that one optimizer updates.
#[derive(Debug)]
pub(crate) struct OptimizerParams {
    /// `None` if the optimizer was created before it was metered.
    pub(super) variables: Option<Vec<Parameter>>,
    /// Known only for candle's own optimizers.
    tensors: Option<TensorsPerVariable>,
    tensor_ids: FxHashSet<usize>,
}

impl OptimizerParams {
    /// Describes an optimizer of type `O`.
    pub(crate) fn new<O>(variables: Option<&[Var]>) -> Self {
        let known = [
            (type_name::<SGD>(), SGD_TENSORS),
            (type_name::<AdamW>(), ADAMW_TENSORS),
        ];
        let known = known
            .into_iter()
            .find(|(name, _)| *name == type_name::<O>());
        let each = || variables.into_iter().flatten();
        Self {
            variables: variables
                .map(|_| each().filter_map(|var| Parameter::new("", var)).collect()),
            tensors: known.map(|(_, tensors)| tensors),
            tensor_ids: each().map(|var| tensor_id(var)).collect(),
        }
    }
}

/// All the metered optimizers of one thread.
pub(crate) struct Optimizers(pub(super) Vec<Arc<OptimizerParams>>);

impl Optimizers {
    /// Whether one of them is known to update `variable`.
    pub(crate) fn has_weight(&self, variable: &Tensor) -> bool {
        let id = tensor_id(variable);
        self.0.iter().any(|params| params.tensor_ids.contains(&id))
    }

    /// What they are known to need.
    pub(crate) fn memory(&self) -> OptimizerMemory {
        self.memory_with(0)
    }

    /// The same, if an optimizer that is unknown or not metered needs as much as `AdamW` to update.
    pub(crate) fn memory_to_allow(&self) -> OptimizerMemory {
        self.memory_with(ADAMW_TENSORS.update)
    }

    fn memory_with(&self, unknown_update_tensors: u64) -> OptimizerMemory {
        let sizes = |params: &OptimizerParams| {
            let variables = params.variables.as_ref()?.iter();
            Some(variables.map(|variable| variable.bytes).collect::<Vec<_>>())
        };
        let state = |params: &Arc<OptimizerParams>| match params.tensors?.state {
            0 => Some(0),
            tensors => Some(tensors * sizes(params)?.iter().sum::<u64>()),
        };
        let update = |params: &Arc<OptimizerParams>| {
            params
                .tensors
                .map_or(unknown_update_tensors, |own| own.update)
        };
        let all_sizes: Option<Vec<_>> = self.0.iter().map(|params| sizes(params)).collect();
        let states: Option<Vec<_>> = self
            .0
            .iter()
            .map(|params| Some(params.tensors?.state))
            .collect();
        OptimizerMemory {
            state_tensors: states.and_then(|states| states.into_iter().max()),
            state_bytes: self.0.first().and(self.0.iter().map(state).sum()),
            update_tensors: self
                .0
                .iter()
                .map(update)
                .max()
                .unwrap_or(unknown_update_tensors),
            variables: (self.0.first().and(all_sizes))
                .map(|sizes| sizes.into_iter().flatten().collect()),
        }
    }

    /// All their variables, if there are any and they are known for all.
    pub(super) fn variables(&self) -> Option<Vec<Parameter>> {
        let each: Option<Vec<_>> = self
            .0
            .iter()
            .map(|params| params.variables.clone())
            .collect();
        Some(each?.concat()).filter(|all| !all.is_empty())
    }
}
