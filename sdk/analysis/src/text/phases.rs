//! The phase table of the report, and the layer tables of phases that have their own.

use candle_meter_record::{DEFAULT_PHASE, sort};

use super::energy::FULL_COVERAGE;
use super::{cell, layers};
use crate::{Column, Page, PhaseSummary, Summary, Table};

/// If a run has more phases than this, only the longest are listed.
const MAX_PHASES: usize = 12;

pub(super) fn write(page: &mut Page, summary: &Summary) {
    let is_notable = |phase: &PhaseSummary| {
        phase.path != DEFAULT_PHASE || phase.visits > 0 || phase.other_steps > 0
    };
    if !summary.phases.iter().any(is_notable) {
        return;
    }
    let mut phases: Vec<_> = summary.phases.iter().collect();
    sort::by(&mut phases, |a, b| b.duration_s.total_cmp(&a.duration_s));
    let hidden = phases.split_off(MAX_PHASES.min(phases.len())).len();

    let columns = [
        ("time", 9),
        ("steps", 7),
        ("median ms", 10),
        ("energy", 8),
        ("mean", 8),
        ("peak", 8),
    ];
    let above_idle = summary.energy.idle_w.and(Some(("above idle", 11)));
    let mut table = Table::new(
        Column::names("Phases", 32),
        columns.into_iter().chain(above_idle),
    );
    for phase in &phases {
        let usage = &phase.usage;
        let row = table.row([
            phase.path.clone(),
            cell::duration(phase.duration_s),
            cell::count(Some(phase.steps.steps as f64 + phase.other_steps as f64)),
            cell::millis(phase.steps.step_ms.median),
            cell::metric(usage.energy_j, "J"),
        ]);
        match usage.coverage {
            _ if usage.too_short => row.note = "too short for the sensors".to_owned(),
            Some(read @ ..FULL_COVERAGE) => {
                row.note = format!("sensors missed {:.0}% of it", 100.0 * (1.0 - read));
            }
            _ => row.cells.extend([
                cell::metric(usage.power_avg_w, "W"),
                cell::metric(usage.power_peak_w, "W"),
                cell::metric(usage.energy_above_idle_j, "J"),
            ]),
        }
    }
    page.section("Phases").table(table);
    if hidden > 0 {
        page.paragraph(format!(
            "and {hidden} shorter phases, which are in the JSON report"
        ));
    }
    for phase in phases {
        if summary.training.layers.is_empty() && !phase.steps.layers.is_empty() {
            let title = format!("{}, ms per step", phase.path);
            layers::write(page.section(""), &title, &phase.steps.layers);
        }
        if !phase.layers_outside_steps.is_empty() {
            let title = format!("{}, ms outside steps", phase.path);
            layers::write(page.section(""), &title, &phase.layers_outside_steps);
        }
    }
}
