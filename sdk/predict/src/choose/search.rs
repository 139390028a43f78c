//! [`Search`], the input of `choose`. It filters the offers, applies the deadline and the budget,
//! and sorts what is left.

use std::cmp::Ordering;
use std::collections::BTreeMap;

use candle_meter_input::{Error, require, unknown};
use candle_meter_prices::{Prices, Shape, gpu_name, provider_name, region_name};
use candle_meter_report::StoredRun;

use super::estimator::RunEstimator;
use super::offers::{Offer, offers};
use super::ranking::{Candidate, Goal, LeftOut, Ranking, TimeBasis};
use crate::answer::PredictionRequest;
use crate::time_model::TimeModels;

/// A run, and the machines to consider for it. An empty list allows all.
#[derive(Clone, Debug, Default)]
#[allow(missing_docs, reason = "the names say it")]
pub struct Search {
    /// The run. Its batch is that of all the GPUs together.
    pub question: PredictionRequest,
    pub providers: Vec<String>,
    pub regions: Vec<String>,
    pub gpus: Vec<String>,
    pub max_gpus: Option<u32>,
    pub avoids_spot: bool,
    pub deadline_s: Option<f64>,
    pub budget_usd: Option<f64>,
    pub goal: Goal,
}

impl Search {
    /// Ranks the machines. `runs` are those that the predictor has learnt from. `g_per_kwh` gives
    /// the carbon intensity of a region such as `gcp:us-central1`.
    pub fn rank(
        &self,
        prices: &Prices,
        time_models: &mut TimeModels<'_>,
        runs: &[StoredRun],
        g_per_kwh: impl Fn(&str) -> Option<f64>,
    ) -> Result<Ranking, Error> {
        let offers = self.matching_offers(prices)?;
        let mut estimator = RunEstimator::new(&self.question, time_models, runs)?;
        let (mut candidates, mut left_out) = (Vec::new(), BTreeMap::<_, LeftOut>::new());
        let mut intensities = BTreeMap::new();
        for offer @ (shape, _) in &offers {
            let intensity = *intensities
                .entry(format!("{}:{}", shape.cloud(), shape.region))
                .or_insert_with_key(|region| g_per_kwh(region));
            let candidate = estimator.candidate(offer, intensity);
            match candidate.and_then(|candidate| self.check_limits(candidate)) {
                Ok(candidate) => candidates.push(candidate),
                Err(reason) => left_out.entry(reason).or_default().add(shape),
            }
        }
        mark_pareto_front(&mut candidates);
        sort(&mut candidates, self.goal);
        Ok(Ranking {
            measure_next: self.most_promising(&candidates),
            assumptions: estimator.assumptions(&candidates),
            model: estimator.model,
            steps: estimator.steps,
            batch: estimator.batch,
            ranked_by: self.goal,
            shapes: candidates,
            left_out: left_out
                .into_iter()
                .map(|(reason, group)| LeftOut { reason, ..group })
                .collect(),
        })
    }

    fn matching_offers<'a>(&self, prices: &'a Prices) -> Result<Vec<Offer<'a>>, Error> {
        let mut offers = offers(prices);
        let provider: Field = ("provider with GPUs", provider_name, |shape| &shape.provider);
        let gpu: Field = ("GPU among those offered", gpu_name, |shape| {
            shape.gpu.as_deref().unwrap_or("")
        });
        let region: Field = ("region among those offered", region_name, |shape| {
            &shape.region
        });
        retain_named(&mut offers, provider, &self.providers)?;
        retain_named(&mut offers, gpu, &self.gpus)?;
        retain_named(&mut offers, region, &self.regions)?;
        offers.retain(|(shape, _)| {
            shape.gpus <= self.max_gpus.unwrap_or(u32::MAX) && !(shape.spot && self.avoids_spot)
        });
        require!(
            !offers.is_empty(),
            "no machine with a price matches those filters"
        );
        Ok(offers)
    }

    /// Refuses a candidate that misses a limit, and marks one whose interval reaches past it.
    fn check_limits(&self, mut candidate: Candidate) -> Result<Candidate, String> {
        let deadline_s = self.deadline_s.unwrap_or(f64::INFINITY);
        let budget_usd = self.budget_usd.unwrap_or(f64::INFINITY);
        if candidate.time_s.value > deadline_s {
            return Err("they would miss the deadline".to_owned());
        }
        if candidate.cost_usd.value > budget_usd {
            return Err("they would cost more than the budget".to_owned());
        }
        candidate.at_risk =
            candidate.time_s.high > deadline_s || candidate.cost_usd.high > budget_usd;
        Ok(candidate)
    }

    /// Of the machines that have not been measured, the one that could beat the best by the most.
    fn most_promising(&self, ranked: &[Candidate]) -> Option<String> {
        let best = self.goal.score(ranked.first()?).value;
        let best_case = |candidate: &Candidate| {
            let score = self.goal.score(candidate);
            score.low.min(score.high)
        };
        ranked
            .iter()
            .filter(|candidate| {
                candidate.basis != TimeBasis::Measured && best_case(candidate) < best
            })
            .min_by(|a, b| best_case(a).total_cmp(&best_case(b)))
            .map(|candidate| candidate.name.clone())
    }
}

/// A field to filter by: its name in errors, how to normalise a user's value, and how to read it.
type Field = (&'static str, fn(&str) -> String, fn(&Shape) -> &str);

/// Keeps the offers whose field is one of `names`. A name that no offer has is an error, so that a
/// typo does not give an empty ranking.
fn retain_named(offers: &mut Vec<Offer<'_>>, field: Field, names: &[String]) -> Result<(), Error> {
    let (what, normalize, value_of) = field;
    let wanted: Vec<_> = names.iter().map(|name| normalize(name)).collect();
    // An empty value, as in a price with no region, matches every name.
    let matches = |value: &str, key: &str| value.is_empty() || value == key;
    for (name, key) in names.iter().zip(&wanted) {
        let values = || offers.iter().map(|(shape, _)| value_of(shape));
        if !values().any(|value| matches(value, key)) {
            let known = values().map(|value| (value, value.to_owned()));
            return Err(unknown(what, (name, key), known, ""));
        }
    }
    if !wanted.is_empty() {
        offers.retain(|(shape, _)| wanted.iter().any(|key| matches(value_of(shape), key)));
    }
    Ok(())
}

/// Sorts by `goal`, then by cost, and then by emissions.
fn sort(candidates: &mut [Candidate], goal: Goal) {
    let key = |candidate: &Candidate| {
        [goal, Goal::Cost, Goal::Emissions].map(|goal| goal.score(candidate).value)
    };
    candidates.sort_by(|a, b| key(a).partial_cmp(&key(b)).unwrap_or(Ordering::Equal));
}

/// Marks the candidates that no other beats in both time and cost. Of several equal ones, only that
/// with the lowest emissions is marked.
fn mark_pareto_front(candidates: &mut [Candidate]) {
    sort(candidates, Goal::Time);
    let mut least_usd = f64::INFINITY;
    for candidate in candidates {
        candidate.on_front = candidate.cost_usd.value < least_usd;
        least_usd = least_usd.min(candidate.cost_usd.value);
    }
}
