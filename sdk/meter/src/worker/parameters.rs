//! Collects the parameters of each layer from the graphs of detailed steps.

use std::collections::BTreeMap;

use candle_meter_record::LayerId;
use rustc_hash::{FxHashMap, FxHashSet};

use super::gradient_cut::module;
use super::inferred::Cut;
use super::instances::Placement;
use crate::capture::Trace;
use crate::graph::CallId;
use crate::graph::is_statistic;

type Shape = Vec<usize>;

/// Fewer untracked tensors than this before a model's first weight are taken to prepare its input.
const MIN_HIDDEN_MODEL_TENSORS: usize = 8;

#[derive(Default)]
pub(super) struct Parameters {
    /// A layer has no entry until it has been seen in a step with a backward pass.
    owned: FxHashMap<LayerId, Owned>,
    /// The marked layer that first used each named variable.
    users: FxHashMap<usize, LayerId>,
    /// Variables with no gradient that a marked layer seems to use before a cut.
    hidden: Vec<(LayerId, usize)>,
}

#[derive(Default)]
struct Owned {
    /// The names of the variables that it is the user of. They give a marked layer its path.
    names: Vec<String>,
    /// The names of its hidden variables.
    hidden_names: Vec<String>,
    /// The named variables that count as its own, by their ids.
    named: BTreeMap<usize, Shape>,
    /// The largest set that one step has shown. A variable outside the user's maps may be created
    /// anew in each step, so these cannot be accumulated over the run.
    unnamed: Vec<Shape>,
}

/// What a trace showed for the first time.
#[derive(Default)]
pub(super) struct ParameterChanges {
    /// The layers whose parameters have changed.
    pub(super) layers: Vec<LayerId>,
    /// The ids of the named variables that got a user.
    named: FxHashSet<usize>,
}

impl ParameterChanges {
    pub(super) fn has_named(&self) -> bool {
        !self.named.is_empty()
    }
}

impl Parameters {
    pub(super) fn update(&mut self, trace: &Trace, placement: &Placement) -> ParameterChanges {
        let mut changes = ParameterChanges::default();
        if trace.snapshots.is_empty() {
            return changes;
        }
        for slot in &placement.slots {
            self.add_layer(slot.layer, &mut changes);
        }

        let mut unnamed = FxHashMap::<LayerId, Vec<&[usize]>>::default();
        let mut seen = FxHashSet::default();
        for snapshot in trace.graphs() {
            for (variable, user) in snapshot.variables() {
                let (id, layer) = (variable.tensor_id, placement.layer(user));
                let shape = snapshot.dims(variable);
                match trace.names.get(&id) {
                    Some(name) if !self.users.contains_key(&id) => {
                        let owned = self.owned.entry(layer).or_default();
                        owned.names.push(name.clone());
                        owned.named.insert(id, shape.to_vec());
                        self.users.insert(id, layer);
                        changes.named.insert(id);
                    }
                    None if seen.insert(id) => unnamed.entry(layer).or_default().push(shape),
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

    /// Notes that a layer has been in a backward pass, so that its parameters are known.
    pub(super) fn add_layer(&mut self, layer: LayerId, changes: &mut ParameterChanges) {
        self.owned.entry(layer).or_insert_with(|| {
            changes.layers.push(layer);
            Owned::default()
        });
    }

    /// Makes one of a marked layer's variables count for an inferred layer inside it.
    pub(super) fn hand_over(
        &mut self,
        id: usize,
        from: LayerId,
        to: LayerId,
        changes: &mut ParameterChanges,
    ) {
        let owned = self.owned.get_mut(&from).filter(|_| from != to);
        if let Some(shape) = owned.and_then(|owned| owned.named.remove(&id)) {
            self.owned.entry(to).or_default().named.insert(id, shape);
            changes.layers.extend([from, to]);
        }
    }

    /// Finds the marked layers whose first part is behind one of the `cuts`. The graph shows only
    /// their last weights, which would otherwise give them their names.
    pub(super) fn hide_behind(
        &mut self,
        cuts: &[Cut],
        trace: &Trace,
        placement: &Placement,
        changes: &ParameterChanges,
    ) {
        let mut new_cuts = cuts
            .iter()
            .filter(|cut| changes.named.contains(&cut.variable))
            .peekable();
        if new_cuts.peek().is_none() {
            return;
        }
        let can_train = |(_, name): &(&usize, &String)| !name.is_empty() && !is_statistic(name);
        let variables: BTreeMap<_, _> = trace.names.iter().filter(can_train).collect();
        let is_unreached = |(id, _): &(&&usize, &&String)| !self.users.contains_key(id);
        let first_ids: FxHashMap<_, _> = (trace.calls.tensors_created())
            .map(|(call, created)| (call.index(), created.first))
            .collect();
        let step_start = trace.calls.meter_ids.first().map(|id| id + 1);
        for cut in new_cuts {
            // Variables are nearly always created in the order of their use.
            let earlier = variables.range::<&usize, _>(..&cut.variable).rev();
            let mut hidden: Vec<_> = earlier.take_while(is_unreached).collect();
            let tensors = trace.calls.count_tensors(cut.untracked.clone());
            // A tied head's weight is older than the layers before it.
            let is_first = Some(cut.untracked.start) == step_start;
            if hidden.is_empty() && is_first && tensors >= MIN_HIDDEN_MODEL_TENSORS {
                hidden = variables.iter().filter(is_unreached).collect();
            }
            let modules: FxHashSet<_> = hidden.iter().map(|(_, name)| module(name)).collect();

            let tensors_in = |call: CallId| {
                let first = first_ids.get(&call.index()).copied().unwrap_or(usize::MAX);
                (trace.calls).count_tensors(first.max(cut.untracked.start)..cut.untracked.end)
            };
            let outer = |call: &CallId| Some(trace.calls[call.index()].parent);
            let calls = std::iter::successors(Some(cut.call), outer);
            let mut calls = calls.take_while(|&call| call != CallId::UNOWNED);
            let maker = calls.find(|&call| 2 * tensors_in(call) > tensors);
            if let Some(call) = maker.filter(|_| tensors >= modules.len()) {
                let layer = placement.layer(call);
                for (&&id, &name) in hidden {
                    self.hidden.push((layer, id));
                    (self.owned.entry(layer).or_default().hidden_names).push(name.clone());
                }
            }
        }
    }

    pub(super) fn user(&self, variable: usize) -> Option<LayerId> {
        self.users.get(&variable).copied()
    }

    pub(super) fn hidden(&self) -> &[(LayerId, usize)] {
        &self.hidden
    }

    pub(super) fn count(&self, layer: LayerId) -> Option<u64> {
        self.owned
            .contains_key(&layer)
            .then(|| elements(&self.shapes(layer)))
    }

    pub(super) fn shapes(&self, layer: LayerId) -> Vec<Shape> {
        let owned = self.owned.get(&layer).into_iter();
        let shapes = owned.flat_map(|owned| owned.named.values().chain(&owned.unnamed));
        shapes.cloned().collect()
    }

    /// The names of the variables that a marked layer is the user of, and of its hidden ones.
    pub(super) fn names(&self, layer: LayerId) -> (&[String], &[String]) {
        let owned = self.owned.get(&layer);
        owned.map_or((&[], &[]), |owned| (&owned.names, &owned.hidden_names))
    }
}

fn elements(shapes: &[impl AsRef<[usize]>]) -> u64 {
    let count = |shape: &[usize]| shape.iter().map(|&dim| dim as u64).product::<u64>();
    shapes.iter().map(|shape| count(shape.as_ref())).sum()
}
