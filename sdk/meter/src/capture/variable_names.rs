use std::sync::Arc;

use candle_nn::VarMap;
use rustc_hash::FxHashMap;

use super::Parameter;
use super::watermark::ordinal;

/// The user's name for each variable, by tensor number. It is empty for a name that several maps
/// use, as two models may, because that name tells nothing apart.
pub(crate) type VariableNames = FxHashMap<usize, String>;

/// Follows the user's maps, to which variables may be added at any time.
#[derive(Default)]
pub(super) struct NameWatcher {
    /// Each map, with its names and tensor numbers as they were when it was last read.
    maps: Vec<(VarMap, Vec<(String, usize)>)>,
    names: Arc<VariableNames>,
}

impl NameWatcher {
    pub(super) fn new(maps: Vec<VarMap>) -> Self {
        let mut watcher = Self {
            maps: maps.into_iter().map(|map| (map, Vec::new())).collect(),
            names: Arc::default(),
        };
        watcher.names();
        watcher
    }

    pub(super) fn names(&mut self) -> Arc<VariableNames> {
        let mut changed = false;
        for (map, known) in &mut self.maps {
            // Another thread holds the lock for as long as it takes to save a checkpoint.
            if let Ok(variables) = map.data().try_lock()
                && variables.len() != known.len()
            {
                let entries = variables
                    .iter()
                    .map(|(name, variable)| (name.clone(), ordinal(variable)));
                (*known, changed) = (entries.collect(), true);
            }
        }
        if changed {
            self.names = Arc::new(self.merge());
        }
        self.names.clone()
    }

    /// Every variable that can train, unless another thread has a map locked.
    pub(super) fn parameters(&self) -> Option<Vec<Parameter>> {
        let mut all = Vec::new();
        for (map, _) in &self.maps {
            let variables = map.data().try_lock().ok()?;
            all.extend(
                variables
                    .iter()
                    .filter_map(|(name, it)| Parameter::new(name, it)),
            );
        }
        Some(all)
    }

    fn merge(&self) -> VariableNames {
        // Sorted, so that a variable under two names gets the same one in every process.
        let mut entries: Vec<_> = self.maps.iter().flat_map(|(_, known)| known).collect();
        entries.sort_unstable();
        entries.dedup();
        let mut names = VariableNames::default();
        for namesakes in entries.chunk_by(|a, b| a.0 == b.0) {
            for (name, ordinal) in namesakes {
                let name = if namesakes.len() == 1 { name } else { "" };
                names.entry(*ordinal).or_insert_with(|| name.to_owned());
            }
        }
        names
    }
}
