//! What is known about the metered optimizers. It separates parameters that are frozen on purpose
//! from those whose gradient is cut, and gives the size of the optimizers' state.

use std::any::type_name;
use std::sync::Arc;

use candle_core::{Tensor, Var};
use candle_nn::{AdamW, SGD};
use rustc_hash::FxHashSet;

use crate::graph::{Parameter, tensor_id};

/// The variables that one optimizer updates.
#[derive(Debug)]
pub(crate) struct OptimizerParams {
    /// `None` if the optimizer was created before it was metered.
    pub(super) variables: Option<Vec<Parameter>>,
    /// How many tensors it keeps for each variable. Known only for candle's own optimizers.
    moments: Option<u64>,
    tensor_ids: FxHashSet<usize>,
}

impl OptimizerParams {
    /// Describes an optimizer of type `O`.
    pub(crate) fn new<O>(variables: Option<&[Var]>) -> Self {
        let known = [(type_name::<SGD>(), 0), (type_name::<AdamW>(), 2)];
        let known = known
            .into_iter()
            .find(|(name, _)| *name == type_name::<O>());
        let each = || variables.into_iter().flatten();
        Self {
            variables: variables
                .map(|_| each().filter_map(|var| Parameter::new("", var)).collect()),
            moments: known.map(|(_, moments)| moments),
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

    /// The most tensors that one of them keeps for each variable, if that is known for all.
    pub(crate) fn moments(&self) -> Option<u64> {
        let each: Option<Vec<_>> = self.0.iter().map(|params| params.moments).collect();
        each?.into_iter().max()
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
