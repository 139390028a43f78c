//! Maps this run's layers to the rows of a profile. Layer ids differ between runs, so rows are
//! matched by path.

use candle_meter_record::{Layer, LayerId};
use rustc_hash::FxHashMap;

use super::layer_profile::LayerProfile;

/// As many rows as the meter has layers at most.
const MAX_ROWS: usize = 20_100;

#[derive(Default)]
pub(super) struct LayerIndex {
    /// Each declared layer, with the index of its row once it has one.
    layers: FxHashMap<LayerId, (Layer, Option<usize>)>,
    /// The rows from earlier runs, by path, until a layer of this run matches them.
    inherited: FxHashMap<String, usize>,
}

impl LayerIndex {
    pub(super) fn inherit(&mut self, rows: &[LayerProfile]) {
        let paths = rows.iter().map(|row| row.path.clone());
        self.inherited = paths.zip(0..).collect();
    }

    pub(super) fn declare(&mut self, layer: &Layer) {
        self.layers.entry(layer.id).or_default().0 = layer.clone();
    }

    pub(super) fn parameters(&self) -> u64 {
        self.layers
            .values()
            .filter_map(|(layer, _)| layer.parameters)
            .fold(0, u64::saturating_add)
    }

    /// The index of a layer's row in `rows`, which gains one if needed, and the layer itself.
    pub(super) fn find(
        &mut self,
        id: LayerId,
        rows: &mut Vec<LayerProfile>,
    ) -> Option<(usize, &Layer)> {
        let (layer, known) = self.layers.get_mut(&id)?;
        if known.is_none() {
            *known = self.inherited.remove(&layer.path).or_else(|| {
                (rows.len() < MAX_ROWS)
                    .then(|| rows.push(LayerProfile::new(&layer.path, &layer.kind)))?;
                Some(rows.len() - 1)
            });
        }
        // A later declaration may have changed its path.
        rows.get_mut((*known)?)?.path.clone_from(&layer.path);
        Some(((*known)?, layer))
    }
}
