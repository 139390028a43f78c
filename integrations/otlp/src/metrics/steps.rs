//! The metrics of steps and layers. Names come from the program, so their number is bounded here.

use std::sync::Arc;

use candle_meter_record::{Layer, LayerId, Number, Part, Step, UNOWNED_PATH};
use opentelemetry::KeyValue;
use rustc_hash::{FxHashMap, FxHashSet};

use super::instruments::*;
use super::store::Store;
use crate::attributes::{LAYER, PART, PHASE, STEP_KIND};

const MAX_PHASES: usize = 16;
const MAX_VALUES: usize = 32;
/// Each has up to three series, and opentelemetry's SDK keeps 2,000 of an instrument.
const MAX_LAYERS: usize = 600;
const MORE: &str = "(more)";

/// The first names to come, up to a limit.
#[derive(Default)]
struct Names(FxHashSet<Arc<str>>);

impl Names {
    fn admit(&mut self, name: &str, limit: usize) -> Option<Arc<str>> {
        if self.0.len() < limit && !self.0.contains(name) {
            self.0.insert(name.into());
        }
        self.0.get(name).cloned()
    }
}

#[derive(Default)]
pub(super) struct Steps {
    phases: Names,
    values: Names,
    layer_names: Names,
    paths: FxHashMap<LayerId, String>,
}

impl Steps {
    pub(super) fn declare(&mut self, layer: &Layer) {
        self.paths.insert(layer.id, layer.path.clone());
    }

    pub(super) fn add(&mut self, step: &Step, store: &mut Store) {
        let named = |key, name: Option<Arc<str>>| {
            name.map_or(KeyValue::new(key, MORE), |name| KeyValue::new(key, name))
        };
        let phase = named(PHASE, self.phases.admit(&step.phase, MAX_PHASES));
        let kind = KeyValue::new(STEP_KIND, step.kind());
        let of_step = [phase.clone(), kind.clone()];
        store.measure(STEP_DURATION, &of_step, step.parts.total().as_secs());
        store.measure(SLOW_STEPS, &of_step, u8::from(step.slow).into());
        for (part, time) in step.parts.each() {
            if let Some(time) = time {
                let part = KeyValue::new(PART, part.name());
                store.measure(
                    STEP_TIME,
                    &[phase.clone(), kind.clone(), part],
                    time.as_secs(),
                );
            }
        }
        for (instrument, count) in [(SAMPLES, step.values.samples), (TOKENS, step.values.tokens)] {
            count
                .into_iter()
                .for_each(|count| store.measure(instrument, &of_step, count as f64));
        }
        if step.training {
            store.measure(STEPS_DONE, &[], step.index as f64 + 1.0);
        }
        self.add_values(step, phase, store);

        if step.calls.is_empty() || step.warmup {
            return;
        }
        store.measure(DETAILED_STEPS, std::slice::from_ref(&kind), 1.0);
        for call in &step.calls {
            let path = self
                .paths
                .get(&call.layer)
                .map_or(UNOWNED_PATH, |path| path);
            let layer = named(LAYER, self.layer_names.admit(path, MAX_LAYERS));
            let mut attributes = [
                layer,
                kind.clone(),
                KeyValue::new(PART, Part::Forward.name()),
            ];
            store.measure(LAYER_TIME, &attributes, call.own.forward_ns.as_secs());
            if let Some(time) = call.own.backward_ns {
                attributes[2] = KeyValue::new(PART, Part::Backward.name());
                store.measure(LAYER_TIME, &attributes, time.as_secs());
            }
        }
    }

    fn add_values(&mut self, step: &Step, phase: KeyValue, store: &mut Store) {
        if let Some(Number(loss)) = step.values.loss {
            let of_phase = std::slice::from_ref(&phase);
            store.measure(BAD_LOSSES, of_phase, u8::from(!loss.is_finite()).into());
            if loss.is_finite() {
                store.measure(LOSS, of_phase, loss);
            }
        }
        for (name, &Number(value)) in &step.values.named {
            if let Some(name) = self.values.admit(name, MAX_VALUES) {
                let attributes = [phase.clone(), KeyValue::new("candle_meter.name", name)];
                store.update(
                    VALUE,
                    &attributes,
                    Some(value).filter(|value| value.is_finite()),
                );
            }
        }
    }
}
