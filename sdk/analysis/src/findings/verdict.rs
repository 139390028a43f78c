//! Words the verdict: the first line of a report.

use candle_meter_record::{Checks, FindingCode, RESERVED_KIND, UNTRACKED};
use rustc_hash::FxHashMap;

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
            let operator = slowest_operator(&summary.training).unwrap_or_default();
            format!("No problem found{warnings}. {part}{operator}.{checks}")
        }
        None if summary.phases.is_empty() => format!("No steps were recorded{warnings}."),
        None => format!("No problem found{warnings}."),
    }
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
    let mut kinds = FxHashMap::<_, f64>::default();
    for row in &steps.layers {
        let is_layer = row.kind != RESERVED_KIND;
        let name = if is_layer { &row.kind } else { &row.path };
        *kinds.entry((name, is_layer)).or_default() += row.self_ms;
    }
    let largest = (kinds.into_iter()).max_by(|a, b| a.1.total_cmp(&b.1).then(a.0.cmp(&b.0)));
    let ((name, is_layer), part_ms) = largest?;
    Some(format!(
        "{} of the {} step goes on `{}`{}",
        cell::share(part_ms, whole_ms),
        cell::duration(whole_ms / 1e3),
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
