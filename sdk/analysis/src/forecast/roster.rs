//! Which row of a profile each layer of this run is. Numbers differ between runs, and paths do not.

use candle_meter_record::{Layer, LayerId};
use rustc_hash::FxHashMap;

use super::profile::Row;

/// As many as the meter tells apart.
const MAX_ROWS: usize = 20_100;

#[derive(Default)]
pub(super) struct Roster {
    layers: FxHashMap<LayerId, (Layer, Option<usize>)>,
    /// The rows that earlier runs left, until a layer claims them.
    inherited: FxHashMap<String, usize>,
}

impl Roster {
    pub(super) fn inherit(&mut self, rows: &[Row]) {
        self.inherited = rows
            .iter()
            .zip(0..)
            .map(|(row, index)| (row.path.clone(), index))
            .collect();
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

    pub(super) fn find(&mut self, id: LayerId, rows: &mut Vec<Row>) -> Option<(usize, &Layer)> {
        let (layer, known) = self.layers.get_mut(&id)?;
        if known.is_none() {
            *known = self.inherited.remove(&layer.path).or_else(|| {
                (rows.len() < MAX_ROWS).then(|| rows.push(Row::new(&layer.path, &layer.kind)))?;
                Some(rows.len() - 1)
            });
        }
        // A later graph may have shown more of its name.
        rows.get_mut((*known)?)?.path.clone_from(&layer.path);
        Some(((*known)?, layer))
    }
}
