//! The energy section of the report: the table of components, and the emissions below it.

use candle_meter_record::{Hardware, JOULES_PER_KWH, Scope};

use super::cell;
use crate::{Column, Component, Energy, GpuSummary, Page, Summary, Table};

/// Coverage above this is not mentioned, because the sensors always take a moment to start.
pub(super) const FULL_COVERAGE: f64 = 0.98;
const MAX_COMPONENTS: usize = 12;

pub(super) fn write(page: &mut Page, summary: &Summary) {
    let energy = &summary.energy;
    let Some(total_j) = energy.total_j else {
        return;
    };
    let columns = [("used", 9), ("share", 6), ("mean", 8), ("peak", 8)];
    let mut table = Table::new(Column::names("Energy", 12), columns);
    let figures = |name: &str, joules: Option<f64>, mean_w, peak_w| {
        let share = joules.map_or(String::new(), |joules| cell::share(joules, total_j));
        let [mean, peak] = [mean_w, peak_w].map(|watts| cell::metric(watts, "W"));
        [
            name.to_owned(),
            cell::metric(joules, "J"),
            share,
            mean,
            peak,
        ]
    };
    let components = grouped(&energy.components);
    for part in &components {
        let cells = figures(&part.name, part.joules, part.power_avg_w, part.power_peak_w);
        table.row(cells).note = note(part, summary.job.ranks.len());
    }
    let cells = figures(
        "total",
        Some(total_j),
        energy.power_avg_w,
        energy.power_peak_w,
    );
    table.row(cells).note = note_of_total(energy);
    page.section("Energy and emissions")
        .table(table)
        .section("");

    let methods = components.iter().map(method);
    let lines = [
        rates(summary),
        calibrations(energy),
        emissions(summary, total_j),
    ];
    for line in lines.into_iter().flatten().chain(methods) {
        page.paragraph(line);
    }
}

/// The components, or one sum for each kind of hardware if there are too many to list.
fn grouped(components: &[Component]) -> Vec<Component> {
    let sum_of = |(hardware, name): (Hardware, &str)| {
        let parts: Vec<_> = components
            .iter()
            .filter(|part| part.hardware == hardware)
            .collect();
        let sum = |figure: fn(&&Component) -> Option<f64>| {
            parts.iter().filter_map(figure).reduce(|a, b| a + b)
        };
        Some(Component {
            name: format!("{name} ×{}", parts.len()),
            joules: sum(|part| part.joules),
            power_avg_w: sum(|part| part.power_avg_w),
            basis: parts.iter().map(|part| part.basis).max()?,
            scope: parts.first()?.scope,
            shared: parts.iter().any(|part| part.shared),
            coverage: parts.iter().map(|part| part.coverage).fold(1.0, f64::min),
            method: "the JSON report lists each one".to_owned(),
            ..Component::default()
        })
    };
    let kinds = [
        (Hardware::Cpu, "cpu"),
        (Hardware::Ram, "ram"),
        (Hardware::Gpu, "gpu"),
    ];
    match components.len() > MAX_COMPONENTS {
        true => kinds.into_iter().filter_map(sum_of).collect(),
        false => components.to_vec(),
    }
}

fn note(part: &Component, ranks: usize) -> String {
    let scope = match part.scope {
        Scope::Process if ranks > 1 => "these processes",
        Scope::Process => "this process",
        _ if part.shared => "whole device, SHARED",
        _ => "whole device",
    };
    let mut note = format!("{}, {scope}", part.basis.name());
    if part.coverage < FULL_COVERAGE {
        note += &format!(", {:.0}% of the time", 100.0 * part.coverage);
    }
    note
}

fn note_of_total(energy: &Energy) -> String {
    let weakest = energy.basis.unwrap_or_default();
    let mut note = cell::basis(weakest, energy.modelled_j, energy.total_j);
    if energy.too_short {
        note += ", too short for the sensors";
    }
    note
}

fn rates(summary: &Summary) -> Option<String> {
    let (steps, energy) = (&summary.training, &summary.energy);
    let rates = [
        (steps.joules_per_step, "per step".to_owned()),
        (steps.joules_per_sample, "per sample".to_owned()),
        (steps.joules_per_token, "per token".to_owned()),
        (
            energy.above_idle_j,
            format!("above an idle {}", cell::metric(energy.idle_w, "W")),
        ),
    ];
    let known = rates.into_iter().filter(|(joules, _)| joules.is_some());
    let known: Vec<_> = known
        .map(|(joules, of)| format!("{} {of}", cell::metric(joules, "J")))
        .collect();
    let apportioned = match (steps.layers.is_empty(), energy.calibrated_w.is_empty()) {
        (true, _) => "",
        (false, true) => " Layer energy is apportioned by time.",
        (false, false) => " Layer energy is apportioned by time and power.",
    };
    let whose = match &summary.job.ranks[..] {
        [first, _, ..] => format!(", on rank {}", first.rank),
        _ => String::new(),
    };
    (!known.is_empty()).then(|| format!("{}{whose}.{apportioned}", known.join(", ")))
}

fn calibrations(energy: &Energy) -> Option<String> {
    let describe = |(kind, &watts)| format!("{kind} {}", cell::metric(Some(watts), "W"));
    let kinds: Vec<_> = energy.calibrated_w.iter().map(describe).collect();
    (!kinds.is_empty()).then(|| format!("Calibrated: {}.", kinds.join(", ")))
}

fn emissions(summary: &Summary, total_j: f64) -> Option<String> {
    let emissions = &summary.emissions;
    let place = emissions.place.as_ref().map(|place| format!("{place}: "));
    let year = emissions.year.map(|year| format!(", {year}"));
    let advice = match (emissions.assumed, &place) {
        (false, _) => "",
        (true, None) => " No place was given: set CANDLE_METER_COUNTRY.",
        (true, Some(_)) => {
            " No carbon intensity is known for that place: set CANDLE_METER_INTENSITY."
        }
    };
    Some(format!(
        "Emissions: {} = {} × PUE {} × {:.1} g/kWh ({}{}{}).{advice}",
        cell::carbon(emissions.kg_co2e),
        cell::metric(Some(1e3 * total_j / JOULES_PER_KWH), "Wh"),
        emissions.pue?,
        emissions.g_per_kwh?,
        place.unwrap_or_default(),
        emissions.source.as_ref()?,
        year.unwrap_or_default(),
    ))
}

fn method(part: &Component) -> String {
    let mut method = format!("{}: {}.", part.name, part.method);
    let gpu_state = part.gpu.as_ref().and_then(state);
    for sentence in part.hint.iter().chain(&gpu_state) {
        method += &format!(" {sentence}");
    }
    method
}

fn state(gpu: &GpuSummary) -> Option<String> {
    let memory = gpu.memory_peak_bytes.map(|used| {
        let total = cell::bytes(gpu.memory_total_bytes);
        format!("up to {} of {total}", cell::bytes(Some(used)))
    });
    let facts = [
        gpu.model.clone(),
        gpu.utilization_percent
            .map(|percent| format!("{percent:.0}% busy")),
        memory,
        gpu.temperature_peak_c
            .map(|degrees| format!("up to {degrees} °C")),
        gpu.sm_clock_mhz.map(|clock| format!("{clock:.0} MHz")),
    ];
    let throttles = (gpu.throttled_s.iter().flatten())
        .map(|(cause, &seconds)| format!("throttled ({cause}) for {}", cell::duration(seconds)));
    let facts: Vec<_> = facts.into_iter().flatten().chain(throttles).collect();
    (!facts.is_empty()).then(|| facts.join(", ") + ".")
}
