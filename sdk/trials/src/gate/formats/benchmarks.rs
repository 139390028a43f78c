//! The head's metrics as JSON, for services that track benchmarks over time.

use std::collections::HashSet;

use serde_json::{Value, json};

use crate::gate::outcome::{Change, Measure, Outcome};

/// The outcome in Bencher Metric Format. Times use its `latency` measure, in nanoseconds.
pub fn bencher(outcome: &Outcome) -> Value {
    let benchmark = |change: &Change| {
        let (measure, scale) = match change.measure {
            Measure::Energy => ("energy", 1.0),
            Measure::ActivationBytes => ("activation-bytes", 1.0),
            Measure::PeakBytes => ("peak-bytes", 1.0),
            Measure::Nodes => ("nodes", 1.0),
            Measure::Parameters => ("parameters", 1.0),
            _ => ("latency", 1e6),
        };
        let mut metric = json!({"value": scale * change.head});
        if let Some([low, high]) = head_interval(change) {
            metric["lower_value"] = json!(scale * low);
            metric["upper_value"] = json!(scale * high);
        }
        (name(change), json!({measure: metric}))
    };
    Value::Object(metrics(outcome).map(benchmark).collect())
}

/// The outcome in github-action-benchmark's `customSmallerIsBetter` format. Parameter counts are
/// left out, because smaller is not better for them.
pub fn github_benchmark(outcome: &Outcome) -> Value {
    let benchmark = |change: &Change| {
        let unit = change.unit().unwrap_or("nodes");
        let mut entry = json!({"name": name(change), "unit": unit, "value": change.head, "extra": change.describe()});
        if let Some([low, high]) = head_interval(change) {
            entry["range"] = format!("± {:.4}", (high - low) / 2.0).into();
        }
        entry
    };
    metrics(outcome)
        .filter(|change| change.measure != Measure::Parameters)
        .map(benchmark)
        .collect()
}

/// Each metric once. A comparison with the base is preferred to one with a budget.
fn metrics(outcome: &Outcome) -> impl Iterator<Item = &Change> {
    let mut changes: Vec<_> = outcome.measurements.iter().collect();
    changes.sort_by_key(|change| change.budget);
    let mut names = HashSet::new();
    changes.retain(|change| names.insert(name(change)));
    changes.into_iter()
}

/// A service keys its history by this name, so it uses the JSON's stable words and not the label.
fn name(change: &Change) -> String {
    let own = if change.own { " own" } else { "" };
    format!("{} {}{own}", change.layer, change.measure)
}

/// The change's confidence interval, scaled to lie around the head's value.
fn head_interval(change: &Change) -> Option<[f64; 2]> {
    Some([change.low?, change.high?].map(|end| change.head * (1.0 + end) / (1.0 + change.change)))
}
