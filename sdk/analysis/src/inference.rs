//! The figures of an inference benchmark, by optimum-benchmark's formulas.

use std::collections::BTreeMap;

use candle_meter_record::{
    Basis, DECODE_PHASE, FORWARD_PHASE, Inference, MemoryPeaks, Nanos, PREFILL_PHASE, WAIT_PHASE,
};
use serde::Serialize;

use crate::text::cell;
use crate::{Column, Page, Summary, Table, quantile};

/// What a benchmark measured. `None` means unknown, never zero.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct InferenceSummary {
    /// How many requests, after the warm-up.
    pub requests: usize,
    /// Samples in each.
    pub batch: u64,
    /// Tokens that each generates for a sample.
    pub new_tokens: Option<u64>,
    /// How they came, unless that was back to back.
    pub arrivals: Option<String>,
    /// The forward pass, per sample. In generation it is the prefill, and its latency the time to the
    /// first token.
    pub forward: InferencePart,
    /// The tokens after the first, per token.
    pub decode: Option<InferencePart>,
    /// Both together, per token.
    pub generate: Option<InferencePart>,
    /// From a request's arrival to its end, with its wait in the queue.
    pub response_s: Option<Latency>,
    /// The energy of the requests.
    pub active_energy_j: Option<f64>,
    /// The energy of the waits for them, which is in no other figure here.
    pub idle_energy_j: Option<f64>,
}

/// One part of a request. Its unit is a sample or a token.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct InferencePart {
    /// Its time in one request.
    pub latency_s: Latency,
    /// Units a second.
    pub throughput: f64,
    /// Joules for a unit. Idle power is not subtracted.
    pub energy_j: Option<f64>,
    /// The same for each component.
    pub component_energy_j: BTreeMap<String, f64>,
    /// How those are known.
    pub energy_basis: Option<Basis>,
    /// Emissions for a unit.
    pub kg_co2e: Option<f64>,
    /// The peaks from the warm-up to its end.
    pub memory: MemoryPeaks,
}

/// A distribution of seconds. Percentiles lie on the line between the two nearest values.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Latency {
    /// The mean.
    pub mean: f64,
    /// The median.
    pub p50: f64,
    /// The 90th percentile.
    pub p90: f64,
    /// The 95th.
    pub p95: f64,
    /// The 99th.
    pub p99: f64,
    /// The standard deviation of the values themselves.
    pub stdev: f64,
    /// Each, in order.
    #[serde(skip)]
    pub values: Vec<f64>,
}

impl Latency {
    fn new(values: Vec<f64>) -> Self {
        let count = values.len() as f64;
        let mean = values.iter().sum::<f64>() / count;
        let squares: f64 = values.iter().map(|value| (value - mean).powi(2)).sum();
        let [p50, p90, p95, p99] =
            [0.5, 0.9, 0.95, 0.99].map(|it| quantile(values.clone(), it).unwrap_or(mean));
        let stdev = (squares / count).sqrt();
        Self {
            mean,
            p50,
            p90,
            p95,
            p99,
            stdev,
            values,
        }
    }
}

impl InferenceSummary {
    pub(crate) fn new(inference: &Inference, run: &Summary) -> Option<Self> {
        let Inference {
            batch,
            new_tokens,
            requests,
            ..
        } = inference;
        let latency = |time: fn([Nanos; 3]) -> Nanos| {
            Latency::new(requests.iter().map(|&it| time(it).as_secs()).collect())
        };
        let [first_memory, mut memory] = inference.memory;
        let gpus = run
            .energy
            .components
            .iter()
            .filter_map(|part| part.gpu.as_ref());
        memory.used_bytes = memory
            .used_bytes
            .or(gpus.filter_map(|gpu| gpu.memory_peak_bytes).max());
        let usages = |phases: &[&str]| {
            phases
                .iter()
                .filter_map(|it| Some(&run.phase(it)?.usage))
                .collect::<Vec<_>>()
        };
        let joules = |phases: &[&str]| {
            let usages = usages(phases);
            usages
                .iter()
                .map(|it| it.energy_j)
                .sum::<Option<f64>>()
                .filter(|_| !usages.is_empty())
        };
        let part = |latency_s: Latency, each: u64, phases: &[&str], memory| {
            let units = *batch as f64 * each as f64;
            let all_units = units * requests.len() as f64;
            let mut component_energy_j = BTreeMap::new();
            for (name, joules) in usages(phases).iter().flat_map(|it| &it.component_energy_j) {
                *component_energy_j.entry(name.clone()).or_default() += joules / all_units;
            }
            let energy_j = joules(phases).map(|joules| joules / all_units);
            let kg_per_j = run
                .emissions
                .kg_co2e
                .zip(run.energy.total_j)
                .map(|(kg, joules)| kg / joules);
            InferencePart {
                throughput: units / latency_s.mean,
                latency_s,
                energy_j,
                component_energy_j,
                energy_basis: usages(phases).iter().filter_map(|it| it.energy_basis).max(),
                kg_co2e: energy_j.zip(kg_per_j).map(|(joules, kg)| joules * kg),
                memory,
            }
        };
        let active = [FORWARD_PHASE, PREFILL_PHASE, DECODE_PHASE];
        let forward_memory = if new_tokens.is_some() {
            first_memory
        } else {
            memory
        };
        let decoded = new_tokens.filter(|&tokens| tokens > 1);
        (!requests.is_empty()).then(|| Self {
            requests: requests.len(),
            batch: *batch,
            new_tokens: *new_tokens,
            arrivals: inference.arrivals.clone(),
            forward: part(latency(|it| it[1]), 1, &active[..2], forward_memory),
            decode: decoded
                .map(|tokens| part(latency(|it| it[2]), tokens - 1, &[DECODE_PHASE], memory)),
            generate: new_tokens
                .map(|tokens| part(latency(|it| it[1] + it[2]), tokens, &active, memory)),
            response_s: inference
                .arrivals
                .as_ref()
                .map(|_| latency(|it| it.into_iter().sum())),
            active_energy_j: joules(&active),
            idle_energy_j: joules(&[WAIT_PHASE]),
        })
    }

    /// For the verdict.
    pub(crate) fn headline(&self) -> String {
        let first = cell::duration(self.forward.latency_s.p50);
        match &self.decode {
            Some(decode) => format!(
                "The first token takes {first}, and then come {} a second",
                cell::count(Some(decode.throughput))
            ),
            None => format!("A request takes {first}"),
        }
    }

    pub(crate) fn write(&self, page: &mut Page) {
        let plural = |count| if count == 1 { "" } else { "s" };
        let tokens = self
            .new_tokens
            .map(|tokens| format!(" and {tokens} new token{}", plural(tokens)))
            .unwrap_or_default();
        let arrivals = self.arrivals.as_deref().unwrap_or("back to back");
        page.section("Inference").say(format!(
            "{} request{} with a batch of {}{tokens}, {arrivals}",
            self.requests,
            plural(self.requests as u64),
            self.batch
        ));

        let columns = [
            ("p50", 9),
            ("p90", 9),
            ("p99", 9),
            ("per s", 7),
            ("energy", 9),
            ("emissions", 13),
        ];
        let mut table = Table::new(Column::names("Inference", 12), columns);
        let times = |name: &str, it: &Latency| {
            [name.to_owned()]
                .into_iter()
                .chain([it.p50, it.p90, it.p99].map(cell::duration))
        };
        for (name, part, unit) in [
            (
                self.new_tokens.map_or("forward", |_| "first token"),
                Some(&self.forward),
                "sample",
            ),
            ("decode", self.decode.as_ref(), "token"),
            ("generate", self.generate.as_ref(), "token"),
        ] {
            let Some(part) = part else { continue };
            let figures = [
                cell::count(Some(part.throughput)),
                cell::metric(part.energy_j, "J"),
                cell::carbon(part.kg_co2e),
            ];
            let basis = part
                .energy_basis
                .map(|basis| format!(", {}", basis.name()))
                .unwrap_or_default();
            table.row(times(name, &part.latency_s).chain(figures)).note =
                format!("per {unit}{basis}");
        }
        if let Some(response) = &self.response_s {
            table.row(times("response", response)).note = "with the wait in the queue".to_owned();
        }
        page.table(table);

        let MemoryPeaks {
            used_bytes,
            allocated_bytes,
            reserved_bytes,
            ..
        } = self.generate.as_ref().unwrap_or(&self.forward).memory;
        let peaks = [
            (used_bytes, "used"),
            (allocated_bytes, "allocated"),
            (reserved_bytes, "reserved"),
        ];
        let peaks: Vec<_> = peaks
            .iter()
            .filter(|it| it.0.is_some())
            .map(|(bytes, how)| format!("{} {how}", cell::bytes(*bytes)))
            .collect();
        if !peaks.is_empty() {
            page.say(format!("Peak memory: {}.", peaks.join(", ")));
        }
        if self.idle_energy_j.is_some() {
            let [active, idle] =
                [self.active_energy_j, self.idle_energy_j].map(|joules| cell::metric(joules, "J"));
            page.say(format!(
                "The requests took {active}, and the waits between them {idle}."
            ));
        }
    }
}
