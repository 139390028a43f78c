//! An outcome for people and for CI services. Layers' names stay text in each.

mod benchmarks;
mod junit;
mod prose;

use candle_meter_analysis::cell;

pub use self::benchmarks::{bencher, github_benchmark};
pub use self::junit::junit;
pub use self::prose::{markdown, text};
use super::{Change, Measure};

impl Change {
    /// What it is of, beside its layer.
    fn subject(&self) -> String {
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

    fn unit(&self) -> &'static str {
        match self.measure {
            Measure::Energy => "J",
            Measure::ActivationBytes => "bytes",
            Measure::Nodes | Measure::Parameters => "",
            _ => "ms",
        }
    }

    fn course(&self) -> String {
        let [base, head] = [self.base, self.head].map(|figure| match self.unit() {
            "ms" | "J" => cell::millis(Some(figure)),
            _ => format!("{figure}"),
        });
        format!("{base} → {head} {}", self.unit())
            .trim_end()
            .to_owned()
    }

    fn effect(&self) -> String {
        match self.low.zip(self.high) {
            Some((low, high)) => format!(
                "{} ({} to {})",
                percent(self.change),
                percent(low),
                percent(high)
            ),
            None if self.base == 0.0 && self.head > 0.0 => "new".to_owned(),
            None => percent(self.change),
        }
    }

    fn sentence(&self) -> String {
        let seen = self
            .detectable
            .map(|least| format!("; {} could be seen", percent(least)));
        format!(
            "{} {}: {}, {}{}",
            cell::printable(&self.layer),
            self.subject(),
            self.effect(),
            self.course(),
            seen.unwrap_or_default()
        )
    }
}

fn percent(change: f64) -> String {
    match 100.0 * change {
        1e5.. => "over +100000%".to_owned(),
        percent => format!("{percent:+.1}%"),
    }
}
