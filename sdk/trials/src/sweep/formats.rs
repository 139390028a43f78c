//! A sweep's results as JSON, CSV and HTML. The plain text is in `text`.

use candle_meter_analysis::{Page, cell};
use candle_meter_input::csv_text;
use candle_meter_report::document;
use serde_json::{Number, Value, json};

use super::design::Ramp;
use super::estimate::Estimate;
use super::fields::SETTING_FIELDS;
use super::results::{Row, SweepResults};

/// An array with one object for each setting.
pub fn json(results: &SweepResults) -> Value {
    let object = |index| Value::Object(fields(results, index).into_iter().collect());
    (0..results.rows.len()).map(object).collect()
}

/// A table with one row for each setting, and the fields of [`json()`] as columns.
pub fn csv(results: &SweepResults) -> String {
    let rows: Vec<_> = (0..results.rows.len())
        .map(|index| fields(results, index))
        .collect();
    let text = |(_, value): &(String, Value)| match value {
        Value::Null => String::new(),
        Value::String(text) => cell::spreadsheet(text),
        other => other.to_string(),
    };
    let header = rows
        .first()
        .map(|row| row.iter().map(|(name, _)| name.clone()).collect());
    csv_text(
        header
            .into_iter()
            .chain(rows.iter().map(|row| row.iter().map(text).collect())),
    )
}

/// A self-contained page, with charts of energy against time, and of the first recorded value against energy.
pub fn html(results: &SweepResults) -> String {
    let point = |row: &Row| {
        let (time, energy) = row.time_s.zip(row.energy_j)?;
        let value = results.values.first().and_then(|name| row.value(name));
        Some(
            json!({"label": row.setting.to_string(), "time": time.mean, "energy": energy.mean, "margin": energy.margin(), "front": row.is_on_front, "value": value.map(|value| value.mean), "value_margin": value.and_then(Estimate::margin)}),
        )
    };
    let points: Vec<_> = results.rows.iter().filter_map(point).collect();
    let mut tables = Page::default();
    results.add_tables(&mut tables);
    let data = json!({"conclusion": results.conclusion(), "caveats": results.caveats(), "work": results.work(), "value": results.values.first(), "points": points, "tables": tables});
    document(include_str!("sweep.js"), &data)
}

/// One setting's fields. Every setting has the same fields, in the same order.
fn fields(results: &SweepResults, index: usize) -> Vec<(String, Value)> {
    let (row, setting) = (&results.rows[index], &results.rows[index].setting);
    // A value becomes a number only if it is a valid JSON number, so `007` stays text.
    let parameter = |(name, text): &(String, String)| match text.parse::<Number>() {
        Ok(number) if text.len() <= 15 => (name.clone(), Value::Number(number)),
        _ => (name.clone(), json!(text)),
    };
    let mut fields: Vec<_> = setting.values.iter().map(parameter).collect();
    let values: [_; SETTING_FIELDS.len()] = [
        json!(setting.power_cap),
        json!(setting.clock_lock),
        json!(setting.ramp.is_some()),
        json!(setting.ramp.map(|Ramp([from, _])| from)),
        json!(setting.ramp.map(|Ramp([_, to])| to)),
        json!(row.trials.len()),
        json!(row.failures),
        json!(row.basis()),
        json!(results.unit.to_string()),
        json!(row.time_s.map(|time| time.mean)),
        json!(row.energy_j.map(|energy| energy.mean)),
        json!(results.objective.value().map_or("energy", |(name, _)| name)),
        json!(results.best == Some(index)),
        json!(row.is_on_front),
        json!(row.is_within_noise),
        json!(row.reached_cap()),
        json!(results.notes(row)),
    ];
    fields.extend(SETTING_FIELDS.map(String::from).into_iter().zip(values));

    // No varied parameter has a dot in its name.
    let last = |name: &String| {
        (
            format!("last.{name}"),
            json!(row.value(name).map(|value| value.mean)),
        )
    };
    fields.extend(results.values.iter().map(last));
    fields.extend(metric_fields(row, None, ""));
    // `unit_time_s` and `unit_energy_j` have taken this prefix.
    let mut prefixes = vec!["unit_".to_owned()];
    for phase in &results.phases {
        let mut prefix = phase.replace(|c: char| !c.is_alphanumeric(), "_") + "_";
        while prefixes.contains(&prefix) {
            prefix.push('_');
        }
        fields.extend(metric_fields(row, Some(phase), &prefix));
        prefixes.push(prefix);
    }
    fields
}

/// The mean and the confidence interval of each metric, for one phase or else for the whole run.
fn metric_fields(row: &Row, phase: Option<&str>, prefix: &str) -> Vec<(String, Value)> {
    let mut fields = Vec::new();
    for (name, estimate) in row.estimates(phase) {
        let mean = estimate.map(|estimate| estimate.mean);
        let bound = |sign: f64| Some(mean? + sign * estimate?.margin()?);
        for (suffix, value) in [("", mean), ("_low", bound(-1.0)), ("_high", bound(1.0))] {
            let value = value.map(|value| value.max(0.0));
            fields.push((format!("{prefix}{name}{suffix}"), json!(value)));
        }
    }
    fields
}
