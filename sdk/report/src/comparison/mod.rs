//! Compares two runs side by side: their totals, each layer's own time, and their operators.

mod operators;
mod table;

use std::collections::HashMap;

use candle_meter_analysis::cell::change;
use candle_meter_analysis::{Column, LayerSummary, Page, Summary, Table, cell, text};
use candle_meter_record::UNTRACKED;
use serde::Serialize;

use self::operators::OperatorChange;
use crate::main_steps::with_main_steps;

/// The most layers that the text and Markdown reports show: those that changed most.
const MAX_ROWS: usize = 40;

type Figure = fn(&Summary) -> Option<f64>;
type Show = fn(Option<f64>) -> String;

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
        page.paragraph(&*run.verdict);
        if !run.advice.is_empty() {
            page.paragraph(format!("Its advice is in the report of {name} alone."));
        }
    }
    totals(&mut page, runs);
    layers(&mut page, runs);
    operators::write(&mut page, runs);
    for (name, run) in ["A", "B"].into_iter().zip(runs) {
        for finding in &run.findings {
            page.section("").paragraph(format!("In {name}, {finding}"));
        }
    }
    page
}

/// The JSON report of two runs: an array of their summaries, in which the second also says how its
/// operators differ from the first's.
pub fn compare_for_json(runs: [&Summary; 2]) -> impl Serialize {
    #[derive(Serialize)]
    struct Compared<'a> {
        #[serde(flatten)]
        summary: &'a Summary,
        operator_changes: Option<Vec<OperatorChange<'a>>>,
    }
    let second = Compared {
        summary: runs[1],
        operator_changes: operators::changes(runs),
    };
    (runs[0], second)
}

pub(crate) fn verdict(runs: [&Summary; 2]) -> String {
    let [Some(a), Some(b)] = runs.map(|run| run.training.step_ms.median) else {
        return "The steps cannot be compared, as one of the runs has none.".to_owned();
    };
    let [from, to] = [a, b].map(|ms| cell::duration(ms / 1e3));
    let mut verdict = format!(
        "From A to B the step goes from {from} to {to} ({})",
        change(a, b)
    );
    let pairs = pairs(runs);
    let same_way = |pair: &&Pair<'_>| own_change_ms(pair) * (b - a) > 0.0;
    if let Some(pair) = pairs.iter().find(same_way) {
        verdict += &format!(", most of all in `{}`", path(pair));
        if let Some(op) = operator_behind(runs, &pairs, b - a) {
            verdict += &format!(" and in the operator `{}`", cell::name(op, 24).trim_end());
        }
    }
    let [a, b] = runs.map(|run| run.runtime.threads);
    if a != b {
        verdict += &format!(". The threads go from {a} to {b}");
    }
    verdict + "."
}

/// The operator that changed most in the same direction as the step. There is none if untracked
/// work, or a row with no operators such as `(data)`, changed more.
fn operator_behind<'a>(
    runs: [&'a Summary; 2],
    layers: &[Pair<'_>],
    step_change_ms: f64,
) -> Option<&'a str> {
    let mut changes = operators::changes(runs)?.into_iter();
    let largest = changes.find(|operator| operator.change_ms * step_change_ms > 0.0)?;
    let changed_more = |pair: &Pair<'_>| {
        let mut sides = pair.iter().flatten();
        sides.all(|row| row.operators.is_empty()) && own_change_ms(pair) / largest.change_ms > 1.0
    };
    (largest.op != UNTRACKED && !layers.iter().any(changed_more)).then_some(largest.op)
}

pub(crate) fn totals(page: &mut Page, runs: [&Summary; 2]) {
    let joules: Show = |joules| cell::metric(joules, "J");
    #[rustfmt::skip]
    let figures: [(_, Figure, Show); 17] = [
        ("median step, ms", |run| run.training.step_ms.median, cell::millis),
        ("mean step, ms", |run| run.training.step_ms.mean, cell::millis),
        ("p95 step, ms", |run| run.training.step_ms.p95, cell::millis),
        ("data, ms", |run| run.training.breakdown_ms.data, cell::millis),
        ("forward, ms", |run| run.training.breakdown_ms.forward, cell::millis),
        ("backward, ms", |run| run.training.breakdown_ms.backward, cell::millis),
        ("optimizer, ms", |run| run.training.breakdown_ms.optimizer, cell::millis),
        ("other, ms", |run| run.training.breakdown_ms.other, cell::millis),
        ("page faults a step", |run| run.runtime.page_faults, cell::count),
        ("system time, ms", |run| run.runtime.system_ms, cell::millis),
        ("busy CPUs", |run| run.runtime.busy_cpus, cell::number),
        ("samples/s", |run| run.training.samples_per_s, cell::count),
        ("tokens/s", |run| run.training.tokens_per_s, cell::count),
        ("last loss", |run| run.training.loss.last, cell::number),
        ("energy of a step", |run| run.training.joules_per_step, joules),
        ("energy of the run", |run| run.energy.total_j, joules),
        ("emissions", |run| run.emissions.kg_co2e, cell::carbon),
    ];
    let columns = [("A", 14), ("B", 14), ("change", 9)];
    let mut table = Table::new(Column::names("Figure", 20), columns);
    for (name, figure, show) in figures {
        let [a, b] = runs.map(figure);
        let change = a.zip(b).map(|(a, b)| change(a, b)).unwrap_or_default();
        if a.or(b).is_some() {
            table.row([name.to_owned(), show(a), show(b), change]);
        }
    }
    page.section("A against B").table(table);
    match runs.map(|run| text::settings(&run.runtime)) {
        [Some(a), Some(b)] if a == b => page.paragraph(format!("Both have {a}.")),
        [Some(a), Some(b)] => page
            .paragraph(format!("A has {a}."))
            .paragraph(format!("B has {b}.")),
        _ => page,
    };
    let [a, b] = runs.map(|run| (&run.device_name, run.clock, run.energy.basis));
    if a != b {
        page.paragraph(
            "The runs differ in their device, their clock, or how their energy is known.",
        );
    }
    if let Some(note) = operators::one_sided_note(runs) {
        page.paragraph(note);
    }
    page.paragraph(
        "One run of each cannot tell a small change from noise. `candle-meter gate` can.",
    );
}

fn layers(page: &mut Page, runs: [&Summary; 2]) {
    let pairs = pairs(runs);
    if pairs.is_empty() {
        return;
    }
    let mut table = table::time_table("Layers, own ms per step", "retained");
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
