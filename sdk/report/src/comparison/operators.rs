//! Compares the operators of two runs.

use std::collections::BTreeMap;

use candle_meter_analysis::cell::change;
use candle_meter_analysis::{OperatorSummary, Page, Summary, cell};
use serde::Serialize;

/// The most operators that the text and Markdown reports show: those that changed most.
const MAX_ROWS: usize = 10;

/// How an operator's mean figures for the same work differ between two runs: B's minus A's. A run that does
/// not call it counts as 0.
#[derive(Serialize)]
pub(super) struct OperatorChange {
    pub(super) op: String,
    pub(super) change_ms: f64,
    forward_change_ms: f64,
    backward_change_ms: f64,
    calls_change: f64,
    #[serde(skip)]
    sides: [Option<OperatorSummary>; 2],
}

/// The operators of both runs, with the largest change in time first. `None` if a run has none,
/// because its operators are then unknown, and not free.
pub(super) fn changes(runs: [&Summary; 2]) -> Option<Vec<OperatorChange>> {
    if runs.iter().any(|run| run.training.operators.is_empty()) {
        return None;
    }
    let mut by_name = BTreeMap::<&str, [Option<&OperatorSummary>; 2]>::new();
    for (side, run) in runs.into_iter().enumerate() {
        for operator in &run.training.operators {
            by_name.entry(&operator.op).or_default()[side] = Some(operator);
        }
    }
    let changes = by_name.into_iter().map(|(op, sides)| {
        let difference = |figure: fn(&OperatorSummary) -> f64| {
            let [a, b] = sides.map(|side| side.map_or(0.0, figure));
            b - a
        };
        OperatorChange {
            op: op.to_owned(),
            change_ms: difference(OperatorSummary::total_ms),
            forward_change_ms: difference(|operator| operator.forward_ms),
            backward_change_ms: difference(|operator| operator.backward_ms),
            calls_change: difference(|operator| operator.calls),
            sides: sides.map(Option::<&_>::cloned),
        }
    });
    let mut changes: Vec<_> = changes.collect();
    changes.sort_by(|a, b| b.change_ms.abs().total_cmp(&a.change_ms.abs()));
    Some(changes)
}

/// Says why operators are not compared, if only one run has them.
pub(super) fn one_sided_note(runs: [&Summary; 2]) -> Option<String> {
    let without = match runs.map(|run| run.training.operators.is_empty()) {
        [true, false] => "A",
        [false, true] => "B",
        _ => return None,
    };
    Some(format!(
        "{without} has no record of its operators, so they are not compared."
    ))
}

pub(super) fn write(page: &mut Page, runs: [&Summary; 2], work: &str) {
    let Some(changes) = changes(runs) else {
        return;
    };
    let mut table = super::table::time_table(&format!("Operators, ms per {work}"), "calls");
    for OperatorChange { op, sides, .. } in changes.iter().take(MAX_ROWS) {
        let sides = sides.each_ref().map(Option::as_ref);
        let [a, b] = sides.map(|side| cell::millis(side.map(OperatorSummary::total_ms)));
        let row = table.row([op.clone(), a, b]);
        let [Some(a), Some(b)] = sides else {
            row.note = format!("only in {}", sides[0].map_or("B", |_| "A"));
            continue;
        };
        row.cells.extend([
            change(a.total_ms(), b.total_ms()),
            change(a.forward_ms, b.forward_ms),
            change(a.backward_ms, b.backward_ms),
            change(a.calls, b.calls),
        ]);
    }
    page.section("Operators").table(table);
    if changes.len() > MAX_ROWS {
        let hidden = changes.len() - MAX_ROWS;
        page.paragraph(format!(
            "and {hidden} that changed less, which are in the HTML and JSON reports"
        ));
    }
    page.paragraph("Forward times are apportioned.");
}
