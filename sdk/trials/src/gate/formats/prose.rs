//! For a terminal, and for a pull request.

use std::collections::HashSet;

use candle_meter_analysis::cell;
use candle_meter_analysis::cell::code;

use super::percent;
use crate::gate::{Change, LEAST_PAIRS, Outcome, Unmatched, Verdict};

/// With names of at most a few kB, this keeps a summary under GitHub's limit of 1 MiB.
const MAX_LISTED: usize = 20;

/// For a terminal.
pub fn text(outcome: &Outcome) -> String {
    let mut lines = vec![format!(
        "{}: {}",
        verdict(outcome).to_uppercase(),
        grounds(outcome)
    )];
    lines.extend(outcome.step.as_ref().map(Change::sentence));
    lines.extend(reach(outcome).into_iter().chain(advice(outcome)));
    let changes = changes(outcome).map(|(title, changes)| {
        (
            title,
            changes.iter().map(Change::sentence).collect::<Vec<_>>(),
        )
    });
    for (title, items) in changes.chain(layers(outcome, cell::printable)) {
        lines.push(format!("\n{title}"));
        lines.extend(
            items
                .iter()
                .take(MAX_LISTED)
                .map(|item| format!("  - {item}"))
                .chain(more(items.len())),
        );
    }
    lines.extend(outcome.notes.iter().map(|note| format!("\n{note}")));
    lines.join("\n") + "\n"
}

/// In GitHub's Markdown.
pub fn markdown(outcome: &Outcome) -> String {
    let mut blocks = vec![
        format!("## candle-meter: {}", verdict(outcome)),
        grounds(outcome),
    ];
    blocks.extend(
        outcome
            .step
            .as_ref()
            .map(|step| format!("The step: {}, {}.", step.effect(), step.course())),
    );
    blocks.extend(reach(outcome).into_iter().chain(advice(outcome)));
    for (title, changes) in changes(outcome) {
        let row = |it: &Change| {
            let seen = it.detectable.map(percent).unwrap_or_default();
            format!(
                "\n| {} | {} | {} | {} | {seen} |",
                code(&it.layer),
                it.subject(),
                it.effect(),
                it.course()
            )
        };
        let rows: String = changes.iter().take(MAX_LISTED).map(row).collect();
        blocks.push(format!("### {title}\n\n| Layer | Measure | Change | Base → head | Could be seen |\n|---|---|---|---|---|{rows}"));
        blocks.extend(more(changes.len()));
    }
    for (title, items) in layers(outcome, code) {
        blocks.push(format!(
            "### {title}\n{}",
            items
                .iter()
                .take(MAX_LISTED)
                .map(|item| format!("\n- {item}"))
                .collect::<String>()
        ));
        blocks.extend(more(items.len()));
    }
    blocks.extend(outcome.notes.iter().cloned());
    blocks.join("\n\n") + "\n"
}

fn verdict(outcome: &Outcome) -> &'static str {
    match outcome.verdict {
        Verdict::Pass => "pass",
        Verdict::Inconclusive => "inconclusive",
        Verdict::Regression => "regression",
    }
}

pub(super) fn grounds(outcome: &Outcome) -> String {
    let finding = match (outcome.verdict, outcome.regressions.len()) {
        (Verdict::Pass, _) if !outcome.offset.is_empty() => {
            "The step is faster, by much more than any layer is slower".to_owned()
        }
        (Verdict::Pass, _) => "Nothing was found over its threshold or its budget".to_owned(),
        (Verdict::Inconclusive, _) if outcome.pairs < LEAST_PAIRS => {
            "The time ran out before anything was tested".to_owned()
        }
        (Verdict::Inconclusive, _) => "The noise is too high to tell".to_owned(),
        (_, 1) => "One figure is worse".to_owned(),
        (_, count) => format!("{count} figures are worse"),
    };
    match outcome.seconds.map(cell::duration) {
        Some(time) => format!("{finding} (pairs: {}, in {time}).", outcome.pairs),
        None => format!("{finding} (one run)."),
    }
}

fn advice(outcome: &Outcome) -> Option<String> {
    if let Some((more, seconds)) = outcome.more_pairs.zip(outcome.seconds) {
        let all = outcome.pairs.saturating_add(more);
        // Half as long again, as a busy machine's pairs vary.
        let minutes = (1.5 * seconds * all as f64 / outcome.pairs as f64 / 60.0)
            .ceil()
            .max(1.0);
        return Some(format!(
            "About {more} more pairs would settle it: give --pairs {all} --time-limit {minutes}m."
        ));
    }
    let added: HashSet<_> = outcome.added.iter().map(|added| &added.layer).collect();
    let is_an_added_time =
        |change: &Change| change.unit() == "ms" && !change.budget && added.contains(&change.layer);
    (outcome.regressions.iter().any(is_an_added_time)).then(|| {
        "A new layer costs time. If that is meant, give --accept with its path.".to_owned()
    })
}

fn reach(outcome: &Outcome) -> Option<String> {
    let (step, layers) = (
        outcome.step.as_ref().and_then(|step| step.detectable),
        outcome.detectable_in_layers?,
    );
    let step = step
        .map(|least| format!(", and {} in the step", percent(least)))
        .unwrap_or_default();
    Some(format!(
        "This run could have seen {} in a typical layer{step}. Intervals are 98%.",
        percent(layers)
    ))
}

fn changes(outcome: &Outcome) -> impl Iterator<Item = (&'static str, &[Change])> {
    let unsettled = match outcome.verdict {
        Verdict::Regression => &[],
        _ => &*outcome.unsettled,
    };
    let lists = [
        ("Regressions", &*outcome.regressions),
        ("Slower, but the step is faster", &outcome.offset),
        ("Too noisy to settle", unsettled),
        ("Improvements", &outcome.improvements),
    ];
    lists.into_iter().filter(|(_, changes)| !changes.is_empty())
}

fn layers(
    outcome: &Outcome,
    name: fn(&str) -> String,
) -> impl Iterator<Item = (&'static str, Vec<String>)> {
    let costed = |it: &Unmatched| {
        let ms = it
            .ms
            .map(|ms| format!("{} ms, ", cell::millis(Some(ms))))
            .unwrap_or_default();
        format!(
            "{}: {ms}{} of activations",
            name(&it.layer),
            cell::bytes(Some(it.activation_bytes))
        )
    };
    let named = |layers: &[Unmatched]| layers.iter().map(costed).collect();
    let renamed = outcome
        .renamed
        .iter()
        .map(|it| format!("{} → {}", name(&it.from), name(&it.to)))
        .collect();
    let lists: [(_, Vec<_>); 4] = [
        ("Added layers", named(&outcome.added)),
        ("Removed layers", named(&outcome.removed)),
        ("Renamed layers", renamed),
        (
            "Accepted layers",
            outcome.accepted.iter().map(|path| name(path)).collect(),
        ),
    ];
    lists.into_iter().filter(|(_, items)| !items.is_empty())
}

fn more(count: usize) -> Option<String> {
    (count > MAX_LISTED).then(|| format!("And {} more, which the JSON has.", count - MAX_LISTED))
}
