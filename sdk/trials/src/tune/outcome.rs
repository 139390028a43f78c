//! The result of `tune`. `Display` writes it as text, and `Serialize` as JSON.

use std::fmt::{self, Display, Formatter};

use candle_meter_analysis::{Column, Page, Table, cell};
use candle_meter_record::{Basis, Estimate};
use serde::Serialize;

use super::candidates::Environment;

/// The variables to set, and what they gain.
#[derive(Debug, Serialize)]
pub struct Outcome {
    /// The step's time before over after, with its 98% interval. It is exactly 1 if there is nothing to set.
    pub speedup: Estimate,
    /// Empty if nothing helps.
    pub environment: Environment,
    /// The mean step of the program as it is.
    pub step_ms_before: f64,
    /// The same with the variables.
    pub step_ms_after: f64,
    /// Of a step's energy.
    pub energy_saved_percent: Option<Estimate>,
    /// How that energy is known.
    pub energy_basis: Option<Basis>,
    /// Whether the variables leave the loss as it is.
    pub loss: LossCheck,
    /// The pairs of trials in which the best setting was measured.
    pub pairs: usize,
    /// The steps that were timed in each trial.
    pub steps: usize,
    /// Every setting of the search.
    pub tried: Vec<Tried>,
}

/// What the first losses of the trials show.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum LossCheck {
    /// The program is repeatable, and a setting that changes its loss is never chosen.
    Agrees,
    /// Two runs of the program as it is have different losses.
    NotRepeatable,
    /// The program does not call `step.loss`.
    NotRecorded,
}

/// One setting of the search.
#[derive(Debug, Serialize)]
pub struct Tried {
    /// What it sets.
    pub environment: Environment,
    /// How many of its trials were measured.
    pub trials: usize,
    /// A rough figure, from those alone.
    pub speedup: Option<f64>,
    /// Why it cannot be used.
    pub problem: Option<&'static str>,
}

impl Display for Outcome {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let [before, after] =
            [self.step_ms_before, self.step_ms_after].map(|ms| cell::millis(Some(ms)));
        let mut page = Page::default();
        if self.environment.is_empty() {
            page.paragraph(format!(
                "No gain: none of the {} settings tried makes the {before} ms step measurably faster. For changes to \
                 the code, run the program and read the advice in its report.",
                self.tried.len(),
            ));
        } else {
            let Estimate {
                value, low, high, ..
            } = self.speedup;
            page.paragraph(format!(
                "The step is {value:.2} times as fast (98% interval {low:.2} to {high:.2}, from {} pairs of runs): {before} ms becomes {after} ms.",
                self.pairs,
            ));
            page.paragraph(self.energy())
                .paragraph(self.loss.to_string());
            page.section("");
            for (name, value) in &self.environment {
                page.paragraph(format!("export {name}={value}"));
            }
        }
        if !self.tried.is_empty() {
            let mut table = Table::of([
                Column::figures("speed-up", 8),
                Column::figures("trials", 6),
                Column::names(" Setting", 82),
            ]);
            for tried in &self.tried {
                let speedup = tried
                    .speedup
                    .map_or("-".to_owned(), |speedup| format!("{speedup:.2}"));
                let problem = tried
                    .problem
                    .map(|problem| format!(" ({problem})"))
                    .unwrap_or_default();
                table.row([
                    speedup,
                    tried.trials.to_string(),
                    format!(" {}{problem}", summarize(&tried.environment)),
                ]);
            }
            page.section("")
                .paragraph("The search's own figures, which are rough:")
                .table(table);
        }
        page.fmt(f)
    }
}

/// The variables in a few words.
pub fn summarize(environment: &Environment) -> String {
    let (allocator, others): (Environment, Environment) = environment
        .clone()
        .into_iter()
        .partition(|(name, _)| name.starts_with("MALLOC_"));
    let allocator = (!allocator.is_empty()).then(|| {
        match allocator.contains_key("MALLOC_MMAP_MAX_") {
            true => "keeping all freed memory",
            false => "keeping freed memory",
        }
        .to_owned()
    });
    let parts: Vec<_> = allocator
        .into_iter()
        .chain(others.iter().map(|(name, value)| format!("{name}={value}")))
        .collect();
    if parts.is_empty() {
        "the program as it is".to_owned()
    } else {
        parts.join(", ")
    }
}

impl Outcome {
    fn energy(&self) -> String {
        match self.energy_saved_percent.zip(self.energy_basis) {
            Some((
                Estimate {
                    value, low, high, ..
                },
                basis,
            )) => {
                format!(
                    "It saves {value:.0}% of a step's energy ({low:.0}% to {high:.0}%, {}).",
                    basis.name()
                )
            }
            None => "Its energy is unknown.".to_owned(),
        }
    }
}

impl Display for LossCheck {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Agrees => "The loss agrees.",
            Self::NotRepeatable => {
                "The loss was not compared, as it differs from run to run anyway."
            }
            Self::NotRecorded => {
                "The loss was not compared, as the program does not call `step.loss`."
            }
        })
    }
}
