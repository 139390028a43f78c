//! The outcome for people: plain text for a terminal, and Markdown for a pull request.

use std::collections::HashSet;

use candle_meter_analysis::cell;

use super::phrases::{percent, verdict_reason};
use crate::gate::outcome::{Change, Outcome, Renamed, Unmatched, Verdict};

/// The most items in one list. Names have at most a few kB, so this keeps a step summary under
/// GitHub's limit of 1 MiB.
const MAX_LISTED: usize = 20;
const COLUMNS: [&str; 6] = [
    "Layer",
    "Measure",
    "Change",
    "Base → head",
    "Detectable change",
    "Operators",
];

/// The outcome as plain text.
pub fn text(outcome: &Outcome) -> String {
    let verdict = outcome.verdict.to_string().to_uppercase();
    let mut lines = vec![format!("{verdict}: {}", verdict_reason(outcome))];
    lines.extend(outcome.step.as_ref().map(Change::describe));
    lines.extend(sensitivity(outcome).into_iter().chain(advice(outcome)));
    let lists = change_lists(outcome, |change| change.explain("\n    "));
    for (title, items) in lists.chain(layer_lists(outcome, cell::printable)) {
        lines.push(format!("\n{title}"));
        let shown = items.iter().take(MAX_LISTED);
        lines.extend(shown.map(|item| format!("  - {item}")));
        lines.extend(truncation_note(&items));
    }
    lines.extend(outcome.notes.iter().map(|note| format!("\n{note}")));
    lines.join("\n") + "\n"
}

/// The outcome in GitHub's Markdown.
pub fn markdown(outcome: &Outcome) -> String {
    let heading = format!("## candle-meter: {}", outcome.verdict);
    let mut blocks = vec![heading, verdict_reason(outcome)];
    if let Some(step) = &outcome.step {
        let (relative, values) = (step.relative(), step.base_to_head());
        blocks.push(format!("Step time: {relative}, {values}."));
    }
    blocks.extend(sensitivity(outcome).into_iter().chain(advice(outcome)));
    for (title, rows) in change_lists(outcome, table_row) {
        let table = table(&rows[..rows.len().min(MAX_LISTED)]);
        blocks.push(format!("### {title}\n\n{table}"));
        blocks.extend(truncation_note(&rows));
    }
    for (title, items) in layer_lists(outcome, cell::code) {
        let shown = items[..items.len().min(MAX_LISTED)].join("\n- ");
        blocks.push(format!("### {title}\n\n- {shown}"));
        blocks.extend(truncation_note(&items));
    }
    blocks.extend(outcome.notes.iter().cloned());
    blocks.join("\n\n") + "\n"
}

/// The last column is left out if it is empty.
fn table(rows: &[[String; 6]]) -> String {
    let has_operators = rows.iter().any(|[.., operators]| !operators.is_empty());
    let width = COLUMNS.len() - usize::from(!has_operators);
    let header = COLUMNS[..width].join(" | ");
    let mut lines = vec![format!("| {header} |"), "|---".repeat(width) + "|"];
    lines.extend((rows.iter()).map(|row| format!("| {} |", row[..width].join(" | "))));
    lines.join("\n")
}

fn table_row(change: &Change) -> [String; 6] {
    let (layer, label) = (cell::code(&change.layer), change.label());
    let (relative, values) = (change.relative(), change.base_to_head());
    let detectable = change.detectable.map(percent).unwrap_or_default();
    let operators = change.causes(cell::code).unwrap_or_default();
    [layer, label, relative, values, detectable, operators]
}

/// What the user can do about an inconclusive result, or about a new layer that fails.
fn advice(outcome: &Outcome) -> Option<String> {
    if let Some((more, seconds)) = outcome.more_pairs.zip(outcome.seconds) {
        let total = outcome.pairs.saturating_add(more);
        // Allow 50% more time, because pairs vary on a busy machine.
        let minutes = 1.5 * seconds * total as f64 / outcome.pairs as f64 / 60.0;
        let minutes = minutes.ceil().max(1.0);
        return Some(format!(
            "About {more} more pairs would settle it: give --pairs {total} --time-limit {minutes}m."
        ));
    }
    let added: HashSet<_> = outcome.added.iter().map(|added| &added.layer).collect();
    let is_added_time = |change: &Change| {
        change.unit() == Some("ms") && !change.budget && added.contains(&change.layer)
    };
    let advice = "A new layer adds time. If that is intended, give --accept with its path.";
    let applies = outcome.regressions.iter().any(is_added_time);
    applies.then(|| advice.to_owned())
}

/// The smallest changes that this comparison could detect.
fn sensitivity(outcome: &Outcome) -> Option<String> {
    let in_layers = percent(outcome.detectable_in_layers?);
    let in_step = match outcome.step.as_ref().and_then(|step| step.detectable) {
        Some(change) => format!(", and {} in the step", percent(change)),
        None => String::new(),
    };
    Some(format!(
        "This run could have detected {in_layers} in a typical layer{in_step}. Ranges are 98% confidence intervals."
    ))
}

/// A list's title and its items.
type List<T = String> = (&'static str, Vec<T>);

/// The lists of changes that are not empty.
fn change_lists<T>(outcome: &Outcome, show: fn(&Change) -> T) -> impl Iterator<Item = List<T>> {
    let unsettled = match outcome.verdict {
        Verdict::Regression => &[],
        _ => &*outcome.unsettled,
    };
    let lists = [
        ("Regressions", &*outcome.regressions),
        ("Slower, but the step is faster", &outcome.offset),
        ("Too noisy to decide", unsettled),
        ("Improvements", &outcome.improvements),
    ];
    let lists = lists.into_iter().filter(|(_, changes)| !changes.is_empty());
    lists.map(move |(title, changes)| (title, changes.iter().map(show).collect()))
}

/// The lists of added, removed, renamed and accepted layers that are not empty.
fn layer_lists(outcome: &Outcome, escape: fn(&str) -> String) -> impl Iterator<Item = List> {
    let with_cost = |layer: &Unmatched| {
        let time = layer.ms.map(|ms| cell::millis(Some(ms)) + " ms, ");
        let (path, time) = (escape(&layer.layer), time.unwrap_or_default());
        let bytes = cell::bytes(Some(layer.activation_bytes));
        format!("{path}: {time}{bytes} of activations")
    };
    let rename = |Renamed { from, to }: &Renamed| format!("{} → {}", escape(from), escape(to));
    let added = outcome.added.iter().map(with_cost);
    let removed = outcome.removed.iter().map(with_cost);
    let renamed = outcome.renamed.iter().map(rename);
    let accepted = outcome.accepted.iter().map(|path| escape(path));
    let lists: [List; 4] = [
        ("Added layers", added.collect()),
        ("Removed layers", removed.collect()),
        ("Renamed layers", renamed.collect()),
        ("Accepted layers", accepted.collect()),
    ];
    lists.into_iter().filter(|(_, items)| !items.is_empty())
}

fn truncation_note<T>(items: &[T]) -> Option<String> {
    let hidden = items.len().saturating_sub(MAX_LISTED);
    (hidden > 0).then(|| format!("And {hidden} more, which --format json lists."))
}
