//! What is known about the metered optimizers. It separates parameters that are frozen on purpose
//! from those whose gradient is cut, and gives the size of the optimizers' state.

use std::any::type_name;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use candle_core::{Tensor, Var};
use candle_nn::{AdamW, SGD};
use rustc_hash::FxHashSet;

use crate::graph::{Parameter, next_tensor_id, tensor_id};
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
    pub(crate) variables: Option<Vec<Parameter>>,
    pub(crate) is_adamw: bool,
    /// Known only for candle's own optimizers.
    tensors: Option<TensorsPerVariable>,
    tensor_ids: FxHashSet<usize>,
    /// The tensors that were created after it have higher ids than this.
    created_at: Option<usize>,
    has_stepped: AtomicBool,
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
            is_adamw: type_name::<O>() == type_name::<AdamW>(),
            tensor_ids: each().map(|var| tensor_id(var)).collect(),
            created_at: next_tensor_id(),
            has_stepped: false.into(),
        }
    }

    pub(crate) fn holds(&self, tensor_id: usize) -> bool {
        self.tensor_ids.contains(&tensor_id)
    }

    /// Also true if its variables are unknown.
    pub(crate) fn may_hold(&self, tensor_id: usize) -> bool {
        self.variables.is_none() || self.holds(tensor_id)
    }

    /// Whether it is known to have no variable that can train.
    pub(crate) fn is_empty(&self) -> bool {
        self.variables.as_ref().is_some_and(Vec::is_empty)
    }

    pub(crate) fn is_candles(&self) -> bool {
        self.tensors.is_some()
    }

    pub(crate) fn is_older_than(&self, tensor_id: usize) -> bool {
        self.created_at.is_some_and(|id| id < tensor_id)
    }

    pub(crate) fn note_step(&self) {
        self.has_stepped.store(true, Relaxed);
    }

    pub(crate) fn has_stepped(&self) -> bool {
        self.has_stepped.load(Relaxed)
    }
}

/// All the metered optimizers of one thread.
pub(crate) struct Optimizers(pub(crate) Vec<Arc<OptimizerParams>>);

impl Optimizers {
    /// Whether one of them is known to update `variable`.
    pub(crate) fn has_weight(&self, variable: &Tensor) -> bool {
        let id = tensor_id(variable);
        self.0.iter().any(|params| params.holds(id))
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
}
