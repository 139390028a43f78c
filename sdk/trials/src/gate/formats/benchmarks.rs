//! The head's figures, for services that keep their history.

use std::collections::HashSet;

use serde_json::{Map, Value, json};

use crate::gate::{Change, Measure, Outcome};

/// Bencher Metric Format. Times are its `latency`, which is in nanoseconds.
pub fn bencher(outcome: &Outcome) -> Value {
    let benchmark = |change: &Change| {
        let (measure, scale) = match change.measure {
            Measure::Energy => ("energy", 1.0),
            Measure::ActivationBytes => ("activation-bytes", 1.0),
            Measure::Nodes => ("nodes", 1.0),
            Measure::Parameters => ("parameters", 1.0),
            _ => ("latency", 1e6),
        };
        let mut metric = json!({"value": scale * change.head});
        if let Some([low, high]) = range(change) {
            (metric["lower_value"], metric["upper_value"]) =
                (json!(scale * low), json!(scale * high));
        }
        (name(change), json!({measure: metric}))
    };
    Value::Object(figures(outcome).map(benchmark).collect::<Map<_, _>>())
}

/// github-action-benchmark's `customSmallerIsBetter`. That leaves out parameters, where it is not.
pub fn github_benchmark(outcome: &Outcome) -> Value {
    let benchmark = |change: &Change| {
        let unit = Some(change.unit())
            .filter(|unit| !unit.is_empty())
            .unwrap_or("nodes");
        let mut entry = json!({"name": name(change), "unit": unit, "value": change.head, "extra": change.sentence()});
        if let Some([low, high]) = range(change) {
            entry["range"] = format!("± {:.4}", (high - low) / 2.0).into();
        }
        entry
    };
    figures(outcome)
        .filter(|change| change.measure != Measure::Parameters)
        .map(benchmark)
        .collect()
}

fn figures(outcome: &Outcome) -> impl Iterator<Item = &Change> {
    let mut names = HashSet::new();
    let (budgets, others): (Vec<_>, Vec<_>) = outcome
        .measurements
        .iter()
        .partition(|change| change.budget);
    others
        .into_iter()
        .chain(budgets)
        .filter(move |change| names.insert(name(change)))
}

/// A service keeps a history by this, so it is made of the JSON's words and not of prose.
fn name(change: &Change) -> String {
    let (measure, own) = (json!(change.measure), if change.own { " own" } else { "" });
    format!(
        "{} {}{own}",
        change.layer,
        measure.as_str().unwrap_or_default()
    )
}

/// The change's interval, around the head's figure.
fn range(change: &Change) -> Option<[f64; 2]> {
    Some([change.low?, change.high?].map(|end| change.head * (1.0 + end) / (1.0 + change.change)))
}
