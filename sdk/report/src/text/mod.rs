//! The text report.

pub mod cell;
mod energy;
mod fold;
mod forecast;
mod phases;
mod ranks;
mod table;

use std::fmt::{self, Display, Formatter};

use candle_meter_record::{Basis, Clock, DEFAULT_PHASE};

use crate::{Series, Steps, Summary};

const WIDTH: usize = 100;
const BAR_WIDTH: f64 = 40.0;

impl Display for Summary {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        paragraph(f, &title(self))?;
        if !self.complete {
            paragraph(
                f,
                "INCOMPLETE: the run is still going, or it was killed or panicked.",
            )?;
        }
        if let Some(scope) = ranks::scope(self) {
            paragraph(f, &scope)?;
        }
        if self.training.steps > 0 {
            paragraph(f, &step_counts(self))?;
            paragraph(f, &figures(&self.training))?;
        } else if self.phases.is_empty() {
            paragraph(f, "No steps were recorded.")?;
        }
        if !self.training.layers.is_empty() {
            breakdown(f, &self.training)?;
            table::write(f, "Layers, ms per step", &self.training.layers)?;
        }
        phases::write(f, self)?;
        ranks::write(f, self)?;
        energy::write(f, self)?;
        forecast::write(f, self)?;
        if self.dropped_spans > 0 || self.dropped_metric_points > 0 {
            let (spans, points) = (self.dropped_spans, self.dropped_metric_points);
            writeln!(
                f,
                "\nNot exported: {spans} spans and {points} points of metrics."
            )?;
        }
        for finding in &self.findings {
            writeln!(f)?;
            paragraph(
                f,
                &format!("warning[{}]: {}", finding.code, finding.message),
            )?;
        }
        Ok(())
    }
}

/// Writes `text` wrapped to the width of a report, and as nothing but text.
pub fn paragraph(f: &mut Formatter<'_>, text: &str) -> fmt::Result {
    let options = textwrap::Options::new(WIDTH).subsequent_indent("  ");
    writeln!(f, "{}", textwrap::fill(&cell::printable(text), options))
}

fn title(summary: &Summary) -> String {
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
    figures.extend(course(steps.loss).map(|loss| format!("loss {loss}")));
    figures.join(", ")
}

fn course(series: Series) -> Option<String> {
    let first = cell::number(Some(series.first?));
    Some(format!("{first} → {}", cell::number(series.last)))
}

fn breakdown(f: &mut Formatter<'_>, steps: &Steps) -> fmt::Result {
    let whole_ms = steps.breakdown_ms.total();
    let host_parts = steps.host_breakdown_ms.map(|host| host.named());
    let title = if steps.detail_is_warmup {
        "Warm-up step"
    } else {
        "Mean step"
    };
    let host_header = host_parts.map_or("", |_| "   host ms");
    writeln!(f, "\n{title:<12} {:>9} {:>6}{host_header}", "ms", "share")?;
    for (index, (name, part_ms)) in steps.breakdown_ms.named().into_iter().enumerate() {
        let share = part_ms.map_or(String::new(), |part_ms| cell::share(part_ms, whole_ms));
        let mut line = format!("{name:<12} {:>9} {share:>6}", cell::millis(part_ms));
        if let Some(host_parts) = host_parts {
            line += &format!(" {:>9}", cell::millis(host_parts[index].1));
        }
        let bar = (part_ms.unwrap_or(0.0) / whole_ms * BAR_WIDTH).round() as usize;
        line += &format!("  {}", "█".repeat(bar));
        if name == "data" && steps.data_basis == Basis::Apportioned {
            line = format!("{}  (apportioned)", line.trim_end());
        }
        writeln!(f, "{}", line.trim_end())?;
    }
    Ok(())
}
