//! What the training steps so far have shown of the model's variables, and of its optimizers.

use std::sync::Arc;

use candle_meter_record::sort;
use rustc_hash::FxHashSet;

use crate::capture::{OptimizerParams, Trace};
use crate::graph::{Parameter, Role};

#[derive(Default)]
pub(super) struct Model {
    /// The variables of the maps and of the optimizers, in the order in which they were created.
    parameters: Vec<Parameter>,
    /// The tensor ids of those that have had a gradient.
    reached: FxHashSet<usize>,
    optimizers: Vec<Arc<OptimizerParams>>,
    /// Those that have made an update.
    stepped: Vec<Arc<OptimizerParams>>,
    /// Whether any variable has had a gradient, be it one of these or not.
    pub(super) has_gradients: bool,
    pub(super) first_step: u64,
    pub(super) steps: u64,
    /// How many steps have told their gradients since the variables last changed.
    pub(super) covered_steps: u64,
}

impl Model {
    pub(super) fn add(&mut self, trace: &Trace, step: u64) {
        if self.steps == 0 {
            self.first_step = step;
        }
        self.steps += 1;
        if let Some(coverage) = &trace.coverage {
            let optimized =
                (coverage.optimizers.0.iter()).flat_map(|params| params.variables.iter().flatten());
            let mut all: Vec<_> = coverage.mapped.iter().chain(optimized).cloned().collect();
            sort::by(&mut all, |a, b| {
                (a.tensor_id, a.name.is_empty(), &a.name).cmp(&(
                    b.tensor_id,
                    b.name.is_empty(),
                    &b.name,
                ))
            });
            all.dedup_by_key(|parameter| parameter.tensor_id);
            if all != self.parameters {
                self.covered_steps = 0;
                self.reached = (all.iter().map(|parameter| parameter.tensor_id))
                    .filter(|id| self.reached.contains(id))
                    .collect();
                self.parameters = all;
            }
            self.covered_steps += 1;
            let ids = self.parameters.iter().map(|parameter| parameter.tensor_id);
            self.reached
                .extend(ids.filter(|id| coverage.gradients.contains_key(id)));

            // An optimizer that another thread made shows only when it steps.
            self.optimizers = coverage.optimizers.0.clone();
            self.stepped.retain(|params| {
                self.optimizers
                    .iter()
                    .any(|alive| Arc::ptr_eq(alive, params))
            });
            for params in &coverage.stepped {
                for list in [&mut self.optimizers, &mut self.stepped] {
                    if !list.iter().any(|known| Arc::ptr_eq(known, params)) {
                        list.push(params.clone());
                    }
                }
            }
        }
        for variable in trace
            .snapshots
            .iter()
            .flat_map(|graph| graph.with_role(Role::Variable))
        {
            self.has_gradients = true;
            if self.reached.len() < self.parameters.len()
                && self.find(Some(variable.tensor_id)).is_some()
            {
                self.reached.insert(variable.tensor_id);
            }
        }
        self.has_gradients |= !self.reached.is_empty();
    }

    pub(super) fn parameters(&self) -> &[Parameter] {
        &self.parameters
    }

    pub(super) fn find(&self, tensor_id: Option<usize>) -> Option<&Parameter> {
        let index =
            (self.parameters).binary_search_by_key(&tensor_id?, |parameter| parameter.tensor_id);
        self.parameters.get(index.ok()?)
    }

    /// A variable's name, for a message.
    pub(super) fn describe(&self, tensor_id: Option<usize>) -> String {
        match self
            .find(tensor_id)
            .filter(|parameter| !parameter.name.is_empty())
        {
            Some(parameter) => format!("`{}`", parameter.name),
            None => "a variable with no name".to_owned(),
        }
    }

    pub(super) fn is_matrix(&self, tensor_id: usize) -> bool {
        self.find(Some(tensor_id))
            .is_some_and(|own| own.dims.len() > 1)
    }

    pub(super) fn is_reached(&self, tensor_id: usize) -> bool {
        self.reached.contains(&tensor_id)
    }

    /// Whether there are optimizers, and the variables of all are known.
    pub(super) fn knows_intent(&self) -> bool {
        !self.optimizers.is_empty()
            && self
                .optimizers
                .iter()
                .all(|params| params.variables.is_some())
    }

    /// An optimizer that has yet to step, as a GAN's generator's may, has nothing to train so far.
    pub(super) fn is_meant_to_train(&self, tensor_id: usize) -> bool {
        let active = if self.stepped.is_empty() {
            &self.optimizers
        } else {
            &self.stepped
        };
        !self.knows_intent() || active.iter().any(|params| params.holds(tensor_id))
    }

    pub(super) fn may_be_held(&self, tensor_id: usize) -> bool {
        self.optimizers
            .iter()
            .any(|params| params.may_hold(tensor_id))
    }

    pub(super) fn trains_any(&self) -> bool {
        self.reached.iter().any(|&id| self.may_be_held(id))
    }

    /// Whether it joined a map after every optimizer was created, one of them from that map.
    pub(super) fn was_added_late(&self, tensor_id: usize) -> bool {
        let map = self
            .find(Some(tensor_id))
            .and_then(|parameter| parameter.map);
        let is_from_map =
            |parameter: &Parameter| parameter.map == map && self.may_be_held(parameter.tensor_id);
        map.is_some()
            && self
                .optimizers
                .iter()
                .all(|params| params.is_older_than(tensor_id))
            && self.parameters.iter().any(is_from_map)
    }

    /// The end of a map, if the optimizers hold all that was created before it and none of it. A list
    /// of variables that was taken too early does that, and so does a frozen head. So does a prompt
    /// before a frozen model, but that is the smaller part.
    pub(super) fn unheld_end_of_map(&self) -> Option<Vec<&Parameter>> {
        let is_held = |parameter: &&Parameter| self.may_be_held(parameter.tensor_id);
        let map = self.parameters.iter().find(is_held)?.map?;
        let in_map = (self.parameters.iter()).filter(|parameter| parameter.map == Some(map));
        let (held, unheld): (Vec<_>, Vec<_>) = in_map.partition(is_held);
        let bytes = |part: &[&Parameter]| part.iter().map(|own| own.bytes).sum::<u64>();
        let is_end = held.last()?.tensor_id < unheld.first()?.tensor_id;
        (is_end && bytes(&held) > bytes(&unheld)).then_some(unheld)
    }

    pub(super) fn has_adamw(&self) -> bool {
        self.optimizers.iter().any(|params| params.is_adamw)
    }

    pub(super) fn has_idle_optimizers(&self) -> bool {
        !self.optimizers.is_empty() && self.optimizers.iter().all(|params| !params.has_stepped())
    }

    /// The first variable of an optimizer that steps, if none of its variables has had a gradient.
    pub(super) fn optimizer_without_gradients(&self) -> Option<&Parameter> {
        let mut lists = self
            .stepped
            .iter()
            .filter_map(|params| params.variables.as_ref());
        let is_idle = |variables: &&Vec<Parameter>| {
            variables.iter().all(|own| !self.is_reached(own.tensor_id))
        };
        lists
            .find(is_idle)?
            .iter()
            .min_by_key(|variable| variable.tensor_id)
    }
}
