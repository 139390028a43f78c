//! Reads the names of variables from the user's `VarMap`s.

use std::sync::Arc;

use candle_core::Tensor;
use candle_meter_record::sort;
use candle_nn::VarMap;
use rustc_hash::FxHashMap;

use super::ids::tensor_id;
use super::parameter::Parameter;

/// The user's name for each variable, by tensor id. A name that several maps use, as two models
/// may, is replaced by an empty one, because it identifies nothing.
pub(crate) type VariableNames = FxHashMap<usize, String>;

/// Follows the user's maps, to which variables may be added at any time.
#[derive(Default)]
pub(crate) struct VariableMaps {
    /// Each map, with its names and tensor ids as they were when it was last read.
    maps: Vec<(VarMap, Vec<(String, usize)>)>,
    names: Arc<VariableNames>,
}

impl VariableMaps {
    pub(crate) fn new(maps: Vec<VarMap>) -> Self {
        let mut watcher = Self {
            maps: maps.into_iter().map(|map| (map, Vec::new())).collect(),
            names: Arc::default(),
        };
        watcher.names();
        watcher
    }

    pub(crate) fn names(&mut self) -> Arc<VariableNames> {
        let mut changed = false;
        for (map, known) in &mut self.maps {
            // Another thread holds the lock for as long as it takes to save a checkpoint.
            if let Ok(variables) = map.data().try_lock()
                && variables.len() != known.len()
            {
                let entries = variables
                    .iter()
                    .map(|(name, variable)| (name.clone(), tensor_id(variable)));
                (*known, changed) = (entries.collect(), true);
            }
        }
        if changed {
            self.names = Arc::new(self.merge());
        }
        self.names.clone()
    }

    /// Every variable that can train, unless another thread has a map locked.
    pub(crate) fn parameters(&self) -> Option<Vec<Parameter>> {
        let mut all = Vec::new();
        for (index, (map, _)) in self.maps.iter().enumerate() {
            let variables = map.data().try_lock().ok()?;
            let parameters = variables
                .iter()
                .filter_map(|(name, variable)| Parameter::new(name, variable));
            all.extend(parameters.map(|parameter| Parameter {
                map: Some(index),
                ..parameter
            }));
        }
        Some(all)
    }

    /// The variables of the maps that no other thread has locked.
    pub(crate) fn tensors(&self) -> Vec<Tensor> {
        let mut all = Vec::new();
        for variables in self
            .maps
            .iter()
            .filter_map(|(map, _)| map.data().try_lock().ok())
        {
            all.extend(
                variables
                    .values()
                    .map(|variable| variable.as_tensor().clone()),
            );
        }
        all
    }

    fn merge(&self) -> VariableNames {
        // Sorted, so that a variable under two names gets the same one in every process.
        let mut entries: Vec<_> = self.maps.iter().flat_map(|(_, known)| known).collect();
        sort::by(&mut entries, Ord::cmp);
        entries.dedup();
        let mut names = VariableNames::default();
        for same_name in entries.chunk_by(|a, b| a.0 == b.0) {
            for (name, tensor_id) in same_name {
                let name = if same_name.len() == 1 { name } else { "" };
                names.entry(*tensor_id).or_insert_with(|| name.to_owned());
            }
        }
        names
    }
}
