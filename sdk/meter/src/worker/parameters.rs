//! Collects the parameters of each layer from the graphs of detailed steps.

use candle_meter_record::LayerId;
use rustc_hash::{FxHashMap, FxHashSet};

use super::instances::Placement;
use crate::capture::Trace;

type Shape = Vec<usize>;

#[derive(Default)]
pub(super) struct Parameters {
    /// A layer has no entry until it has been seen in a step with a backward pass.
    owned: FxHashMap<LayerId, Owned>,
    /// The named variables that have a layer. The first to use one keeps it.
    claimed: FxHashSet<usize>,
}

#[derive(Default)]
struct Owned {
    named: Vec<(String, Shape)>,
    /// The largest set that one step has shown. A variable outside the user's maps may be created
    /// anew in each step, so these cannot be accumulated over the run.
    unnamed: Vec<Shape>,
}

/// What a trace showed for the first time.
#[derive(Default)]
pub(super) struct ParameterChanges {
    /// The layers whose parameters have changed.
    pub(super) layers: Vec<LayerId>,
    /// Whether any of those parameters has a name.
    pub(super) has_named: bool,
}

impl Parameters {
    pub(super) fn update(&mut self, trace: &Trace, placement: &Placement) -> ParameterChanges {
        let mut changes = ParameterChanges::default();
        if trace.snapshots.is_empty() {
            return changes;
        }
        for slot in &placement.slots {
            self.owned.entry(slot.layer).or_insert_with(|| {
                changes.layers.push(slot.layer);
                Owned::default()
            });
        }

        let mut unnamed = FxHashMap::<LayerId, Vec<&[usize]>>::default();
        let mut seen = FxHashSet::default();
        for snapshot in trace.graphs() {
            for variable in snapshot.variables {
                let layer = placement.slots[placement.slot(variable.user)].layer;
                let shape = snapshot.dims(&variable.shape);
                match snapshot.names.get(&variable.tensor_id) {
                    Some(name) if self.claimed.insert(variable.tensor_id) => {
                        let owned = self.owned.entry(layer).or_default();
                        owned.named.push((name.clone(), shape.to_vec()));
                        changes.has_named = true;
                    }
                    None if seen.insert(variable.tensor_id) => {
                        unnamed.entry(layer).or_default().push(shape)
                    }
                    _ => {}
                }
            }
        }

        for (layer, shapes) in unnamed {
            let owned = self.owned.entry(layer).or_default();
            if elements(&shapes) > elements(&owned.unnamed) {
                owned.unnamed = shapes.into_iter().map(Vec::from).collect();
                changes.layers.push(layer);
            }
        }
        changes
    }

    pub(super) fn count(&self, layer: LayerId) -> Option<u64> {
        self.owned
            .contains_key(&layer)
            .then(|| elements(&self.shapes(layer)))
    }

    pub(super) fn shapes(&self, layer: LayerId) -> Vec<Shape> {
        let Some(Owned { named, unnamed }) = self.owned.get(&layer) else {
            return Vec::new();
        };
        named
            .iter()
            .map(|(_, shape)| shape)
            .chain(unnamed)
            .cloned()
            .collect()
    }

    pub(super) fn names(&self, layer: LayerId) -> impl Iterator<Item = &str> {
        let named = self
            .owned
            .get(&layer)
            .into_iter()
            .flat_map(|owned| &owned.named);
        named.map(|(name, _)| &**name)
    }
}

fn elements(shapes: &[impl AsRef<[usize]>]) -> u64 {
    let count = |shape: &[usize]| shape.iter().map(|&dim| dim as u64).product::<u64>();
    shapes.iter().map(|shape| count(shape.as_ref())).sum()
}
