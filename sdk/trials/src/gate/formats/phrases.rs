//! The wording that all formats share, for a verdict and for one change.

use candle_meter_analysis::cell;

use crate::gate::outcome::{
    Change, MIN_PAIRS, Measure, OperatorChange, OperatorStatus, Outcome, Verdict,
};

/// A custom operation's name can have any length.
const MAX_OPERATOR_BYTES: usize = 100;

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
            Measure::PeakBytes => "peak memory",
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
            Measure::ActivationBytes | Measure::PeakBytes => Some("bytes"),
            Measure::Nodes | Measure::Parameters => None,
            _ => Some("ms"),
        }
    }

    /// The two values, such as `100.0 → 150.0 ms`.
    pub(super) fn base_to_head(&self) -> String {
        self.values([self.base, self.head])
    }

    fn values(&self, values: [f64; 2]) -> String {
        let [base, head] = values.map(|value| match self.unit() {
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

    /// The operators that account for it, such as `gelu (new) 0 → 2, relu (vanished) 1 → 0`.
    pub(super) fn causes(&self, escape: fn(&str) -> String) -> Option<String> {
        let describe = |operator: &OperatorChange| {
            let name = escape(&operator.op[..operator.op.floor_char_boundary(MAX_OPERATOR_BYTES)]);
            let status = match operator.status {
                OperatorStatus::Changed => "",
                OperatorStatus::New => " (new)",
                OperatorStatus::Vanished => " (vanished)",
            };
            let values = self.values([operator.base, operator.head]);
            format!("{name}{status} {values}")
        };
        let operators: Vec<_> = self.operators.iter().map(describe).collect();
        (!operators.is_empty()).then(|| operators.join(", "))
    }

    /// The change on one line, and then `separator` and its operators if it has any.
    pub(super) fn explain(&self, separator: &str) -> String {
        match self.causes(cell::printable) {
            Some(causes) => format!("{}{separator}operators: {causes}", self.describe()),
            None => self.describe(),
        }
    }

    /// The change on one line, without its operators.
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
