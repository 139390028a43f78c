//! Builds the report of a run as a [`Page`]. This file sets the order of the sections and writes
//! the first ones, and each submodule writes one of the others.

mod advice;
pub mod cell;
pub mod cost;
mod energy;
mod forecast;
mod health;
mod inference;
mod kinds;
mod layer_tree;
mod layers;
mod memory;
mod operators;
mod phases;
mod ranks;
mod values;

use std::fmt::{self, Display, Formatter};

use candle_meter_record::{Basis, Clock, DEFAULT_PHASE, Gradients};

pub use self::advice::{advice, settings};
pub use self::values::values;
use crate::{Column, Page, Series, Steps, Summary, Table};

/// What a report says of a run that has no end.
pub const INCOMPLETE: &str = "INCOMPLETE: the run is still going, or it was killed or panicked.";
const BAR_WIDTH: f64 = 40.0;

impl Display for Summary {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        page(self).fmt(f)
    }
}

/// The whole report of one run.
pub fn page(summary: &Summary) -> Page {
    let mut page = Page::default();
    if !summary.verdict.is_empty() {
        page.paragraph(&*summary.verdict);
    }
    introduction(page.section(""), summary);
    values(&mut page, summary);
    if !summary.training.layers.is_empty() {
        breakdown(&mut page, &summary.training);
        let rows = &summary.training.layers;
        layers::write(page.section("Layers"), "Layers, ms per step", rows);
        operators::write(&mut page, summary);
        health::write(&mut page, rows);
    }
    later_sections(&mut page, summary);
    advice(&mut page, summary);
    for (index, finding) in summary.findings.iter().enumerate() {
        let title = if index == 0 { "Findings" } else { "" };
        page.section(title).paragraph(finding.to_string());
    }
    page
}

/// Adds the run's title and headline figures.
pub fn introduction(page: &mut Page, summary: &Summary) {
    page.paragraph(title(summary));
    if !summary.complete {
        page.paragraph(INCOMPLETE);
    }
    if let Some(scope) = ranks::scope(summary) {
        page.paragraph(scope);
    }
    if summary.training.steps > 0 {
        page.paragraph(step_counts(summary))
            .paragraph(figures(&summary.training));
    }
    for line in [settings(&summary.runtime), advice::load(&summary.runtime)]
        .into_iter()
        .flatten()
    {
        page.paragraph(line);
    }
    if let Some(parameters) = summary.gradients.as_ref().and_then(untrained) {
        page.paragraph(parameters);
    }
}

/// Adds the sections between the layer table and the findings.
pub fn later_sections(page: &mut Page, summary: &Summary) {
    kinds::write(page, &summary.training);
    if let Some(benchmark) = &summary.inference {
        inference::write(page, benchmark);
    }
    memory::write(page, summary);
    phases::write(page, summary);
    ranks::write(page, summary);
    energy::write(page, summary);
    if let Some(total) = &summary.cost {
        cost::write(page, total, summary);
    }
    forecast::write(page, summary);
    let (spans, points) = (summary.dropped_spans, summary.dropped_metric_points);
    if spans > 0 || points > 0 {
        let lost = format!("Not exported: {spans} spans and {points} metric points.");
        page.section("Export").paragraph(lost);
    }
}

/// The run's name, device, length and tags.
pub fn title(summary: &Summary) -> String {
    let mut title = format!("{} on {}", summary.name, summary.device);
    if let Some(name) = &summary.device_name {
        title += &format!(" ({name})");
    }
    title += &format!(", {}", cell::duration(summary.duration_s));
    title += match summary.clock {
        Clock::Device => ", device clock",
        _ => ", host clock",
    };
    for (key, value) in &summary.tags {
        title += &format!(", {key}={value}");
    }
    title
}

fn step_counts(summary: &Summary) -> String {
    let steps = &summary.training;
    let mut counts = format!(
        "{} step{}",
        steps.steps,
        if steps.steps == 1 { "" } else { "s" }
    );
    if summary.first_step > 0 {
        counts += &format!(" from step {}", summary.first_step);
    }
    if let Some(total) = summary.total_steps {
        counts += &format!(" of {total}");
    }
    counts += &format!(
        ": {} detailed, {} warm-up",
        steps.detailed_steps, steps.warmup_steps
    );
    if let Some(phase) = summary
        .phase(DEFAULT_PHASE)
        .filter(|phase| phase.other_steps > 0)
    {
        counts += &format!(", and {} more with no backward pass", phase.other_steps);
    }
    if summary.dropped > 0 {
        counts += &format!(", {} dropped", summary.dropped);
    }
    if summary.stray_layer_calls > 0 {
        counts += &format!(
            ", {} layer calls on other threads",
            summary.stray_layer_calls
        );
    }
    counts
}

fn figures(steps: &Steps) -> String {
    let (median, p95) = (
        cell::millis(steps.step_ms.median),
        cell::millis(steps.step_ms.p95),
    );
    let mut figures = vec![format!("median {median} ms, p95 {p95} ms")];
    for (rate, unit) in [
        (steps.samples_per_s, "samples"),
        (steps.tokens_per_s, "tokens"),
    ] {
        figures.extend(rate.map(|rate| format!("{} {unit}/s", cell::count(Some(rate)))));
    }
    figures.extend(first_to_last(steps.loss).map(|loss| format!("loss {loss}")));
    figures.join(", ")
}

fn first_to_last(series: Series) -> Option<String> {
    let first = cell::number(Some(series.first?));
    Some(format!("{first} → {}", cell::number(series.last)))
}

/// Counts the parameters that do not train. Returns `None` if they all do.
fn untrained(gradients: &Gradients) -> Option<String> {
    let groups = [
        (gradients.lost, "cut off", &[][..]),
        (gradients.frozen, "frozen", &gradients.frozen_names),
        (gradients.unused, "unused", &gradients.unused_names),
    ];
    let count = |elements: u64| cell::count(Some(elements as f64));
    let describe = |(elements, status, names): (u64, _, &[String])| match names {
        [] => format!(", {} {status}", count(elements)),
        _ => format!(", {} {status} (`{}`)", count(elements), names.join("`, `")),
    };
    let groups: String = groups
        .into_iter()
        .filter(|&(elements, ..)| elements > 0)
        .map(describe)
        .collect();
    let trained = count(gradients.trained);
    (!groups.is_empty()).then(|| format!("Parameters: {trained} trained{groups}"))
}

fn breakdown(page: &mut Page, steps: &Steps) {
    let whole_ms = steps.breakdown_ms.total();
    let host_parts = steps.host_breakdown_ms.map(|host| host.named());
    let title = if steps.steps == steps.warmup_steps {
        "Warm-up step"
    } else {
        "Mean step"
    };
    let host_column = host_parts.and(Some(("host ms", 9)));
    let columns = [("ms", 9), ("share", 6)].into_iter().chain(host_column);
    let mut table = Table::new(Column::names(title, 12), columns);
    for (index, (name, part_ms)) in steps.breakdown_ms.named().into_iter().enumerate() {
        let share = part_ms.map_or(String::new(), |part_ms| cell::share(part_ms, whole_ms));
        let row = table.row([name.to_owned(), cell::millis(part_ms), share]);
        (row.cells).extend(host_parts.map(|host_parts| cell::millis(host_parts[index].1)));
        let filled = (part_ms.unwrap_or(0.0) / whole_ms).clamp(0.0, 1.0);
        row.note = "█".repeat((filled * BAR_WIDTH).round() as usize);
        if name == "data" && steps.data_basis == Basis::Apportioned {
            row.note = format!("{}  (apportioned)", row.note).trim().to_owned();
        }
    }
    page.section("The step").table(table);
}
