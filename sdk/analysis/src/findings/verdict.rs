//! Words the verdict: the first line of a report.

use candle_meter_record::{Checks, FindingCode, UNTRACKED};

use crate::summary::Kind;
use crate::text::cell;
use crate::{InferenceSummary, Steps, Summary};

/// The verdict on a run whose most serious problem has this `code`.
pub(super) fn with_problem(summary: &Summary, code: FindingCode, headline: &str) -> String {
    let others = with_count(summary.findings.len() - 1, "more finding");
    format!("{headline} ({code}){others}.")
}

/// The verdict on a run whose findings, if it has any, are only about the meter's figures.
pub(super) fn without_problem(summary: &Summary) -> String {
    let warnings = with_count(summary.findings.len(), "warning");
    let benchmark = summary.inference.as_ref().map(latency);
    let checks = summary.checks.as_ref().map(scope).unwrap_or_default();
    match benchmark.or_else(|| largest_part(&summary.training)) {
        Some(part) => {
            let saving = largest_saving(summary).unwrap_or_default();
            let operator = slowest_operator(&summary.training).unwrap_or_default();
            format!("{saving}No problem found{warnings}. {part}{operator}.{checks}")
        }
        None if summary.phases.is_empty() => format!("No steps were recorded{warnings}."),
        None => format!("No problem found{warnings}."),
    }
}

fn largest_saving(summary: &Summary) -> Option<String> {
    let first = summary
        .advice
        .first()
        .filter(|first| first.saving_percent.is_some())?;
    Some(format!(
        "About {} of the time can be saved: see the advice `{}`. ",
        cell::percent(first.saving_percent),
        first.code
    ))
}

/// The sentences that say what "no problem" covers.
fn scope(checks: &Checks) -> String {
    let lists = [
        ("Checked", &checks.checked),
        ("Not checked", &checks.unchecked),
    ];
    let lists = lists.into_iter().filter(|(_, list)| !list.is_empty());
    lists
        .map(|(title, list)| format!(" {title}: {}.", list.join(", ")))
        .collect()
}

fn with_count(count: usize, noun: &str) -> String {
    match count {
        0 => String::new(),
        1 => format!(", with 1 {noun}"),
        _ => format!(", with {count} {noun}s"),
    }
}

fn latency(inference: &InferenceSummary) -> String {
    let first = cell::duration(inference.forward.latency_s.p50);
    match &inference.decode {
        Some(decode) => format!(
            "The first token takes {first}, followed by {} tokens a second",
            cell::count(Some(decode.throughput))
        ),
        None => format!("A request takes {first}"),
    }
}

/// Names the kind of layer, or the reserved row, that takes the most time.
fn largest_part(steps: &Steps) -> Option<String> {
    let whole_ms = steps.breakdown_ms.total();
    let Kind {
        name,
        is_layer,
        self_ms,
    } = steps.kinds().into_iter().next()?;
    Some(format!(
        "{} of the {} ms step goes on `{}`{}",
        cell::share(self_ms, whole_ms),
        cell::millis(Some(whole_ms)),
        cell::name(name, 24).trim_end(),
        if is_layer { " layers" } else { "" },
    ))
}

/// A clause that names the operator that takes the most time.
fn slowest_operator(steps: &Steps) -> Option<String> {
    let slowest = steps.operators.iter().find(|row| row.op != UNTRACKED)?;
    let share = cell::share(slowest.total_ms(), steps.breakdown_ms.total());
    let name = cell::name(&slowest.op, 24);
    (slowest.total_ms() > 0.0)
        .then(|| format!(", and {share} on the operator `{}`", name.trim_end()))
}
