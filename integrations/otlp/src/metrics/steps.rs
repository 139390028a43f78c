//! Turns steps and layer times into metrics. The program chooses the names of phases, layers and
//! values, so their number is capped to limit the number of series.

use std::sync::Arc;

use candle_meter_record::{
    AggregatedDetail, Health, Layer, LayerHealth, LayerId, Nanos, Number, OperatorSums, Part, Step,
    StepGroup, Times, UNOWNED_PATH,
};
use opentelemetry::KeyValue;
use rustc_hash::{FxHashMap, FxHashSet};

use super::instruments::*;
use super::operators::OperatorMetrics;
use super::store::Store;
use crate::attributes::{self, LAYER, PART, PHASE, STEP_KIND};

const MAX_PHASES: usize = 16;
const MAX_VALUES: usize = 32;
/// Each layer has up to three series, and opentelemetry's SDK keeps 2,000 series per instrument.
const MAX_LAYERS: usize = 600;

/// The first names that were seen, up to a limit.
#[derive(Default)]
struct BoundedNames(FxHashSet<Arc<str>>);

impl BoundedNames {
    /// Returns `None` if `name` is new and the set is full.
    fn intern(&mut self, name: &str, limit: usize) -> Option<Arc<str>> {
        if self.0.len() < limit && !self.0.contains(name) {
            self.0.insert(name.into());
        }
        self.0.get(name).cloned()
    }
}

#[derive(Default)]
pub(super) struct StepMetrics {
    phases: BoundedNames,
    values: BoundedNames,
    layer_names: BoundedNames,
    paths: FxHashMap<LayerId, String>,
    operators: OperatorMetrics,
}

impl StepMetrics {
    pub(super) fn add_layer(&mut self, layer: &Layer) {
        self.paths.insert(layer.id, layer.path.clone());
    }

    pub(super) fn add(&mut self, step: &Step, store: &mut Store) {
        let phase = attributes::name(PHASE, self.phases.intern(&step.phase, MAX_PHASES));
        let kind = KeyValue::new(STEP_KIND, step.group().kind());
        let of_step = [phase.clone(), kind.clone()];
        store.record(STEP_DURATION, &of_step, step.parts.total().as_secs());
        store.record(SLOW_STEPS, &of_step, u8::from(step.slow).into());
        for (part, time) in step.parts.each() {
            if let Some(time) = time {
                let part = KeyValue::new(PART, part.name());
                let attributes = [phase.clone(), kind.clone(), part];
                store.record(STEP_TIME, &attributes, time.as_secs());
            }
        }
        for (instrument, count) in [(SAMPLES, step.values.samples), (TOKENS, step.values.tokens)] {
            if let Some(count) = count {
                store.record(instrument, &of_step, count as f64);
            }
        }
        if step.training {
            store.record(STEPS_DONE, &[], step.index as f64 + 1.0);
        }
        self.add_values(step, phase, store);

        // A step that was detailed only because it followed a slow one would bias the means.
        if !step.calls.is_empty() && step.detail_weight != Some(0) {
            let times = step.calls.iter().map(|call| (call.layer, call.own));
            let operators = step.operators.as_ref().map(|all| (&all.sums, 1.0));
            self.add_detail(&step.group(), 1, times, operators, store);
        }
    }

    pub(super) fn add_aggregated(&mut self, aggregated: &AggregatedDetail, store: &mut Store) {
        let (AggregatedDetail { group: sort, sums }, steps) = (aggregated, aggregated.mean_steps());
        let unweighted =
            |sum: Nanos| Nanos((sum.0 as f64 * steps as f64 / sums.steps as f64) as u64);
        let times = sums.costs.iter().map(|(&layer, cost)| {
            let own = Times {
                forward_ns: unweighted(cost.own.forward_ns),
                backward_ns: cost.own.backward_ns.map(unweighted),
                recompute_ns: None,
            };
            (layer, own)
        });
        let operators = (&sums.operators, steps as f64 / sums.steps.max(1) as f64);
        self.add_detail(sort, steps, times, Some(operators), store);
    }

    /// The `operators` come with the factor that removes their steps' weights.
    fn add_detail(
        &mut self,
        group: &StepGroup,
        steps: u64,
        times: impl Iterator<Item = (LayerId, Times)>,
        operators: Option<(&OperatorSums, f64)>,
        store: &mut Store,
    ) {
        if group.warmup {
            return;
        }
        let kind = KeyValue::new(STEP_KIND, group.kind());
        store.record(DETAILED_STEPS, std::slice::from_ref(&kind), steps as f64);
        if let Some((sums, weight)) = operators {
            self.operators.add(&kind, sums, weight, store);
        }
        for (layer, own) in times {
            let path = self.paths.get(&layer).map_or(UNOWNED_PATH, |path| path);
            let mut attributes = [
                attributes::name(LAYER, self.layer_names.intern(path, MAX_LAYERS)),
                kind.clone(),
                KeyValue::new(PART, Part::Forward.name()),
            ];
            store.record(LAYER_TIME, &attributes, own.forward_ns.as_secs());
            if let Some(time) = own.backward_ns {
                attributes[2] = KeyValue::new(PART, Part::Backward.name());
                store.record(LAYER_TIME, &attributes, time.as_secs());
            }
        }
    }

    /// Norms cannot be summed in one series, so the layers beyond the limit have none.
    pub(super) fn add_health(&mut self, health: &Health, store: &mut Store) {
        for &LayerHealth(layer, gradient, weights, update) in &health.layers {
            let path = self.paths.get(&layer).map_or(UNOWNED_PATH, |path| path);
            let Some(name) = self.layer_names.intern(path, MAX_LAYERS) else {
                continue;
            };
            let of_layer = [attributes::name(LAYER, Some(name))];
            let ratio = Some(update / weights).filter(|ratio| ratio.is_finite());
            for (instrument, value) in [
                (GRADIENT_NORM, gradient),
                (WEIGHT_NORM, Some(weights)),
                (UPDATE_RATIO, ratio),
            ] {
                store.record_or_remove(instrument, &of_layer, value.map(f64::from));
            }
        }
    }

    fn add_values(&mut self, step: &Step, phase: KeyValue, store: &mut Store) {
        if let Some(Number(loss)) = step.values.loss {
            let of_phase = std::slice::from_ref(&phase);
            store.record(BAD_LOSSES, of_phase, u8::from(!loss.is_finite()).into());
            if loss.is_finite() {
                store.record(LOSS, of_phase, loss);
            }
        }
        for (name, &Number(value)) in &step.values.named {
            if let Some(name) = self.values.intern(name, MAX_VALUES) {
                let attributes = [phase.clone(), KeyValue::new("candle_meter.name", name)];
                store.record_or_remove(VALUE, &attributes, value.is_finite().then_some(value));
            }
        }
    }
}
