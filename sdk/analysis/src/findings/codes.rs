//! Every finding's code, and the one-line verdict.

use candle_meter_record::{FindingCode, RESERVED_KIND};

use crate::text::cell;
use crate::{Steps, Summary};

/// What can be wrong with the training itself, the gravest first.
const TROUBLES: [(FindingCode, &str); 11] = [
    (FindingCode::NonFiniteLoss, "The loss is not finite"),
    (FindingCode::GradientCut, "Part of the model does not train"),
    (FindingCode::GraphGrowth, "Memory grows with every step"),
    (FindingCode::OverCap, "The step does not fit its cap"),
    (FindingCode::DebugBuild, "candle is not optimised"),
    (FindingCode::InputBound, "Training waits for data"),
    (FindingCode::LaunchBound, "The GPU waits for the host"),
    (FindingCode::Throttled, "The GPU is throttled"),
    (FindingCode::Slowdown, "Steps have become slower"),
    (
        FindingCode::UnmeteredBackward,
        "The backward pass is not timed",
    ),
    (FindingCode::Straggler, "One rank holds the others up"),
];

/// A few words for a trouble of the training. A finding about the meter's figures has none.
pub fn headline(code: &str) -> Option<&'static str> {
    TROUBLES
        .into_iter()
        .find_map(|(known, headline)| (known.as_ref() == code).then_some(headline))
}

/// The gravest trouble or, if there is none, where the time goes.
pub fn verdict(summary: &Summary) -> String {
    let findings = &summary.findings;
    let mut found = TROUBLES
        .into_iter()
        .filter(|(code, _)| findings.iter().any(|it| it.code == *code));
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
