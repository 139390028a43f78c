//! [`Ranking`], the result of `choose`: each machine with its predicted time, cost and emissions.

use candle_meter_input::named;
use candle_meter_prices::Shape;
use candle_meter_record::{Estimate, PriceOrigin};
use serde::Serialize;

named! {
    /// What machines are ranked by. For utilisation the highest is best, and otherwise the lowest.
    #[derive(Default)]
    pub enum Goal: "thing to rank by" {
        #[default]
        Cost = "cost",
        Time = "time",
        Emissions = "emissions",
        Utilization = "utilization" | "utilisation",
    }
}

/// The machines that can do a run, the best first. It prints as text.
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

/// What the run would take on one machine.
#[derive(Clone, Debug, Serialize)]
#[allow(missing_docs, reason = "the manual says what each field is")]
pub struct Candidate {
    pub name: String,
    #[serde(flatten)]
    pub shape: Shape,
    pub usd_per_hour: f64,
    pub price_origin: PriceOrigin,
    pub basis: TimeBasis,
    pub time_s: Estimate,
    pub cost_usd: Estimate,
    pub gpu_utilization_percent: Estimate,
    pub kg_co2e: Option<Estimate>,
    pub peak_bytes: u64,
    /// Whether it is on the Pareto front of time and cost.
    pub on_front: bool,
    /// Whether its interval reaches past the deadline or the budget.
    pub at_risk: bool,
}

/// How a candidate's time is known.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum TimeBasis {
    /// From a run of this work on this machine.
    Measured,
    /// From a run on this GPU, with another batch, number of GPUs or host.
    Scaled,
    /// From other GPUs.
    Predicted,
}

/// The machines that were left out of a ranking for the same reason.
#[derive(Clone, Debug, Default, Serialize)]
#[allow(missing_docs, reason = "the manual says what each field is")]
pub struct LeftOut {
    pub reason: String,
    pub shapes: usize,
    pub gpus: Vec<String>,
}

impl Goal {
    /// A candidate's score, where lower is better.
    pub(super) fn score(self, candidate: &Candidate) -> Estimate {
        match self {
            Self::Cost => candidate.cost_usd,
            Self::Time => candidate.time_s,
            Self::Emissions => candidate
                .kg_co2e
                .unwrap_or(Estimate::around(f64::INFINITY, 0.0)),
            Self::Utilization => candidate.gpu_utilization_percent.map(|busy| 100.0 - busy),
        }
    }
}

impl LeftOut {
    pub(super) fn add(&mut self, shape: &Shape) {
        let gpus = format!("{}x{}", shape.gpus, shape.gpu.as_deref().unwrap_or(""));
        self.shapes += 1;
        if let Err(index) = self.gpus.binary_search(&gpus) {
            self.gpus.insert(index, gpus);
        }
    }
}
