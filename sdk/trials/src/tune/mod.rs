//! Finds the environment variables with which a program trains fastest.
//!
//! A search tries each setting alone and then together. Its winner is also its luckiest, so
//! the reported speed-up comes only from new pairs of trials, which run in alternating order.

mod candidates;
mod measurement;
mod outcome;
#[cfg(test)]
mod tests;

use candle_meter_record::Estimate;

pub use self::candidates::Environment;
use self::measurement::{Length, Measurement, Steps};
pub use self::outcome::{LossCheck, Outcome, Tried, summarize};
use crate::statistics::{mean, standard_error, t_critical};
use crate::{Error, Runner};

/// So many candidates get further trials, and so many each in all.
const FINALISTS: usize = 3;
const FINALIST_TRIALS: usize = 3;
/// A candidate with more variables must be faster by this factor.
const FACTOR_PER_VARIABLE: f64 = 1.02;
const PAIRS: [usize; 2] = [5, 12];
/// Each tail of the interval, which is the gate's 98%.
const TAIL: f64 = 0.01;
/// A gain counts only if its whole interval is above this.
const MIN_SPEEDUP: f64 = 1.02;
/// A gain is measured until its interval's ends differ by no more than this factor.
const MAX_SPREAD: f64 = 1.25;

/// A trial that is about to start.
pub struct Progress<'a> {
    /// Its number, from 1.
    pub trial: usize,
    /// What it is for, such as `trying`.
    pub stage: &'static str,
    /// What it sets. Empty for the program as it is.
    pub environment: &'a Environment,
}

/// Tunes `command`, which is a program and its arguments. Each trial is killed once it has run enough steps.
pub fn tune(
    command: &[String],
    runner: Runner<'_>,
    mut report: impl FnMut(Progress<'_>),
) -> Result<Outcome, Error> {
    let mut trial = 0;
    search(|stage, environment, length| {
        trial += 1;
        report(Progress {
            trial,
            stage,
            environment,
        });
        Measurement::take(command, environment, length, runner)
    })
}

/// One setting, with its trials in the search.
struct Candidate {
    environment: Environment,
    trials: Vec<Measurement>,
    /// Whether the program failed with it.
    has_failed: bool,
}

struct Search<F> {
    run: F,
    steps: Steps,
    /// The trials of the program as it is.
    unchanged: Vec<Measurement>,
    candidates: Vec<Candidate>,
}

fn search(
    mut run: impl FnMut(&'static str, &Environment, Length) -> Result<Measurement, Error>,
) -> Result<Outcome, Error> {
    let first = run("measuring", &Environment::new(), Length::Enough)?;
    let (threads, allocators) = (
        candidates::threads(&first.run),
        candidates::allocators(&first.run),
    );
    let mut search = Search {
        run,
        steps: first.steps,
        unchanged: vec![first],
        candidates: Vec::new(),
    };
    search.try_each(allocators.into_iter())?;
    let allocator = search
        .ranked()
        .first()
        .map(|&best| search.candidates[best].environment.clone());
    search.try_each(threads.iter().cloned())?;
    if let Some(allocator) = allocator {
        search.try_each(
            threads
                .into_iter()
                .map(|own| own.into_iter().chain(allocator.clone()).collect()),
        )?;
    }
    let again = (search.run)(
        "measuring",
        &Environment::new(),
        Length::Steps(search.steps),
    )?;
    search.unchanged.push(again);

    let mut finalists = search.ranked();
    finalists.truncate(FINALISTS);
    for _ in 1..FINALIST_TRIALS {
        finalists
            .iter()
            .try_for_each(|&index| search.try_one(index))?;
    }
    let best = search
        .ranked()
        .into_iter()
        .find(|index| finalists.contains(index));
    let environment = best
        .map(|best| search.candidates[best].environment.clone())
        .unwrap_or_default();
    let pairs = if environment.is_empty() {
        Vec::new()
    } else {
        search.confirm(&environment)?
    };
    Ok(search.outcome(environment, &pairs))
}

impl<F: FnMut(&'static str, &Environment, Length) -> Result<Measurement, Error>> Search<F> {
    fn try_each(
        &mut self,
        mut environments: impl Iterator<Item = Environment>,
    ) -> Result<(), Error> {
        environments.try_for_each(|environment| {
            self.candidates.push(Candidate {
                environment,
                trials: Vec::new(),
                has_failed: false,
            });
            self.try_one(self.candidates.len() - 1)
        })
    }

    fn try_one(&mut self, index: usize) -> Result<(), Error> {
        let candidate = &mut self.candidates[index];
        match (self.run)("trying", &candidate.environment, Length::Steps(self.steps)) {
            Ok(trial) => candidate.trials.push(trial),
            Err(Error::Command { .. }) => candidate.has_failed = true,
            Err(error) => return Err(error),
        }
        Ok(())
    }

    /// Why a candidate must not be used, however fast it is.
    fn problem(&self, candidate: &Candidate) -> Option<&'static str> {
        let differs = self.loss_check() == LossCheck::Agrees
            && !(candidate.trials.iter()).all(|trial| trial.agrees_with(&self.unchanged[0]));
        (candidate.has_failed.then_some("the program failed"))
            .or(differs.then_some("the loss differs"))
    }

    /// The indices of the usable candidates, the best first.
    fn ranked(&self) -> Vec<usize> {
        let score = |own: &Candidate| {
            step_ms(&own.trials) * FACTOR_PER_VARIABLE.powi(own.environment.len() as i32)
        };
        let mut usable: Vec<_> = (0..self.candidates.len())
            .filter(|&index| self.problem(&self.candidates[index]).is_none())
            .collect();
        usable.sort_by(|&a, &b| score(&self.candidates[a]).total_cmp(&score(&self.candidates[b])));
        usable
    }

    /// Runs pairs of trials, without and with `environment`, until they show a gain or rule one out.
    fn confirm(&mut self, environment: &Environment) -> Result<Vec<[Measurement; 2]>, Error> {
        let (mut pairs, none, length) = (
            Vec::new(),
            Environment::new(),
            Length::WithEnergy(self.steps),
        );
        while pairs.len() < PAIRS[1] {
            let mut order = [&none, environment];
            order.rotate_left(pairs.len() % 2);
            let mut pair = [
                (self.run)("confirming", order[0], length)?,
                (self.run)("confirming", order[1], length)?,
            ];
            pair.rotate_left(pairs.len() % 2);
            pairs.push(pair);
            let is_settled = |speedup: Estimate| {
                speedup.value < MIN_SPEEDUP
                    || (speedup.low > MIN_SPEEDUP && speedup.high < MAX_SPREAD * speedup.low)
            };
            if pairs.len() >= PAIRS[0]
                && ratio(&pairs, |trial| Some(trial.step_ms)).is_some_and(is_settled)
            {
                break;
            }
        }
        Ok(pairs)
    }

    fn loss_check(&self) -> LossCheck {
        match &self.unchanged[..] {
            [first, ..] if first.losses.is_empty() => LossCheck::NotRecorded,
            [first, second, ..] if second.repeats(first) => LossCheck::Agrees,
            _ => LossCheck::NotRepeatable,
        }
    }

    fn outcome(&self, environment: Environment, pairs: &[[Measurement; 2]]) -> Outcome {
        let unchanged_ms = step_ms(&self.unchanged);
        let tried = |own: &Candidate| Tried {
            environment: own.environment.clone(),
            trials: own.trials.len(),
            speedup: (!own.trials.is_empty()).then(|| unchanged_ms / step_ms(&own.trials)),
            problem: self.problem(own),
        };
        let mut outcome = Outcome {
            speedup: Estimate::new(1.0, 1.0, 1.0),
            environment: Environment::new(),
            step_ms_before: unchanged_ms,
            step_ms_after: unchanged_ms,
            energy_saved_percent: None,
            energy_basis: None,
            loss: self.loss_check(),
            pairs: pairs.len(),
            steps: self.steps.count,
            tried: self.candidates.iter().map(tried).collect(),
        };
        if let Some(speedup) =
            ratio(pairs, |trial| Some(trial.step_ms)).filter(|speedup| speedup.low > MIN_SPEEDUP)
        {
            let saved = |ratio: f64| 100.0 * (1.0 - 1.0 / ratio);
            outcome.step_ms_before =
                mean(pairs.iter().map(|[before, _]| before.step_ms.ln())).exp();
            outcome.step_ms_after = outcome.step_ms_before / speedup.value;
            outcome.energy_saved_percent =
                ratio(pairs, |trial| trial.joules_per_step).map(|ratio| ratio.map(saved));
            let bases = pairs
                .as_flattened()
                .iter()
                .filter_map(|trial| trial.energy_basis);
            outcome.energy_basis = outcome.energy_saved_percent.and(bases.max());
            (outcome.speedup, outcome.environment) = (speedup, environment);
        }
        outcome
    }
}

/// The geometric mean.
fn step_ms(trials: &[Measurement]) -> f64 {
    mean(trials.iter().map(|trial| trial.step_ms.ln())).exp()
}

/// A figure before over after, by a paired t test on its logarithms. It needs two pairs that have it.
fn ratio(
    pairs: &[[Measurement; 2]],
    figure: impl Fn(&Measurement) -> Option<f64>,
) -> Option<Estimate> {
    let logs = pairs
        .iter()
        .filter_map(|[before, after]| Some((figure(before)? / figure(after)?).ln()));
    let logs = Some(logs.filter(|log| log.is_finite()).collect::<Vec<_>>())
        .filter(|logs| logs.len() > 1)?;
    let (size, margin) = (
        mean(logs.iter().copied()),
        t_critical(TAIL, logs.len() as f64 - 1.0) * standard_error(&logs),
    );
    Some(Estimate::new(size, size - margin, size + margin).map(f64::exp))
}
