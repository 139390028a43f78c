//! The phase table.

use std::fmt::{self, Formatter};

use candle_meter_record::DEFAULT_PHASE;

use super::energy::FULL_COVERAGE;
use super::{cell, table};
use crate::{PhaseSummary, Summary};

/// Only the longest phases of a run with more are listed.
const MAX_PHASES: usize = 12;

pub(super) fn write(f: &mut Formatter<'_>, summary: &Summary) -> fmt::Result {
    let says_more = |phase: &PhaseSummary| {
        phase.path != DEFAULT_PHASE || phase.visits > 0 || phase.other_steps > 0
    };
    if !summary.phases.iter().any(says_more) {
        return Ok(());
    }
    let mut phases: Vec<_> = summary.phases.iter().collect();
    phases.sort_by(|a, b| b.duration_s.total_cmp(&a.duration_s));
    let hidden = phases.split_off(MAX_PHASES.min(phases.len()));

    let has_baseline = summary.energy.idle_w.is_some();
    let header = watts(
        ["mean", "peak", "above idle"].map(String::from),
        has_baseline,
    );
    writeln!(f)?;
    row(
        f,
        "Phases",
        ["time", "steps", "median ms", "energy"].map(String::from),
        &header,
    )?;
    for phase in &phases {
        let usage = &phase.usage;
        let figures = [
            cell::duration(phase.duration_s),
            cell::count(Some((phase.steps.steps + phase.other_steps) as f64)),
            cell::millis(phase.steps.step_ms.median),
            cell::metric(usage.energy_j, "J"),
        ];
        let power = [
            cell::metric(usage.power_avg_w, "W"),
            cell::metric(usage.power_peak_w, "W"),
            cell::metric(usage.energy_above_idle_j, "J"),
        ];
        let power = match usage.coverage {
            _ if usage.too_short => " too short for the sensors".to_owned(),
            Some(read @ ..FULL_COVERAGE) => {
                format!(" sensors missed {:.0}% of it", 100.0 * (1.0 - read))
            }
            _ => watts(power, has_baseline),
        };
        row(f, &phase.path, figures, &power)?;
    }
    if !hidden.is_empty() {
        let hidden = hidden.len();
        writeln!(f, "and {hidden} shorter phases, which the JSON report has")?;
    }
    for phase in phases {
        if summary.training.layers.is_empty() && !phase.steps.layers.is_empty() {
            let title = format!("{}, ms per step", phase.path);
            table::write(f, &title, &phase.steps.layers)?;
        }
        if !phase.layers_outside_steps.is_empty() {
            let title = format!("{}, ms outside steps", phase.path);
            table::write(f, &title, &phase.layers_outside_steps)?;
        }
    }
    Ok(())
}

fn watts([mean, peak, above_idle]: [String; 3], has_baseline: bool) -> String {
    let above_idle = if has_baseline { &*above_idle } else { "" };
    format!("{mean:>8} {peak:>8} {above_idle:>11}")
}

fn row(f: &mut Formatter<'_>, name: &str, cells: [String; 4], power: &str) -> fmt::Result {
    let (name, [time, steps, median, energy]) = (cell::name(name, 32), cells);
    let line = format!("{name} {time:>9} {steps:>7} {median:>10} {energy:>8} {power}");
    writeln!(f, "{}", line.trim_end())
}
