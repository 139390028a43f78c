use std::sync::Arc;

use candle_nn::VarMap;
use rustc_hash::FxHashMap;

use super::watermark::ordinal;

/// The user's name for each variable, by tensor number.
pub(crate) type VariableNames = FxHashMap<usize, String>;

/// Follows the user's maps, to which variables may be added at any time.
pub(super) struct NameWatcher {
    /// Each map, with the size that it had when it was last read.
    maps: Vec<(VarMap, usize)>,
    names: Arc<VariableNames>,
}

impl NameWatcher {
    pub(super) fn new(maps: &[VarMap]) -> Self {
        let mut watcher = Self {
            maps: maps.iter().map(|map| (map.clone(), 0)).collect(),
            names: Arc::default(),
        };
        watcher.names();
        watcher
    }

    pub(super) fn names(&mut self) -> Arc<VariableNames> {
        for (map, known) in &mut self.maps {
            // Another thread holds the lock for as long as it takes to save a checkpoint.
            let Ok(variables) = map.data().try_lock() else {
                continue;
            };
            if std::mem::replace(known, variables.len()) == variables.len() {
                continue;
            }
            let names = Arc::make_mut(&mut self.names);
            for (name, variable) in variables.iter() {
                let kept = names
                    .entry(ordinal(variable))
                    .or_insert_with(|| name.clone());
                // A variable under two names must get the same one in every process.
                if name < kept {
                    kept.clone_from(name);
                }
            }
        }
        self.names.clone()
    }
}
