//! Turns operators' times into metrics. A program can have any number of custom operations, so only
//! the costliest operators get series of their own, and none is split by layer.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;

use candle_meter_record::{Nanos, OperatorCost, OperatorSums, Part};
use opentelemetry::KeyValue;
use rustc_hash::FxHashSet;

use super::instruments::{OPERATOR_STEPS, OPERATOR_TIME};
use super::store::Store;
use crate::attributes::{self, OPERATOR, PART};

/// A counter cannot hand its total on to another, so an operator keeps its series once it has one.
/// This many go to the costliest operators of the first steps.
const FIRST_OPERATORS: usize = 20;
/// The others are for operators that later take [`COSTLY_SHARE`] of a step's operator time.
const MAX_OPERATORS: usize = 32;
const COSTLY_SHARE: f64 = 0.05;
/// A custom operation's name can have any length, and backends limit that of a label.
const MAX_NAME_BYTES: usize = 200;

#[derive(Default)]
pub(super) struct OperatorMetrics {
    named: FxHashSet<Arc<str>>,
}

impl OperatorMetrics {
    /// Adds `weight` times the `sums`, for steps of this `kind`.
    pub(super) fn add(
        &mut self,
        kind: &KeyValue,
        sums: &OperatorSums,
        weight: f64,
        store: &mut Store,
    ) {
        if sums.steps == 0 {
            return;
        }
        let of_steps = std::slice::from_ref(kind);
        store.record(OPERATOR_STEPS, of_steps, weight * sums.steps as f64);

        let mut by_name = BTreeMap::<&str, OperatorCost>::new();
        for ((_, name), &cost) in &sums.by_layer {
            let name = &name[..name.floor_char_boundary(MAX_NAME_BYTES)];
            *by_name.entry(name).or_default() += cost;
        }
        let mut operators: Vec<_> = by_name.into_iter().collect();
        operators.sort_by_key(|(_, cost)| Reverse(time(cost)));
        let total_s: f64 = operators.iter().map(|(_, cost)| time(cost).as_secs()).sum();
        for (name, cost) in operators {
            let share = time(&cost).as_secs() / total_s;
            let operator = attributes::name(OPERATOR, self.own_series(name, share));
            for (part, time) in [
                (Part::Forward, cost.forward_ns),
                (Part::Backward, cost.backward_ns),
            ] {
                let part = KeyValue::new(PART, part.name());
                let attributes = [operator.clone(), kind.clone(), part];
                store.record(OPERATOR_TIME, &attributes, weight * time.as_secs());
            }
        }
    }

    /// The name, if an operator with this `share` of the time has or gets its own series.
    fn own_series(&mut self, name: &str, share: f64) -> Option<Arc<str>> {
        let limit = match share >= COSTLY_SHARE {
            true => MAX_OPERATORS,
            false => FIRST_OPERATORS,
        };
        // To Prometheus, an empty label is a missing one.
        let is_new = !name.is_empty() && !self.named.contains(name);
        if is_new && share > 0.0 && self.named.len() < limit {
            self.named.insert(name.into());
        }
        self.named.get(name).cloned()
    }
}

fn time(cost: &OperatorCost) -> Nanos {
    cost.forward_ns + cost.backward_ns
}
