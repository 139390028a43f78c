//! Tests of reading a summary back from JSON, and of printing whatever was read.

use std::collections::BTreeSet;
use std::path::Path;

use candle_meter_record::Estimate;
use serde_json::{Value, json};

use super::*;

fn released(name: &str) -> Value {
    let answers = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/released/0.1/answers");
    let text = std::fs::read_to_string(answers.join(name)).unwrap();
    serde_json::from_str(&text).unwrap()
}

/// A released report with these top-level fields replaced.
fn released_with(fields: Value) -> Value {
    let mut json = released("report-every-record.json");
    for (key, field) in fields.as_object().unwrap() {
        json[key] = field.clone();
    }
    json
}

/// `actual` may have more fields than `expected`.
fn assert_contains(actual: &Value, expected: &Value, path: &str) {
    match expected {
        Value::Object(fields) => {
            for (key, field) in fields {
                assert_contains(&actual[key], field, &format!("{path}/{key}"));
            }
        }
        Value::Array(items) => {
            assert_eq!(actual.as_array().map(Vec::len), Some(items.len()), "{path}");
            for (index, item) in items.iter().enumerate() {
                assert_contains(&actual[index], item, &format!("{path}/{index}"));
            }
        }
        _ => assert_eq!(actual, expected, "{path}"),
    }
}

#[test]
fn a_released_report_is_read_whole_and_survives_a_round_trip() {
    for name in ["report-convnet.json", "report-every-record.json"] {
        let json = released(name);
        let summary = Summary::deserialize(&json).unwrap();
        let written = serde_json::to_value(&summary).unwrap();
        assert_contains(&written, &json, name);
        assert_eq!(Summary::deserialize(&written).unwrap(), summary);
    }
}

#[test]
fn unknown_fields_are_ignored_and_missing_ones_get_their_defaults() {
    let json = released_with(json!({
        "later": [1],
        "steps": 7,
        "layers": [{"path": "head", "later": {}}],
        "cost": {"machine": "box", "later": null},
        "phases": [{"path": "validation", "later": true}],
    }));
    let summary = Summary::deserialize(&json).unwrap();
    assert_eq!(
        (summary.training.steps, summary.training.steps_per_s),
        (7, None)
    );
    assert!(summary.layer("head").is_some() && summary.phase("validation").is_some());
    assert_eq!(summary.cost.unwrap().tariff.machine.as_deref(), Some("box"));
}

#[test]
fn a_number_that_is_not_finite_reads_back_as_unknown_or_nan() {
    let mut summary = Summary::deserialize(&released("report-every-record.json")).unwrap();
    summary.training.loss.last = Some(f64::NAN);
    summary.training.layers[0].total_ms = f64::INFINITY;
    summary.phases[0]
        .usage
        .component_energy_j
        .insert("cpu".into(), f64::NAN);
    summary.forecast.final_energy_j = Some(Estimate::new(2.0, 1.0, f64::INFINITY));
    summary.forecast.checks[0].duration_s.high = f64::INFINITY;
    let gpu = summary.energy.components[0].gpu.as_mut().unwrap();
    gpu.throttled_s = Some([("thermal".into(), f64::NAN)].into());

    let read: Summary = serde_json::from_str(&serde_json::to_string(&summary).unwrap()).unwrap();
    assert_eq!(read.training.loss.last, None);
    assert!(read.training.layers[0].total_ms.is_nan());
    assert!(read.phases[0].usage.component_energy_j["cpu"].is_nan());
    let energy_j = read.forecast.final_energy_j.unwrap();
    assert!(energy_j.value == 2.0 && energy_j.high.is_nan());
    assert!(read.forecast.checks[0].duration_s.high.is_nan());
    let gpu = read.energy.components[0].gpu.as_ref().unwrap();
    assert!(gpu.throttled_s.as_ref().unwrap()["thermal"].is_nan());
}

#[test]
fn a_file_that_is_not_a_report_is_refused() {
    let others = ["choose", "cost", "gate", "plan", "predict", "sweep"];
    let others = others.map(|name| released(&format!("{name}.json")));
    for json in others.iter().chain([&json!({})]) {
        assert!(Summary::deserialize(json).is_err(), "{json}");
    }
    let error = Summary::deserialize(&json!({"format_version": 1})).unwrap_err();
    assert!(error.to_string().starts_with("missing field"), "{error}");
}

#[test]
fn figures_that_no_run_gives_can_be_printed() {
    for fields in [
        json!({"layers": [{"path": "a", "total_ms": null}]}),
        json!({"layers": [{"path": "a", "total_ms": -1.0, "self_ms": -1.0}]}),
        json!({"layers": [{"path": "a"}, {"path": "a", "parent": "a"}, {"path": "b", "parent": "b"}]}),
        json!({"breakdown_ms": {"data": 1e300, "forward": -1e300, "other": 1.0}}),
        json!({"phases": [{"path": "a", "steps": u64::MAX, "other_steps": 1}]}),
    ] {
        let summary = Summary::deserialize(&released_with(fields)).unwrap();
        assert!(summary.to_string().contains("invented"));
    }
}

/// Adds every key in `json`, at any depth, to `keys`.
fn collect_keys(json: &Value, keys: &mut BTreeSet<String>) {
    match json {
        Value::Object(fields) => {
            keys.extend(fields.keys().cloned());
            fields.values().for_each(|field| collect_keys(field, keys));
        }
        Value::Array(items) => items.iter().for_each(|item| collect_keys(item, keys)),
        _ => {}
    }
}

/// Replaces about half of the values that have this `key` by extreme ones, mostly of the same type.
fn distort(json: &mut Value, key: &str, rng: &mut fastrand::Rng) {
    if let Some(value) = json.get_mut(key).filter(|_| rng.bool()) {
        let extremes = match &*value {
            Value::Number(number) if number.is_u64() => json!([0, u32::MAX, u64::MAX]),
            Value::Number(_) => json!([null, 0.0, -1.0, 1e-300, 1e300, -1e300, f64::MAX]),
            Value::String(_) => json!([null, "", "block", "block.mlp", "層\n".repeat(100)]),
            Value::Array(items) => json!([[], items.iter().chain(items).collect::<Vec<_>>()]),
            Value::Object(_) => json!([null, {}]),
            Value::Bool(flag) => json!([!flag]),
            Value::Null => json!([0, u64::MAX, -1e300, "", "block.mlp", {}]),
        };
        *value = rng.choice(extremes.as_array().unwrap()).unwrap().clone();
    }
    match json {
        Value::Object(fields) => fields
            .values_mut()
            .for_each(|field| distort(field, key, rng)),
        Value::Array(items) => items.iter_mut().for_each(|item| distort(item, key, rng)),
        _ => {}
    }
}

#[test]
fn whatever_can_be_read_can_be_printed() {
    let mut original = released("report-every-record.json");
    // A second rank, so that the table of ranks is printed too.
    let rank = original["job"]["ranks"][0].clone();
    original["job"]["ranks"] = json!([rank, rank]);
    let mut keys = BTreeSet::new();
    collect_keys(&original, &mut keys);

    let mut printed = 0;
    for seed in 0..10 {
        let (mut json, mut rng) = (original.clone(), fastrand::Rng::with_seed(seed));
        let mut keys: Vec<_> = keys.iter().collect();
        rng.shuffle(&mut keys);
        // Each change that still parses is kept, so that extremes meet.
        for key in keys {
            let mut changed = json.clone();
            distort(&mut changed, key, &mut rng);
            if let Ok(summary) = Summary::deserialize(&changed) {
                assert!(!summary.to_string().is_empty());
                (json, printed) = (changed, printed + 1);
            }
        }
    }
    assert!(printed > 500, "{printed}");
}
