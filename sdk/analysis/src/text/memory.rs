//! The memory table of the report.

use super::cell;
use crate::{Column, MemorySummary, Page, Table};

pub(super) fn write(page: &mut Page, memory: &MemorySummary) {
    let activations = match memory.recomputed_blocks {
        0 => "counted".to_owned(),
        blocks => format!("counted; blocks recomputed: {blocks}"),
    };
    let peak = match memory.recomputed_blocks {
        0 => "modelled".to_owned(),
        _ => format!(
            "modelled; {} without recomputation",
            cell::bytes(Some(memory.unplanned_peak_bytes))
        ),
    };
    let mut table = Table::new(Column::names("Memory", 14), [("", 10), ("share", 6)]);
    for (name, bytes, basis) in [
        ("parameters", Some(memory.parameter_bytes), "counted"),
        ("gradients", Some(memory.gradient_bytes), "counted"),
        ("optimizer", memory.optimizer_bytes, "counted"),
        (
            "other",
            memory.other_bytes,
            "measured between the first steps",
        ),
        ("activations", Some(memory.activation_bytes), &activations),
        ("transient", Some(memory.transient_bytes), "modelled"),
        ("peak", Some(memory.peak_bytes), &peak),
    ] {
        let share = bytes.map(|bytes| cell::share(bytes as f64, memory.peak_bytes as f64));
        let row = table.row([
            name.to_owned(),
            cell::bytes(bytes),
            share.unwrap_or_default(),
        ]);
        row.note = bytes.map_or("", |_| basis).to_owned();
    }
    if let Some(source) = memory.measured_peak_of.as_deref() {
        let cells = [
            "measured peak".to_owned(),
            cell::bytes(memory.measured_peak_bytes),
            String::new(),
        ];
        table.row(cells).note = match source {
            "process" => "of the whole process, with its code".to_owned(),
            "metal" => "the most seen on the Metal device".to_owned(),
            _ => "of the CUDA pool".to_owned(),
        };
    }
    page.section("Memory").table(table);
}
