//! The wording that all formats share, for a verdict and for one change.

use candle_meter_analysis::cell;

use crate::gate::outcome::{Change, MIN_PAIRS, Measure, Outcome, Verdict};

/// One sentence that gives the reason for the verdict.
pub(super) fn verdict_reason(outcome: &Outcome) -> String {
    let reason = match (outcome.verdict, outcome.regressions.len()) {
        (Verdict::Pass, _) if !outcome.offset.is_empty() => {
            "Some layers are slower, but the step saves much more time than they lose"
        }
        (Verdict::Pass, _) => "Nothing was found over its threshold or its budget",
        (Verdict::Inconclusive, _) if outcome.pairs < MIN_PAIRS => {
            "The time ran out before anything was tested"
        }
        (Verdict::Inconclusive, _) => "The measurements are too noisy to decide",
        (_, 1) => "One metric is worse",
        (_, count) => &format!("{count} metrics are worse"),
    };
    match outcome.seconds.map(cell::duration) {
        Some(time) => format!("{reason} (pairs: {}, in {time}).", outcome.pairs),
        None => format!("{reason} (one run)."),
    }
}

impl Change {
    /// The metric's name without its layer, such as `own forward`.
    pub(super) fn label(&self) -> String {
        let name = match self.measure {
            Measure::Step => "time",
            Measure::MeanStep => "mean time",
            Measure::Forward => "forward",
            Measure::Backward => "backward",
            Measure::Optimizer => "update",
            Measure::Data => "wait",
            Measure::Energy => "energy",
            Measure::ActivationBytes => "activation bytes",
            Measure::Nodes => "graph nodes",
            Measure::Parameters => "parameters with a gradient",
        };
        match (self.budget, self.own && self.low.is_some()) {
            (true, _) => format!("{name}, against its budget"),
            (_, true) => format!("own {name}"),
            _ => name.to_owned(),
        }
    }

    /// The unit of `base` and `head`. A plain count has none.
    pub(super) fn unit(&self) -> Option<&'static str> {
        match self.measure {
            Measure::Energy => Some("J"),
            Measure::ActivationBytes => Some("bytes"),
            Measure::Nodes | Measure::Parameters => None,
            _ => Some("ms"),
        }
    }

    /// The two values, such as `100.0 → 150.0 ms`.
    pub(super) fn base_to_head(&self) -> String {
        let [base, head] = [self.base, self.head].map(|value| match self.unit() {
            Some("ms" | "J") => cell::millis(Some(value)),
            _ => value.to_string(),
        });
        match self.unit() {
            Some(unit) => format!("{base} → {head} {unit}"),
            None => format!("{base} → {head}"),
        }
    }

    /// The relative change with its interval, such as `+50.0% (+48.1% to +51.9%)`.
    pub(super) fn relative(&self) -> String {
        let change = percent(self.change);
        match self.low.zip(self.high) {
            Some((low, high)) => format!("{change} ({} to {})", percent(low), percent(high)),
            None if self.base == 0.0 && self.head > 0.0 => "new".to_owned(),
            None => change,
        }
    }

    /// The whole change on one line.
    pub(super) fn describe(&self) -> String {
        let (layer, label) = (cell::printable(&self.layer), self.label());
        let (relative, values) = (self.relative(), self.base_to_head());
        let line = format!("{layer} {label}: {relative}, {values}");
        match self.detectable {
            Some(change) => format!("{line}; detectable change: {}", percent(change)),
            None => line,
        }
    }
}

/// A fraction as a percentage with its sign.
pub(super) fn percent(change: f64) -> String {
    match 100.0 * change {
        1e5.. => "over +100000%".to_owned(),
        percent => format!("{percent:+.1}%"),
    }
}
