//! The inference section of the report.

use super::cell;
use crate::{Column, InferenceSummary, Latency, Page, Table};

pub(super) fn write(page: &mut Page, inference: &InferenceSummary) {
    let plural = |count| if count == 1 { "" } else { "s" };
    let tokens = inference
        .new_tokens
        .map(|tokens| format!(" and {tokens} new token{}", plural(tokens)))
        .unwrap_or_default();
    let arrivals = inference.arrivals.as_deref().unwrap_or("back to back");
    page.section("Inference").paragraph(format!(
        "{} request{} with a batch of {}{tokens}, {arrivals}",
        inference.requests,
        plural(inference.requests as u64),
        inference.batch
    ));

    let columns = [
        ("p50", 9),
        ("p90", 9),
        ("p99", 9),
        ("per s", 7),
        ("energy", 9),
        ("emissions", 13),
    ];
    let mut table = Table::new(Column::names("Inference", 12), columns);
    let times = |name: &str, latency: &Latency| {
        let percentiles = [latency.p50, latency.p90, latency.p99].map(cell::duration);
        std::iter::once(name.to_owned()).chain(percentiles)
    };
    for (name, part, unit) in [
        (
            inference.new_tokens.map_or("forward", |_| "first token"),
            Some(&inference.forward),
            "sample",
        ),
        ("decode", inference.decode.as_ref(), "token"),
        ("generate", inference.generate.as_ref(), "token"),
    ] {
        let Some(part) = part else { continue };
        let figures = [
            cell::count(Some(part.throughput)),
            cell::metric(part.energy_j, "J"),
            cell::carbon(part.kg_co2e),
        ];
        let basis = part
            .energy_basis
            .map(|basis| format!(", {}", basis.name()))
            .unwrap_or_default();
        table.row(times(name, &part.latency_s).chain(figures)).note = format!("per {unit}{basis}");
    }
    if let Some(response) = &inference.response_s {
        table.row(times("response", response)).note = "with the wait in the queue".to_owned();
    }
    page.table(table);

    let last = inference.generate.as_ref().unwrap_or(&inference.forward);
    let peaks = [
        (last.memory.used_bytes, "used"),
        (last.memory.allocated_bytes, "allocated"),
        (last.memory.reserved_bytes, "reserved"),
    ];
    let peaks: Vec<_> = peaks
        .iter()
        .filter(|(bytes, _)| bytes.is_some())
        .map(|(bytes, how)| format!("{} {how}", cell::bytes(*bytes)))
        .collect();
    if !peaks.is_empty() {
        page.paragraph(format!("Peak memory: {}.", peaks.join(", ")));
    }
    if inference.idle_energy_j.is_some() {
        let [active, idle] = [inference.active_energy_j, inference.idle_energy_j]
            .map(|joules| cell::metric(joules, "J"));
        page.paragraph(format!(
            "The requests used {active}, and the waits between them {idle}."
        ));
    }
}
