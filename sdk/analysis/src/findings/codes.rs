//! Every finding's code, and the one-line verdict.

use candle_meter_record::RESERVED_KIND;

use crate::text::cell;
use crate::{Steps, Summary};

/// What can be wrong with the training itself, the gravest first.
const TROUBLES: [(&str, &str); 10] = [
    ("non-finite-loss", "The loss is not finite"),
    ("gradient-cut", "Part of the model does not train"),
    ("graph-growth", "Memory grows with every step"),
    ("over-cap", "The step does not fit its cap"),
    ("debug-build", "candle is not optimised"),
    ("input-bound", "Training waits for data"),
    ("launch-bound", "The GPU waits for the host"),
    ("throttled", "The GPU is throttled"),
    ("slowdown", "Steps have become slower"),
    ("unmetered-backward", "The backward pass is not timed"),
];

/// A trouble that shows only when the ranks' files are read together.
const STRAGGLER: (&str, &str) = ("straggler", "One rank holds the others up");

/// What a live run can have to say about its own figures.
const CAVEATS: [&str; 25] = [
    "no-gradient",
    "no-step",
    "no-spans",
    "whole-backward",
    "host-clock",
    "other-device",
    "device-clock",
    "stray-layers",
    "limit",
    "overflow",
    "run-file",
    "no-gpu-energy",
    "energy-gap",
    "energy-counter",
    "energy-mismatch",
    "shared-gpu",
    "unused-calibration",
    "unused-plan",
    "block-kept",
    "emissions-file",
    "codecarbon-setting",
    "predictor-file",
    "no-export",
    "export-setting",
    "export",
];

/// The codes that a live run can give.
pub fn codes() -> impl Iterator<Item = &'static str> {
    let troubles = TROUBLES.into_iter().map(|(code, _)| code);
    troubles.chain(CAVEATS).chain(["meter-thread"])
}

fn troubles() -> impl Iterator<Item = (&'static str, &'static str)> {
    TROUBLES.into_iter().chain([STRAGGLER])
}

/// A few words for a trouble of the training. A finding about the meter's figures has none.
pub fn headline(code: &str) -> Option<&'static str> {
    troubles().find_map(|(known, headline)| (known == code).then_some(headline))
}

/// The gravest trouble or, if there is none, where the time goes.
pub fn verdict(summary: &Summary) -> String {
    let findings = &summary.findings;
    let mut found = troubles().filter(|(code, _)| findings.iter().any(|it| it.code == *code));
    let others = |others: usize, noun: &str| match others {
        0 => String::new(),
        1 => format!(", with 1 {noun}"),
        _ => format!(", with {others} {noun}s"),
    };
    if let Some((code, headline)) = found.next() {
        let others = others(findings.len() - 1, "more finding");
        return format!("{headline} ({code}){others}.");
    }
    let warnings = others(findings.len(), "warning");
    let benchmark = summary.inference.as_ref().map(|it| it.headline());
    match benchmark.or_else(|| largest_part(&summary.training)) {
        Some(part) => format!("No problem found{warnings}. {part}."),
        None if summary.phases.is_empty() => format!("No steps were recorded{warnings}."),
        None => format!("No problem found{warnings}."),
    }
}

fn largest_part(steps: &Steps) -> Option<String> {
    let whole_ms = steps.breakdown_ms.total();
    let mut kinds = std::collections::BTreeMap::<_, f64>::new();
    for row in &steps.layers {
        let is_layer = row.kind != RESERVED_KIND;
        let name = if is_layer { &row.kind } else { &row.path };
        *kinds.entry((name, is_layer)).or_default() += row.self_ms;
    }
    let ((name, is_layer), part_ms) = kinds.into_iter().max_by(|a, b| a.1.total_cmp(&b.1))?;
    Some(format!(
        "{} of the {} step goes on `{}`{}",
        cell::share(part_ms, whole_ms),
        cell::duration(whole_ms / 1e3),
        cell::name(name, 24).trim_end(),
        if is_layer { " layers" } else { "" },
    ))
}
