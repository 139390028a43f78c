//! Which parameters each layer has, as learnt from the graphs that went by.

use candle_meter_record::LayerId;
use rustc_hash::{FxHashMap, FxHashSet};

use super::instances::Placement;
use crate::capture::Trace;

type Shape = Vec<usize>;

#[derive(Default)]
pub(super) struct Parameters {
    /// By layer; there is none for a layer that no backward pass has been seen with.
    owned: FxHashMap<LayerId, Owned>,
    /// The named variables that have a layer. The first to use one keeps it.
    claimed: FxHashSet<usize>,
}

#[derive(Default)]
struct Owned {
    named: Vec<(String, Shape)>,
    /// The most that one step has shown. A variable outside the user's maps may be made anew for
    /// each step, so these cannot be collected over the run.
    unnamed: Vec<Shape>,
}

/// What a trace showed for the first time.
#[derive(Default)]
pub(super) struct Learnt {
    /// The layers whose parameters have changed.
    pub(super) layers: Vec<LayerId>,
    /// Whether any of those parameters has a name.
    pub(super) names: bool,
}

impl Parameters {
    pub(super) fn learn(&mut self, trace: &Trace, placement: &Placement) -> Learnt {
        let mut learnt = Learnt::default();
        if trace.surveys.is_empty() {
            return learnt;
        }
        for slot in &placement.slots {
            self.owned.entry(slot.layer).or_insert_with(|| {
                learnt.layers.push(slot.layer);
                Owned::default()
            });
        }

        let mut unnamed = FxHashMap::<LayerId, Vec<&[usize]>>::default();
        let mut seen = FxHashSet::default();
        for survey in trace.graphs() {
            for variable in survey.variables {
                let layer = placement.slots[placement.slot(variable.user)].layer;
                let shape = survey.dims(&variable.shape);
                match survey.names.get(&variable.ordinal) {
                    Some(name) if self.claimed.insert(variable.ordinal) => {
                        let owned = self.owned.entry(layer).or_default();
                        owned.named.push((name.clone(), shape.to_vec()));
                        learnt.names = true;
                    }
                    None if seen.insert(variable.ordinal) => {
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
                learnt.layers.push(layer);
            }
        }
        learnt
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
