//! Tests of reading a summary back from JSON.

use std::path::Path;

use candle_meter_record::Estimate;
use serde_json::{Value, json};

use super::*;

fn released(name: &str) -> Value {
    let answers = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/released/0.1/answers");
    let text = std::fs::read_to_string(answers.join(name)).unwrap();
    serde_json::from_str(&text).unwrap()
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
    let json = json!({
        "later": [1],
        "steps": 7,
        "layers": [{"path": "head", "later": {}}],
        "cost": {"machine": "box", "later": null},
        "phases": [{"path": "validation", "later": true}],
    });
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

    let read: Summary = serde_json::from_str(&serde_json::to_string(&summary).unwrap()).unwrap();
    assert_eq!(read.training.loss.last, None);
    assert!(read.training.layers[0].total_ms.is_nan());
    assert!(read.phases[0].usage.component_energy_j["cpu"].is_nan());
    let energy_j = read.forecast.final_energy_j.unwrap();
    assert!(energy_j.value == 2.0 && energy_j.high.is_nan());
}
