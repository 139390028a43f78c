//! Ranks the machines that could do a run.

mod pace;
mod text;

use std::collections::BTreeMap;

use candle_meter_input::{Error, named, require, unknown};
use candle_meter_prices::{Prices, Shape, gpu_name, provider_name, region_name};
use candle_meter_record::{Estimate, JOULES_PER_KWH, PriceOrigin};
use candle_meter_report::StoredRun;
use serde::Serialize;

use self::pace::{Pace, Pacer};
use crate::{PredictionRequest, Timers};

named! {
    /// What the best machine has least of, or of utilisation most.
    #[derive(Default)]
    pub enum Goal: "thing to rank by" {
        #[default]
        Cost = "cost",
        Time = "time",
        Emissions = "emissions",
        Utilization = "utilization" | "utilisation",
    }
}

/// Which machines to consider, and what for. An empty list allows all.
#[derive(Clone, Debug, Default)]
#[allow(missing_docs, reason = "the names say it")]
pub struct Search {
    /// Its batch is that of all the GPUs together.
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

/// The answer.
#[derive(Clone, Debug, Serialize)]
#[allow(missing_docs, reason = "the manual says what each field is")]
pub struct Ranking {
    pub model: String,
    pub steps: u64,
    pub batch: u64,
    pub ranked_by: Goal,
    pub shapes: Vec<Candidate>,
    pub left_out: Vec<LeftOut>,
    pub measure_next: Option<String>,
    pub assumptions: Vec<String>,
}

/// What the run would take on one shape.
#[derive(Clone, Debug, Serialize)]
#[allow(missing_docs, reason = "the manual says what each field is")]
pub struct Candidate {
    pub name: String,
    #[serde(flatten)]
    pub shape: Shape,
    pub usd_per_hour: f64,
    pub price_origin: PriceOrigin,
    pub basis: Knowledge,
    pub time_s: Estimate,
    pub cost_usd: Estimate,
    pub gpu_utilization_percent: Estimate,
    pub kg_co2e: Option<Estimate>,
    pub peak_bytes: u64,
    pub on_front: bool,
    pub at_risk: bool,
}

/// How a time is known.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Knowledge {
    /// From a run of this work on this shape.
    Measured,
    /// From a run on this GPU, with another batch, count or machine.
    Scaled,
    /// From other GPUs.
    Predicted,
}

/// Shapes that are not offered for one reason.
#[derive(Clone, Debug, Default, Serialize)]
#[allow(missing_docs, reason = "the manual says what each field is")]
pub struct LeftOut {
    pub reason: String,
    pub shapes: usize,
    pub gpus: Vec<String>,
}

impl Search {
    /// `runs` are those that the timers have learnt from. `g_per_kwh` gives the carbon intensity of a
    /// region such as `gcp:us-central1`.
    pub fn rank(
        &self,
        prices: &Prices,
        timers: &mut Timers<'_>,
        runs: &[StoredRun],
        g_per_kwh: impl Fn(&str) -> Option<f64>,
    ) -> Result<Ranking, Error> {
        let mut offers = prices.offers();
        self.narrow(&mut offers)?;
        let mut pacer = Pacer::new(&self.question, timers, runs)?;
        let (mut shapes, mut left_out, mut grids) =
            (Vec::new(), BTreeMap::<_, LeftOut>::new(), BTreeMap::new());
        for (shape, quote) in offers {
            let grid = *grids
                .entry(format!("{}:{}", shape.cloud(), shape.region))
                .or_insert_with_key(|region| g_per_kwh(region));
            let candidate = pacer.on(&shape).and_then(|pace| {
                self.within_limits(Candidate::new(
                    &shape,
                    quote.usd_per_hour(),
                    quote.origin(),
                    &pace,
                    grid,
                ))
            });
            match candidate {
                Ok(candidate) => shapes.push(candidate),
                Err(reason) => left_out.entry(reason).or_default().add(&shape),
            }
        }
        mark_front(&mut shapes);
        shapes.sort_by(|a, b| {
            let key = |it: &Candidate| {
                [
                    self.score(it).value,
                    it.cost_usd.value,
                    it.kg_co2e.map_or(f64::INFINITY, |kg| kg.value),
                ]
            };
            key(a)
                .partial_cmp(&key(b))
                .unwrap_or(std::cmp::Ordering::Equal)
        });
        Ok(Ranking {
            measure_next: self.most_promising(&shapes),
            assumptions: pacer.assumptions(&shapes),
            model: pacer.model.clone(),
            steps: pacer.steps,
            batch: pacer.batch,
            ranked_by: self.goal,
            shapes,
            left_out: left_out
                .into_iter()
                .map(|(reason, group)| LeftOut { reason, ..group })
                .collect(),
        })
    }

    /// A name that no offer has is a mistake, and not an empty answer.
    fn narrow<T>(&self, offers: &mut Vec<(Shape, T)>) -> Result<(), Error> {
        type Filter<'a> = (
            &'static str,
            &'a [String],
            fn(&str) -> String,
            fn(&Shape) -> &str,
        );
        let filters: [Filter<'_>; 3] = [
            (
                "provider with GPUs",
                &self.providers,
                provider_name,
                |shape| &shape.provider,
            ),
            ("GPU among those offered", &self.gpus, gpu_name, |shape| {
                shape.gpu.as_deref().unwrap_or_default()
            }),
            (
                "region among those offered",
                &self.regions,
                region_name,
                |shape| &shape.region,
            ),
        ];
        for (what, names, tidy, of) in filters.into_iter().filter(|filter| !filter.1.is_empty()) {
            let wanted: Vec<_> = names.iter().map(|name| tidy(name)).collect();
            // A price that names no region holds in all.
            let is_open = offers.iter().any(|(shape, _)| of(shape).is_empty());
            let known = || offers.iter().map(|(shape, _)| of(shape));
            if let Some((name, key)) = names
                .iter()
                .zip(&wanted)
                .find(|(_, key)| !is_open && known().all(|it| it != *key))
            {
                return Err(unknown(
                    what,
                    (name, key),
                    known().map(|it| (it, it.to_owned())),
                    "",
                ));
            }
            offers.retain(|(shape, _)| {
                of(shape).is_empty() || wanted.iter().any(|it| it == of(shape))
            });
        }
        offers.retain(|(shape, _)| {
            shape.gpus <= self.max_gpus.unwrap_or(u32::MAX) && !(shape.spot && self.avoids_spot)
        });
        require!(
            !offers.is_empty(),
            "no machine with a price is of that sort"
        );
        Ok(())
    }

    fn within_limits(&self, mut candidate: Candidate) -> Result<Candidate, String> {
        for (estimate, limit, reason) in [
            (
                candidate.time_s,
                self.deadline_s,
                "they would miss the deadline",
            ),
            (
                candidate.cost_usd,
                self.budget_usd,
                "they would cost more than the budget",
            ),
        ] {
            let limit = limit.unwrap_or(f64::INFINITY);
            if estimate.value > limit {
                return Err(reason.to_owned());
            }
            candidate.at_risk |= estimate.high > limit;
        }
        Ok(candidate)
    }

    /// Less is better.
    fn score(&self, candidate: &Candidate) -> Estimate {
        match self.goal {
            Goal::Cost => candidate.cost_usd,
            Goal::Time => candidate.time_s,
            Goal::Emissions => candidate
                .kg_co2e
                .unwrap_or(Estimate::around(f64::INFINITY, 0.0)),
            Goal::Utilization => candidate.gpu_utilization_percent.map(|busy| 100.0 - busy),
        }
    }

    /// Of the shapes that have not been measured, the one that could beat the best by most.
    fn most_promising(&self, ranked: &[Candidate]) -> Option<String> {
        let best = self.score(ranked.first()?).value;
        let hope =
            |candidate: &Candidate| self.score(candidate).low.min(self.score(candidate).high);
        let open = ranked
            .iter()
            .filter(|it| it.basis != Knowledge::Measured && hope(it) < best);
        open.min_by(|a, b| hope(a).total_cmp(&hope(b)))
            .map(|it| it.name.clone())
    }
}

impl Candidate {
    fn new(
        shape: &Shape,
        usd_per_hour: f64,
        price_origin: PriceOrigin,
        pace: &Pace,
        g_per_kwh: Option<f64>,
    ) -> Self {
        Self {
            name: shape.to_string(),
            shape: shape.clone(),
            usd_per_hour,
            price_origin,
            basis: pace.basis,
            time_s: pace.time_s,
            cost_usd: pace.time_s.map(|seconds| seconds / 3600.0 * usd_per_hour),
            gpu_utilization_percent: pace.busy.map(|share| 100.0 * share),
            kg_co2e: g_per_kwh.map(|grams| {
                pace.energy_j
                    .map(|joules| joules / JOULES_PER_KWH * grams / 1e3)
            }),
            peak_bytes: pace.peak_bytes,
            on_front: false,
            at_risk: false,
        }
    }
}

impl LeftOut {
    fn add(&mut self, shape: &Shape) {
        let gpus = format!(
            "{}x{}",
            shape.gpus,
            shape.gpu.as_deref().unwrap_or_default()
        );
        self.shapes += 1;
        if let Err(place) = self.gpus.binary_search(&gpus) {
            self.gpus.insert(place, gpus);
        }
    }
}

/// Marks those that no other beats in both time and cost. Of equals, the cleanest stands for all.
fn mark_front(shapes: &mut [Candidate]) {
    let key = |it: &Candidate| {
        [
            it.time_s.value,
            it.cost_usd.value,
            it.kg_co2e.map_or(f64::INFINITY, |kg| kg.value),
        ]
    };
    shapes.sort_by(|a, b| {
        key(a)
            .partial_cmp(&key(b))
            .unwrap_or(std::cmp::Ordering::Equal)
    });
    let mut least_usd = f64::INFINITY;
    for candidate in shapes {
        candidate.on_front = candidate.cost_usd.value < least_usd;
        least_usd = least_usd.min(candidate.cost_usd.value);
    }
}
