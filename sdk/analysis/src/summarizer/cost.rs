//! Computes a run's cost from its prices, its duration and its energy.

use candle_meter_record::{Estimate, Tariff, sort};

use crate::{Cost, CostPart, LayerSummary, PhaseSummary, Steps, Summary};

/// The cost of a job. `whole` is its summary, and `ranks` are those of its processes.
pub fn job_cost(tariff: &Tariff, whole: &Summary, ranks: &[&Summary]) -> Cost {
    let mut hosts: Vec<_> = whole.job.ranks.iter().map(|rank| &rank.host).collect();
    sort::by(&mut hosts, Ord::cmp);
    hosts.dedup();
    let (machines, pue) = (hosts.len() as f64, whole.emissions.pue.unwrap_or(1.0));
    let billed_j = whole.energy.total_j.map(|joules| joules * pue);
    // Phases, layers and the forecast are the first rank's, so scale their energy up to the
    // job's.
    let own_j = ranks.first().and_then(|first| first.energy.total_j);
    let scale = billed_j
        .zip(own_j)
        .map(|(all, own)| if own > 0.0 { all / own } else { pue });
    let usd = |seconds: f64, joules: Option<f64>| {
        let joules = joules.zip(scale).map(|(joules, scale)| joules * scale);
        tariff.usd(machines * seconds, joules)
    };
    let total_usd = tariff.usd(machines * whole.duration_s, billed_j);
    let machine_usd = tariff.machine_usd(machines * whole.duration_s);
    let per_million = |count: fn(&Steps) -> Option<u64>| {
        let counts = ranks.iter().map(|rank| Some(count(&rank.training)? as f64));
        Some(1e6 * total_usd? / counts.sum::<Option<f64>>().filter(|&all| all > 0.0)?)
    };
    let part = |path: &String, seconds, joules| CostPart {
        path: path.clone(),
        usd: usd(seconds, joules),
    };
    let phase_cost =
        |phase: &PhaseSummary| part(&phase.path, phase.duration_s, phase.usage.energy_j);
    let steps = &whole.training;
    let count = steps.steps as f64;
    let seconds_per_ms = count / steps.steps_per_s.unwrap_or(0.0) / steps.breakdown_ms.total();
    let layers = steps.layers.iter().filter(|_| seconds_per_ms.is_normal());
    let layer_cost = |layer: &LayerSummary| {
        let joules = layer.energy_j.map(|joules| joules * count);
        part(&layer.path, layer.total_ms * seconds_per_ms, joules)
    };
    let (remaining_s, final_j) = (whole.forecast.remaining_s, whole.forecast.final_energy_j);
    Cost {
        tariff: tariff.clone(),
        machines: hosts.len(),
        machine_usd,
        electricity_usd: billed_j.and_then(|joules| tariff.electricity_usd(joules)),
        total_usd,
        final_usd: final_cost(whole.duration_s, remaining_s, final_j, usd),
        usd_per_million_tokens: per_million(|steps| steps.tokens),
        usd_per_million_samples: per_million(|steps| steps.samples),
        idle_gpu_usd: machine_usd
            .zip(idle_share(whole, tariff, machines))
            .map(|(rent, idle)| rent * idle),
        phases: whole.phases.iter().map(phase_cost).collect(),
        layers: layers.map(layer_cost).collect(),
    }
}

/// The predicted cost at the end of a run. `usd` gives the cost of any seconds and joules.
pub fn final_cost(
    elapsed_s: f64,
    remaining_s: Option<Estimate>,
    energy_j: Option<Estimate>,
    usd: impl Fn(f64, Option<f64>) -> Option<f64>,
) -> Option<Estimate> {
    let remaining_s = remaining_s?;
    let at = |bound: fn(Estimate) -> f64| usd(elapsed_s + bound(remaining_s), energy_j.map(bound));
    Some(Estimate::new(
        at(|estimate| estimate.value)?,
        at(|estimate| estimate.low)?,
        at(|estimate| estimate.high)?,
    ))
}

/// The share of the paid GPU time in which no kernel ran.
fn idle_share(run: &Summary, tariff: &Tariff, machines: f64) -> Option<f64> {
    let gpus: Vec<_> = run.energy.gpus().collect();
    let busy_percent: Option<f64> = gpus.iter().map(|gpu| gpu.utilization_percent).sum();
    let busy = busy_percent? / 100.0;
    let paid_for = (machines * f64::from(tariff.gpus.unwrap_or(0))).max(gpus.len() as f64);
    let is_known = paid_for > 0.0 && (!gpus.is_empty() || run.device == "cpu");
    is_known.then(|| 1.0 - busy / paid_for)
}
