//! The report's advice, and the settings and the kernel's work that it rests on.

use super::cell;
use crate::{Column, Page, RuntimeSummary, Summary, Table};

/// Adds a table of the savings, and then each item in full.
pub fn advice(page: &mut Page, summary: &Summary) {
    if summary.advice.is_empty() {
        return;
    }
    let mut table = Table::of([
        Column::names("Advice", 20),
        Column::figures("saves", 6),
        Column::names("most of all in", 60),
    ]);
    for advice in &summary.advice {
        let saving = cell::percent(advice.saving_percent);
        table.row([
            advice.code.clone(),
            saving,
            advice.layer.clone().unwrap_or_default(),
        ]);
    }
    page.section("Advice").table(table);
    if summary
        .advice
        .iter()
        .any(|advice| advice.saving_percent.is_some())
    {
        page.paragraph(
            "Each saving is predicted for that change alone. They overlap, so they do not add up.",
        );
    }
    if summary.advice.iter().any(|advice| advice.example.is_some()) {
        page.paragraph("The code needs `use candle_core::*` and `use candle_nn::{Optimizer, ParamsAdamW, VarBuilder}`.");
    }
    for advice in &summary.advice {
        page.section("")
            .paragraph(format!("advice[{}]: {}", advice.code, advice.message));
        if let Some(example) = &advice.example {
            page.code(example);
        }
    }
}

/// One line with the threads, candle's features and the allocator. `None` if the run has no header.
pub fn settings(runtime: &RuntimeSummary) -> Option<String> {
    let threads = Some(runtime.threads).filter(|&threads| threads > 0)?;
    let mut parts = vec![format!(
        "{threads} thread{}",
        if threads == 1 { "" } else { "s" }
    )];
    if let Some(cpus) = runtime.allowed_cpus {
        parts[0] += &format!(" for {cpus} CPU{}", if cpus == 1.0 { "" } else { "s" });
    }
    parts.push(match &runtime.candle_features[..] {
        [] => "candle with no features".to_owned(),
        features => format!("candle with {}", features.join(" and ")),
    });
    parts.extend((runtime.targets_avx2 == Some(true)).then(|| "compiled for AVX2".to_owned()));
    parts.extend(
        runtime
            .allocator
            .as_ref()
            .map(|name| format!("{name} allocator")),
    );
    parts.extend(
        runtime
            .variables
            .iter()
            .map(|(name, value)| format!("{name}={value}")),
    );
    Some(parts.join(", "))
}

pub(super) fn load(runtime: &RuntimeSummary) -> Option<String> {
    let busy = runtime
        .busy_cpus
        .map(|cpus| format!(", {cpus:.1} CPUs busy"));
    Some(format!(
        "{} page faults and {} ms of system time a step{}",
        cell::count(Some(runtime.page_faults?)),
        cell::millis(runtime.system_ms),
        busy.unwrap_or_default(),
    ))
}
