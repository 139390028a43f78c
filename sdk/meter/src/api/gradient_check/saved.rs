//! Keeps a copy of a model's variables on the host, and puts it back whatever happens.

use std::sync::PoisonError;

use candle_core::{DType, Device, Result, Tensor, Var};
use candle_nn::VarMap;

use crate::graph::tensor_id;

/// In the order in which they were created.
#[derive(Default)]
pub(super) struct SavedVariables(Vec<SavedVariable>);

pub(super) struct SavedVariable {
    pub(super) name: String,
    pub(super) variable: Var,
    pub(super) values: Tensor,
    /// Whether computing the loss changes it, as it does a running statistic.
    is_state: bool,
}

impl SavedVariables {
    pub(super) fn of(varmap: &VarMap) -> Result<Self> {
        let mut saved = Self::default();
        saved.add_new(varmap)?;
        Ok(saved)
    }

    fn add_new(&mut self, varmap: &VarMap) -> Result<()> {
        let known = self.0.last().map(|last| tensor_id(&last.variable));
        let all = varmap.data().lock().unwrap_or_else(PoisonError::into_inner);
        let mut new: Vec<_> = all
            .iter()
            .filter(|(_, variable)| Some(tensor_id(variable)) > known)
            .collect();
        new.sort_by_key(|&(name, variable)| (tensor_id(variable), name));
        new.dedup_by_key(|(_, variable)| tensor_id(variable));
        for (name, variable) in new {
            self.0.push(SavedVariable {
                name: name.clone(),
                variable: variable.clone(),
                values: on_host(variable)?,
                is_state: false,
            });
        }
        Ok(())
    }

    /// For after the first loss, which may also have created variables.
    pub(super) fn find_state(&mut self, varmap: &VarMap) -> Result<()> {
        for saved in self
            .0
            .iter_mut()
            .filter(|saved| saved.values.elem_count() > 0)
        {
            let differs = on_host(&saved.variable)?.ne(&saved.values)?;
            saved.is_state = differs.to_dtype(DType::U8)?.max_all()?.to_scalar::<u8>()? > 0;
        }
        self.add_new(varmap)
    }

    pub(super) fn weights(&self) -> impl Iterator<Item = &SavedVariable> {
        let has_floats = |saved: &SavedVariable| {
            saved.values.dtype().is_float() && saved.values.elem_count() > 0
        };
        self.0
            .iter()
            .filter(move |saved| !saved.is_state && has_floats(saved))
    }

    pub(super) fn restore_state(&self) -> Result<()> {
        let mut state = self.0.iter().filter(|saved| saved.is_state);
        state.try_for_each(|saved| saved.set(&saved.values))
    }
}

impl Drop for SavedVariables {
    fn drop(&mut self) {
        for saved in &self.0 {
            // This fails only if the device is lost, and the weights with it.
            let _ = saved.set(&saved.values);
        }
    }
}

impl SavedVariable {
    pub(super) fn set(&self, values: &Tensor) -> Result<()> {
        self.variable
            .set(&values.to_device(self.variable.device())?)
    }
}

pub(super) fn on_host(tensor: &Tensor) -> Result<Tensor> {
    tensor.detach().force_contiguous()?.to_device(&Device::Cpu)
}
