//! Compares two runs side by side: their totals, each layer's own time, and their operators.

mod basis;
mod operators;
mod table;
mod totals;

use std::collections::HashMap;

use candle_meter_analysis::cell::change;
use candle_meter_analysis::{LayerSummary, Page, Summary, cell, text};
use candle_meter_record::UNTRACKED;
use serde::Serialize;

pub(crate) use self::basis::Basis;
use self::basis::Difference;
use self::operators::OperatorChange;
pub(crate) use self::totals::totals;
use crate::main_steps::with_main_steps;

/// The most layers that the text and Markdown reports show: those that changed most.
const MAX_ROWS: usize = 40;

/// The most settings that the verdict names.
const MAX_NAMED: usize = 4;
const MIN_SHARED: f64 = 0.3;

/// A layer in the first run and in the second. At least one has it.
type Pair<'a> = [Option<&'a LayerSummary>; 2];

/// The report that compares two runs, which it calls A and B.
pub fn compare(runs: [&Summary; 2]) -> Page {
    let [(a, of_a), (b, of_b)] = runs.map(|run| with_main_steps(run.clone()));
    let (runs, mut page) = ([&a, &b], Page::default());
    page.paragraph(verdict(runs));
    for (name, phase) in [("A", of_a), ("B", of_b)] {
        if let Some(phase) = phase {
            page.paragraph(format!(
                "{name} does not train, so its steps are those of `{phase}`."
            ));
        }
    }
    for (name, run) in ["A", "B"].into_iter().zip(runs) {
        page.section("")
            .paragraph(format!("{name}: {}", text::title(run)));
        if !run.complete {
            page.paragraph(text::INCOMPLETE);
        }
        page.paragraph(&*run.verdict);
        if !run.advice.is_empty() {
            page.paragraph(format!("Its advice is in the report of {name} alone."));
        }
    }
    totals(&mut page, runs);
    let basis = Basis::of(runs);
    let scaled = [&a, &basis.scaled(&b)];
    layers(&mut page, scaled, &basis.work_of_a());
    operators::write(&mut page, scaled, &basis.work_of_a());
    for (name, run) in ["A", "B"].into_iter().zip(runs) {
        for finding in &run.findings {
            page.section("").paragraph(format!("In {name}, {finding}"));
        }
    }
    page
}

/// The JSON report of two runs: an array of their summaries, in which the second also says how it
/// differs from the first.
pub fn compare_for_json(runs: [&Summary; 2]) -> impl Serialize {
    #[derive(Serialize)]
    struct Compared<'a> {
        #[serde(flatten)]
        summary: &'a Summary,
        differences: Vec<Difference>,
        compared_per: &'static str,
        operator_changes: Option<Vec<OperatorChange>>,
    }
    let basis = Basis::of(runs);
    let second = Compared {
        summary: runs[1],
        differences: Difference::between(runs),
        compared_per: basis.unit,
        operator_changes: operators::changes([runs[0], &basis.scaled(runs[1])]),
    };
    (runs[0], second)
}

pub(crate) fn verdict(runs: [&Summary; 2]) -> String {
    let [Some(a), Some(b)] = runs.map(|run| run.training.step_ms.median) else {
        return "The steps cannot be compared, as one of the runs has none.".to_owned();
    };
    let basis = Basis::of(runs);
    let (a, b) = (a / basis.work[0], b / basis.work[1]);
    let (subject, [from, to]) = match basis.is_step() {
        true => ("step".to_owned(), [a, b].map(|ms| cell::duration(ms / 1e3))),
        false => (
            format!("time per {}", basis.unit),
            [a, b].map(|ms| cell::metric(Some(ms / 1e3), "s")),
        ),
    };
    let mut verdict = format!(
        "From A to B the {subject} goes from {from} to {to} ({})",
        change(a, b)
    );
    let scaled = [runs[0], &basis.scaled(runs[1])];
    let pairs = pairs(scaled);
    // The layers' times are means, so they explain the median's change only if their sum shares it.
    let is_shared =
        pairs.iter().map(own_change_ms).sum::<f64>() / ((b - a) * basis.work[0]) > MIN_SHARED;
    let same_way = |pair: &&Pair<'_>| is_shared && own_change_ms(pair) * (b - a) > 0.0;
    if let Some(pair) = pairs.iter().find(same_way) {
        verdict += &format!(", most of all in `{}`", path(pair));
        if let Some(op) = operator_behind(scaled, &pairs, b - a) {
            verdict += &format!(" and in the operator `{}`", cell::name(&op, 24).trim_end());
        }
    }
    let differences = Difference::between(runs);
    let describe = |difference: &Difference| {
        let [a, b] = difference
            .values()
            .map(|value| cell::name(&value, 24).trim_end().to_owned());
        format!("{} ({a} → {b})", difference.setting)
    };
    let mut named: Vec<_> = differences.iter().take(MAX_NAMED).map(describe).collect();
    named.extend((differences.len() > MAX_NAMED).then(|| "more".to_owned()));
    match &named[..] {
        [] => verdict + ".",
        [one] => format!("{verdict}. They differ in {one}."),
        [some @ .., last] => format!("{verdict}. They differ in {} and {last}.", some.join(", ")),
    }
}

/// The operator that changed most in the same direction as the step. There is none if untracked
/// work, or a row with no operators such as `(data)`, changed more.
fn operator_behind(
    runs: [&Summary; 2],
    layers: &[Pair<'_>],
    step_change_ms: f64,
) -> Option<String> {
    let mut changes = operators::changes(runs)?.into_iter();
    let largest = changes.find(|operator| operator.change_ms * step_change_ms > 0.0)?;
    let changed_more = |pair: &Pair<'_>| {
        let mut sides = pair.iter().flatten();
        sides.all(|row| row.operators.is_empty()) && own_change_ms(pair) / largest.change_ms > 1.0
    };
    (largest.op != UNTRACKED && !layers.iter().any(changed_more)).then_some(largest.op)
}

fn layers(page: &mut Page, runs: [&Summary; 2], work: &str) {
    let pairs = pairs(runs);
    if pairs.is_empty() {
        return;
    }
    let mut table = table::time_table(&format!("Layers, own ms per {work}"), "retained");
    for pair in pairs.iter().take(MAX_ROWS) {
        let [a, b] = pair.map(|layer| cell::millis(layer.map(|layer| layer.self_ms)));
        let row = table.row([path(pair).to_owned(), a, b]);
        let [Some(a), Some(b)] = *pair else {
            row.note = format!("only in {}", pair[0].map_or("B", |_| "A"));
            continue;
        };
        let figures: [fn(&LayerSummary) -> Option<f64>; 4] = [
            |layer| Some(layer.self_ms),
            |layer| Some(layer.self_forward_ms),
            |layer| layer.self_backward_ms,
            |layer| Some(layer.activation_bytes? as f64),
        ];
        let change = |figure: fn(_) -> Option<f64>| Some(change(figure(a)?, figure(b)?));
        row.cells
            .extend(figures.map(|figure| change(figure).unwrap_or_default()));
    }
    page.section("Layers").table(table);
    if pairs.len() > MAX_ROWS {
        let hidden = pairs.len() - MAX_ROWS;
        page.paragraph(format!(
            "and {hidden} that changed less, which are in the HTML report"
        ));
    }
}

/// The layers of both runs, matched by path, with the largest change in own time first.
fn pairs([a, b]: [&Summary; 2]) -> Vec<Pair<'_>> {
    let [a, b] = [a, b].map(|run| &run.training.layers);
    let mut of_b: HashMap<_, _> = b.iter().map(|layer| (&layer.path, layer)).collect();
    let mut pairs: Vec<_> = a
        .iter()
        .map(|layer| [Some(layer), of_b.remove(&layer.path)])
        .collect();
    let added = b.iter().filter(|layer| of_b.contains_key(&layer.path));
    pairs.extend(added.map(|layer| [None, Some(layer)]));
    pairs.sort_by(|a, b| own_change_ms(b).abs().total_cmp(&own_change_ms(a).abs()));
    pairs
}

fn own_change_ms(pair: &Pair<'_>) -> f64 {
    let [a, b] = pair.map(|layer| layer.map_or(0.0, |layer| layer.self_ms));
    b - a
}

fn path<'a>([a, b]: &Pair<'a>) -> &'a str {
    a.or(*b).map_or("", |layer| &layer.path)
}
