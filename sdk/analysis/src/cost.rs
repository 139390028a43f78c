//! What a run cost, and on what.

use std::collections::BTreeSet;

use candle_meter_record::{Estimate, RESERVED_KIND, Tariff};
use serde::Serialize;

use crate::text::cell;
use crate::{Column, Page, Steps, Summary, Table};

const LISTED_LAYERS: usize = 5;

/// What a run has cost, in US dollars. `None` means unknown, never zero.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Cost {
    /// The prices.
    #[serde(flatten)]
    pub tariff: Tariff,
    /// How many hosts the job ran on. Each is paid for from its start to its end.
    pub machines: usize,
    /// The rent.
    pub machine_usd: Option<f64>,
    /// The electricity.
    pub electricity_usd: Option<f64>,
    /// Both, so far.
    pub total_usd: Option<f64>,
    /// Both, as predicted for the end of a run that has steps to go.
    pub final_usd: Option<Estimate>,
    /// The total over all the tokens that were trained on.
    pub usd_per_million_tokens: Option<f64>,
    /// The same for samples.
    pub usd_per_million_samples: Option<f64>,
    /// The rent for the time in which the GPUs ran nothing. One that the run did not use counts as idle.
    pub idle_gpu_usd: Option<f64>,
    /// Each phase, with those inside it.
    pub phases: Vec<CostPart>,
    /// Each row of the training steps, over the whole run, with those inside it. They are apportioned.
    pub layers: Vec<CostPart>,
}

/// What a phase or a layer cost.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct CostPart {
    /// Its path.
    pub path: String,
    /// Its cost.
    pub usd: Option<f64>,
}

impl Cost {
    /// `whole` is the summary of the job, and `ranks` those of its processes.
    #[doc(hidden)]
    pub fn new(tariff: &Tariff, whole: &Summary, ranks: &[&Summary]) -> Self {
        let hosts: BTreeSet<_> = whole.job.ranks.iter().map(|rank| &rank.host).collect();
        let (machines, pue) = (hosts.len() as f64, whole.emissions.pue.unwrap_or(1.0));
        let billed_j = whole.energy.total_j.map(|joules| joules * pue);
        // Phases, layers and the forecast are the first rank's, so the job's energy is shared as its is.
        let own_j = ranks.first().and_then(|first| first.energy.total_j);
        let scale = billed_j
            .zip(own_j)
            .map(|(all, own)| if own > 0.0 { all / own } else { pue });
        let usd = |seconds: f64, joules: Option<f64>| {
            tariff.usd(
                machines * seconds,
                joules.zip(scale).map(|(joules, scale)| joules * scale),
            )
        };
        let total_usd = tariff.usd(machines * whole.duration_s, billed_j);
        let machine_usd = tariff.machine_usd(machines * whole.duration_s);
        let per_million = |count: fn(&Steps) -> Option<u64>| {
            let counts = ranks.iter().map(|rank| Some(count(&rank.training)? as f64));
            Some(1e6 * total_usd? / counts.sum::<Option<f64>>().filter(|&all| all > 0.0)?)
        };
        let part = |path: &String, usd| CostPart {
            path: path.clone(),
            usd,
        };
        let steps = &whole.training;
        let count = steps.steps as f64;
        let seconds_per_ms = count / steps.steps_per_s.unwrap_or(0.0) / steps.breakdown_ms.total();
        let layers = steps.layers.iter().filter(|_| seconds_per_ms.is_normal());
        let forecast = &whole.forecast;
        Self {
            tariff: tariff.clone(),
            machines: hosts.len(),
            machine_usd,
            electricity_usd: billed_j.and_then(|joules| tariff.electricity_usd(joules)),
            total_usd,
            final_usd: at_the_end(
                whole.duration_s,
                forecast.remaining_s,
                forecast.final_energy_j,
                usd,
            ),
            usd_per_million_tokens: per_million(|steps| steps.tokens),
            usd_per_million_samples: per_million(|steps| steps.samples),
            idle_gpu_usd: machine_usd
                .zip(idle_share(whole, tariff, machines))
                .map(|(rent, idle)| rent * idle),
            phases: whole
                .phases
                .iter()
                .map(|it| part(&it.path, usd(it.duration_s, it.usage.energy_j)))
                .collect(),
            layers: layers
                .map(|it| {
                    part(
                        &it.path,
                        usd(
                            it.total_ms * seconds_per_ms,
                            it.energy_j.map(|joules| joules * count),
                        ),
                    )
                })
                .collect(),
        }
    }

    /// Adds the cost of `run` to a report.
    #[doc(hidden)]
    pub fn write(&self, run: &Summary, page: &mut Page) {
        page.section("Cost").say(self.headline(run.complete));
        let rates = [
            (self.usd_per_million_tokens, "a million tokens"),
            (self.usd_per_million_samples, "a million samples"),
        ];
        let rate = rates.into_iter().find(|(usd, _)| usd.is_some());
        let figures = [
            self.final_usd.map(|usd| {
                format!(
                    "{} by the end",
                    cell::estimate(usd, |usd| cell::usd(Some(usd)))
                )
            }),
            rate.map(|(usd, unit)| format!("{} {unit}", cell::usd(usd))),
            self.idle_gpu_usd
                .map(|usd| format!("{} paid for an idle GPU", cell::usd(Some(usd)))),
        ];
        let figures: Vec<_> = figures.into_iter().flatten().collect();
        if !figures.is_empty() {
            page.say(format!("{}.", figures.join(", ")));
        }
        let Some(total) = self.total_usd else { return };

        let rows = run.training.layers.iter().zip(&self.layers);
        let outermost = rows.filter(|(row, _)| {
            row.parent.is_none() && (row.kind != RESERVED_KIND || row.total_ms > 0.0)
        });
        let mut layers: Vec<_> = outermost.map(|(_, part)| part).collect();
        layers.sort_by(|a, b| b.usd.unwrap_or(0.0).total_cmp(&a.usd.unwrap_or(0.0)));
        layers.truncate(LISTED_LAYERS);
        for (title, parts) in [
            ("Cost of phases", self.phases.iter().collect::<Vec<_>>()),
            ("Costliest layers", layers),
        ] {
            let mut table = Table::new(Column::names(title, 32), [("", 10), ("share", 6)]);
            for CostPart { path, usd } in &parts {
                let share = usd.map_or(String::new(), |usd| cell::share(usd, total));
                table.row([path.clone(), cell::usd(*usd), share]);
            }
            if !parts.is_empty() {
                page.table(table);
            }
        }
    }

    fn headline(&self, is_complete: bool) -> String {
        let tariff = &self.tariff;
        if let Some(reason) = &tariff.unpriced {
            return format!("Cost: unknown, as {reason}.");
        }
        let rent = tariff.usd_per_hour.map(|usd| {
            let count = if self.machines > 1 {
                format!("{} × ", self.machines)
            } else {
                String::new()
            };
            let machine = tariff.machine.as_ref().map(|name| format!(" for `{name}`"));
            let origin = tariff
                .price_origin
                .as_ref()
                .map(|origin| format!(" ({origin})"));
            format!(
                "{count}{} an hour{}{}",
                cell::usd(Some(usd)),
                machine.unwrap_or_default(),
                origin.unwrap_or_default()
            )
        });
        let power = tariff
            .usd_per_kwh
            .map(|usd| format!("{} a kWh", cell::usd(Some(usd))));
        let prices = rent
            .into_iter()
            .chain(power)
            .collect::<Vec<_>>()
            .join(" and ");
        match self.total_usd {
            None => format!("Cost: unknown at {prices}, as the run has no energy."),
            total => format!(
                "Cost: {}{}, at {prices}.",
                cell::usd(total),
                if is_complete { "" } else { " so far" }
            ),
        }
    }
}

/// The cost at the end of a run, given that of any seconds and joules.
pub fn at_the_end(
    elapsed_s: f64,
    remaining_s: Option<Estimate>,
    energy_j: Option<Estimate>,
    usd: impl Fn(f64, Option<f64>) -> Option<f64>,
) -> Option<Estimate> {
    let remaining_s = remaining_s?;
    let at = |bound: fn(Estimate) -> f64| usd(elapsed_s + bound(remaining_s), energy_j.map(bound));
    let mut all = Estimate::default();
    (all.value, all.low, all.high) = (at(|it| it.value)?, at(|it| it.low)?, at(|it| it.high)?);
    Some(all)
}

fn idle_share(run: &Summary, tariff: &Tariff, machines: f64) -> Option<f64> {
    let gpus: Vec<_> = run
        .energy
        .components
        .iter()
        .filter_map(|part| part.gpu.as_ref())
        .collect();
    let busy: f64 = gpus
        .iter()
        .map(|gpu| gpu.utilization_percent)
        .sum::<Option<f64>>()?
        / 100.0;
    let paid_for = (machines * f64::from(tariff.gpus.unwrap_or(0))).max(gpus.len() as f64);
    let is_known = paid_for > 0.0 && (!gpus.is_empty() || run.device == "cpu");
    is_known.then(|| 1.0 - busy / paid_for)
}
