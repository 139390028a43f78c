//! Tells whether a change made a model slower or larger, and where.

mod baseline;
mod budgets;
mod comparison;
pub mod formats;
mod matching;
mod outcome;
mod rules;
mod series;
mod statistics;

use std::time::Duration;

pub use self::baseline::Baseline;
use self::comparison::Comparison;
pub use self::outcome::{Change, Measure, Outcome, Renamed, Unmatched, Verdict};
pub use self::rules::Rules;
pub(crate) use self::statistics::{critical, quantile};
use crate::{Error, Trial};

/// With fewer, there is no telling the noise.
pub const LEAST_PAIRS: usize = 3;
const FIRST_LOOK: usize = 5;
/// Each look has this many times the pairs of the one before.
const LOOK_GROWTH: f64 = 1.4;

/// When to stop, if the answer is not clear before.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs, reason = "the names say it")]
pub struct Limits {
    pub pairs: usize,
    pub time: Duration,
}

/// Compares pairs of base and head until the answer is clear. `next_pair` also says how long it took.
pub fn compare(
    rules: &Rules,
    limits: Limits,
    mut next_pair: impl FnMut() -> Result<([Trial; 2], Duration), Error>,
) -> Result<Outcome, Error> {
    let looks = std::iter::successors(Some(FIRST_LOOK), |&pairs| {
        Some((pairs as f64 * LOOK_GROWTH).ceil() as usize)
    });
    let looks: Vec<_> = looks.take_while(|&pairs| pairs < limits.pairs).collect();
    let (first, mut last_took) = next_pair()?;
    let (mut comparison, mut elapsed) =
        (Comparison::new(first, rules, looks.len() + 1)?, last_took);
    loop {
        let pairs = comparison.pairs();
        // The first pair may have built the programs, and so says little of the next.
        let next_takes = if pairs > 1 {
            last_took.mul_f64(1.5)
        } else {
            Duration::ZERO
        };
        let is_last = pairs >= limits.pairs || elapsed.saturating_add(next_takes) >= limits.time;
        if is_last || looks.contains(&pairs) {
            let outcome = Outcome {
                seconds: Some(elapsed.as_secs_f64()),
                ..comparison.look(is_last)?
            };
            if is_last || outcome.verdict != Verdict::Inconclusive {
                return Ok(outcome);
            }
        }
        let (pair, took) = next_pair()?;
        comparison.add(&pair)?;
        (last_took, elapsed) = (took, elapsed + took);
    }
}

/// Holds one trial to its budgets, and to a baseline if there is one.
pub fn check(head: &Trial, baseline: Option<&Baseline>, rules: &Rules) -> Result<Outcome, Error> {
    let mut outcome = baseline.map_or(Ok(Outcome::default()), |baseline| {
        baseline.judge(head, rules)
    })?;
    rules.check_against(head.rows.iter())?;
    budgets::judge(&[budgets::usage(head, rules)?], &mut outcome);
    Ok(outcome.settled())
}

/// Of the samples and the tokens in the base's first step and in the head's.
fn size_note(base: [Option<u64>; 2], head: [Option<u64>; 2]) -> Option<String> {
    let mut sizes = ["samples", "tokens"].into_iter().zip(base).zip(head);
    sizes.find_map(|((what, base), head)| {
        let (base, head) = base.zip(head).filter(|(base, head)| base != head)?;
        Some(format!("The two do not do the same work: a step has {base} {what} in the base, and {head} in the head."))
    })
}

#[cfg(test)]
mod tests;
