//! The memory tables of the report.

use candle_meter_record::{DEFAULT_PHASE, sort};

use super::cell;
use crate::{Column, MemorySummary, Page, Summary, Table};

/// Only the phases with the highest peaks are listed.
const MAX_PHASES: usize = 5;

pub(super) fn write(page: &mut Page, summary: &Summary) {
    let mut table = Table::new(Column::names("Memory", 24), [("size", 10), ("share", 6)]);
    if let Some(memory) = &summary.memory {
        add_parts(&mut table, memory);
    }
    let phases = summary
        .phases
        .iter()
        .filter(|phase| phase.path != DEFAULT_PHASE);
    let mut peaks: Vec<_> = phases
        .filter_map(|phase| Some((phase.memory?.peak_bytes, &phase.path)))
        .collect();
    sort::by(&mut peaks, |a, b| b.0.cmp(&a.0));
    for &(bytes, path) in peaks.iter().take(MAX_PHASES) {
        let cells = [
            format!("peak of {path}"),
            cell::bytes(Some(bytes)),
            String::new(),
        ];
        table.row(cells).note = "measured".to_owned();
    }
    if let Some(memory) = &summary.memory {
        add_measured_peak(&mut table, memory);
        page.section("Memory").table(table);
        if let Some(place) = place_of_peak(memory) {
            page.paragraph(place);
        }
    } else if !peaks.is_empty() && summary.inference.is_none() {
        page.section("Memory").table(table);
    }
}

fn add_parts(table: &mut Table, memory: &MemorySummary) {
    let counted = if memory.largest_tensors.is_empty() {
        "modelled"
    } else {
        "counted"
    };
    let (activations, peak) = match memory.recomputed_blocks {
        0 => (counted.to_owned(), String::new()),
        blocks => (
            format!("{counted}; blocks recomputed: {blocks}"),
            format!(
                "{} without recomputation",
                cell::bytes(Some(memory.unplanned_peak_bytes))
            ),
        ),
    };
    // Rows that most runs do not have.
    let if_any = |bytes: u64| (bytes > 0).then_some(Some(bytes));
    for (name, bytes, basis) in [
        ("parameters", Some(Some(memory.parameter_bytes)), "counted"),
        ("frozen weights", if_any(memory.frozen_bytes), "counted"),
        ("gradients", Some(Some(memory.gradient_bytes)), "counted"),
        (
            "optimizer",
            Some(memory.optimizer_bytes),
            if memory.optimizer_is_counted {
                "counted"
            } else {
                "modelled"
            },
        ),
        ("other", Some(memory.other_bytes), "measured"),
        (
            "activations",
            Some(Some(memory.activation_bytes)),
            &activations,
        ),
        ("transient", Some(Some(memory.transient_bytes)), "modelled"),
        (
            "unexplained",
            if_any(memory.unexplained_bytes),
            "measured in training steps",
        ),
        (
            "outside training",
            if_any(memory.outside_training_bytes),
            "measured, beyond the peak of training",
        ),
        ("peak", Some(Some(memory.peak_bytes)), &peak),
    ] {
        let Some(bytes) = bytes else { continue };
        let share = bytes.map(|bytes| cell::share(bytes as f64, memory.peak_bytes as f64));
        let row = table.row([
            name.to_owned(),
            cell::bytes(bytes),
            share.unwrap_or_default(),
        ]);
        row.note = bytes.map_or("", |_| basis).to_owned();
    }
}

fn add_measured_peak(table: &mut Table, memory: &MemorySummary) {
    let (name, note) = match memory.measured_peak_of.as_deref() {
        None => return,
        Some("process") => ("resident peak", "measured, with code and freed memory"),
        Some("metal") => ("device's peak", "the most seen on the Metal device"),
        Some(_) => ("pool's peak", "measured by CUDA"),
    };
    let cells = [
        name.to_owned(),
        cell::bytes(memory.measured_peak_bytes),
        String::new(),
    ];
    table.row(cells).note = note.to_owned();
}

fn place_of_peak(memory: &MemorySummary) -> Option<String> {
    let largest = memory.largest_tensors.first()?;
    let name = |name: &str| cell::name(name, 60).trim_end().to_owned();
    let place = match memory
        .peak_layer
        .as_deref()
        .zip(memory.peak_operator.as_deref())
    {
        Some((layer, op)) => format!("the backward pass of `{}` in `{}`", name(op), name(layer)),
        None => "the optimizer's update".to_owned(),
    };
    Some(format!(
        "The account peaks in {place}. The largest activations are {} of `{}` in `{}`.",
        cell::bytes(Some(largest.bytes)),
        name(&largest.op),
        name(&largest.layer),
    ))
}
