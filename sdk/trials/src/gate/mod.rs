//! The gate: finds out whether a change made a model slower or larger, and in which layer and
//! operator.
//!
//! The *base* is the program before the change, and the *head* is the program after it. A *pair* is
//! one trial of each. A *metric* is one quantity of one layer, such as its forward time. A layer's
//! *own* metrics leave out its children. A *marked* layer is one that the program named, or
//! `(unowned)`. The meter may have *inferred* more layers inside it.
//!
//! - [`compare`] tests times and energy over many pairs (`comparison`).
//! - [`check`] tests one trial against a [`Baseline`] (`counts`) and against budgets (`budgets`).
//!
//! Both follow the user's [`Rules`], and return an [`Outcome`] that [`formats`] prints. `causes`
//! adds the operators that account for each regression.

mod baseline;
mod budgets;
mod causes;
mod comparison;
mod counts;
pub mod formats;
mod matching;
mod outcome;
mod rules;

use std::iter::successors;
use std::time::Duration;

pub use self::baseline::Baseline;
use self::comparison::Comparison;
pub use self::outcome::{
    Change, MIN_PAIRS, Measure, OperatorChange, OperatorStatus, Outcome, Renamed, Unmatched,
    Verdict,
};
pub use self::rules::Rules;
use crate::{Error, Trial};

/// The number of pairs at the first look. A *look* is an interim analysis of the pairs so far.
const FIRST_LOOK: usize = 5;
/// Each look has this many times the pairs of the one before.
const LOOK_GROWTH: f64 = 1.4;

/// When to stop a comparison that is still inconclusive.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// The most pairs to run.
    pub pairs: usize,
    /// No pair is started that would probably end after this time.
    pub time: Duration,
}

/// Compares pairs until the verdict is clear or a limit is reached.
///
/// `next_pair` returns a trial of the base, a trial of the head, and how long the two took.
pub fn compare(
    rules: &Rules,
    limits: Limits,
    mut next_pair: impl FnMut() -> Result<([Trial; 2], Duration), Error>,
) -> Result<Outcome, Error> {
    let next_look = |&pairs: &usize| Some((pairs as f64 * LOOK_GROWTH).ceil() as usize);
    let looks: Vec<_> = successors(Some(FIRST_LOOK), next_look)
        .take_while(|&pairs| pairs < limits.pairs)
        .collect();
    let (first_pair, mut elapsed) = next_pair()?;
    let mut comparison = Comparison::new(first_pair, rules, looks.len() + 1)?;
    // The first pair may have built the programs, so its time does not predict the second's.
    let mut next_duration = Duration::ZERO;
    loop {
        let pairs = comparison.pairs();
        let is_last = pairs >= limits.pairs || elapsed.saturating_add(next_duration) >= limits.time;
        if is_last || looks.contains(&pairs) {
            let mut outcome = comparison.analyze(is_last)?;
            outcome.seconds = Some(elapsed.as_secs_f64());
            if is_last || outcome.verdict != Verdict::Inconclusive {
                return Ok(outcome);
            }
        }
        let (pair, duration) = next_pair()?;
        comparison.add(&pair)?;
        elapsed += duration;
        next_duration = duration.mul_f64(1.5);
    }
}

/// Checks one trial against its budgets, and against a baseline if there is one.
pub fn check(head: &Trial, baseline: Option<&Baseline>, rules: &Rules) -> Result<Outcome, Error> {
    let mut outcome = match baseline {
        Some(baseline) => baseline.compare(head, rules)?,
        None => Outcome::default(),
    };
    rules.require_matches(head.rows.iter())?;
    budgets::check(&[budgets::usage(head, rules)?], &mut outcome);
    Ok(outcome.with_final_verdict())
}

#[cfg(test)]
mod tests;
