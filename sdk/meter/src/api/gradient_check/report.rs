//! [`GradientCheck`], and its text.

use std::fmt::{self, Display, Formatter};

use candle_meter_analysis::{Column, Page, Table};

use crate::health::WrongGradient;

const MAX_LISTED: usize = 12;

/// The result of [`check_gradients`](crate::check_gradients). It prints as a short report.
///
/// ```
/// # fn example(check: candle_meter::GradientCheck) {
/// assert!(check.passed(), "{check}");
/// # }
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct GradientCheck {
    /// In the order in which they were created.
    pub(super) variables: Vec<Checked>,
    pub(super) faults: Vec<WrongGradient>,
    pub(super) is_random: bool,
}

#[derive(Clone, Debug)]
pub(super) struct Checked {
    pub(super) name: String,
    /// The id of the first tensor that is made from it, if it is in the graph.
    pub(super) order_of_use: Option<usize>,
    pub(super) outcome: Outcome,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Outcome {
    Right,
    /// By this share of the true gradient.
    Wrong(f64),
    /// The loss depends on the variable, which has no gradient.
    Missing,
    NotFinite,
    Unsure,
}

impl GradientCheck {
    /// Whether every gradient was shown to be right. It is false if the check was unsure of any.
    pub fn passed(&self) -> bool {
        self.variables
            .iter()
            .all(|variable| variable.outcome == Outcome::Right)
    }

    /// The names of the variables whose gradients are wrong or missing.
    pub fn wrong(&self) -> impl Iterator<Item = &str> {
        self.faulty().map(|variable| &*variable.name)
    }

    /// The names of those that noise left undecided.
    pub fn unsure(&self) -> impl Iterator<Item = &str> {
        let unsure = self
            .variables
            .iter()
            .filter(|variable| variable.outcome == Outcome::Unsure);
        unsure.map(|variable| &*variable.name)
    }

    /// The last layer whose gradients are wrong, as the prefix of its variables' names. The fault is in
    /// that layer, or between it and the next one with variables.
    pub fn layer(&self) -> Option<&str> {
        let last_used = self
            .faulty()
            .max_by_key(|variable| self.order_of(variable))?;
        // With nothing to go by, a variable is taken to be used in the order of its creation.
        let is_candidate =
            |own: &&Checked| self.order_of(own).is_none() || own.name == last_used.name;
        let name = &*self.faulty().rfind(is_candidate)?.name;
        Some(name.rsplit_once('.').map_or(name, |(layer, _)| layer))
    }

    /// A variable that the graph lacks counts as used just after the others of its module.
    fn order_of(&self, variable: &Checked) -> Option<(usize, bool)> {
        let last_in = |(dot, _): (usize, &str)| {
            let inside = self
                .variables
                .iter()
                .filter(|own| own.name.starts_with(&variable.name[..=dot]));
            Some((inside.filter_map(|own| own.order_of_use).max()?, true))
        };
        let own = variable.order_of_use.map(|order| (order, false));
        own.or_else(|| variable.name.rmatch_indices('.').find_map(last_in))
    }

    fn faulty(&self) -> impl DoubleEndedIterator<Item = &Checked> {
        (self.variables.iter())
            .filter(|variable| !matches!(variable.outcome, Outcome::Right | Outcome::Unsure))
    }
}

impl Display for GradientCheck {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let (all, wrong, unsure) = (
            self.variables.len(),
            self.wrong().count(),
            self.unsure().count(),
        );
        let mut page = Page::default();
        match self.layer() {
            Some(layer) => {
                page.paragraph(format!(
                    "FAILED: {wrong} of {all} variables have wrong gradients. The last layer at which they go wrong is \
                     `{layer}`, so look there and at what follows it."
                ));
                let mut table = Table::new(Column::names("Variable", 60), [("gradient", 14)]);
                for variable in self.faulty().rev().take(MAX_LISTED) {
                    let fault = match variable.outcome {
                        Outcome::Wrong(error @ ..10.0) => format!("{:.0}% off", 100.0 * error),
                        Outcome::Wrong(_) => "far too large".to_owned(),
                        Outcome::NotFinite => "not finite".to_owned(),
                        _ => "none".to_owned(),
                    };
                    table.row([variable.name.clone(), fault]);
                }
                page.table(table);
                if wrong > MAX_LISTED {
                    page.paragraph(format!("and {} earlier variables", wrong - MAX_LISTED));
                }
                for fault in &self.faults {
                    page.paragraph(fault.to_string());
                }
                if self
                    .faulty()
                    .any(|variable| matches!(variable.outcome, Outcome::NotFinite))
                {
                    page.paragraph("Look for `sqrt`, `log` or a division at 0. A metered step on a CPU names the operator.");
                } else if self.faults.is_empty() {
                    page.paragraph(
                        "Look for a fused operation or a custom `bwd`. A `detach` also fails this check, even if it is meant.",
                    );
                }
            }
            None if unsure == 0 => drop(page.paragraph(format!(
                "PASSED: the gradients of all {all} variables are right."
            ))),
            None => drop(page.paragraph(format!(
                "UNSURE: {unsure} of {all} variables could not be checked."
            ))),
        }
        if self.is_random {
            page.paragraph(
                "The loss differs from one call to the next. Turn off dropout and any other noise, and use the same batch each time.",
            );
        } else if let Some(first) = self.unsure().next() {
            page.paragraph(format!(
                "Rounding noise hides the gradients of {unsure} variables, such as `{first}`. Check a smaller model, or one in a wider type."
            ));
        }
        page.fmt(f)
    }
}
