//! Computes the figures of an inference benchmark, with optimum-benchmark's formulas.

use std::collections::BTreeMap;

use candle_meter_record::{
    DECODE_PHASE, FORWARD_PHASE, Inference, Nanos, PREFILL_PHASE, WAIT_PHASE,
};

use crate::{InferencePart, InferenceSummary, Latency, Summary, quantile};

impl Latency {
    fn new(values: Vec<f64>) -> Self {
        let count = values.len() as f64;
        let mean = values.iter().sum::<f64>() / count;
        let squares: f64 = values.iter().map(|value| (value - mean).powi(2)).sum();
        let [p50, p90, p95, p99] =
            [0.5, 0.9, 0.95, 0.99].map(|share| quantile(values.clone(), share).unwrap_or(mean));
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
    /// Returns `None` if no request finished after the warm-up.
    pub(super) fn new(inference: &Inference, run: &Summary) -> Option<Self> {
        let Inference {
            batch,
            new_tokens,
            requests,
            ..
        } = inference;
        let latency = |time: fn([Nanos; 3]) -> Nanos| {
            Latency::new(
                requests
                    .iter()
                    .map(|&times| time(times).as_secs())
                    .collect(),
            )
        };
        let [first_memory, mut memory] = inference.memory;
        let gpu_peaks = run.energy.gpus().filter_map(|gpu| gpu.memory_peak_bytes);
        memory.used_bytes = memory.used_bytes.or(gpu_peaks.max());
        let usages = |phases: &[&str]| -> Vec<_> {
            phases
                .iter()
                .filter_map(|path| Some(&run.phase(path)?.usage))
                .collect()
        };
        let joules = |phases: &[&str]| {
            let usages = usages(phases);
            let sum: Option<f64> = usages.iter().map(|usage| usage.energy_j).sum();
            sum.filter(|_| !usages.is_empty())
        };
        let part = |latency_s: Latency, each: u64, phases: &[&str], memory| {
            let units = *batch as f64 * each as f64;
            let all_units = units * requests.len() as f64;
            let mut component_energy_j = BTreeMap::new();
            for (name, joules) in usages(phases)
                .iter()
                .flat_map(|usage| &usage.component_energy_j)
            {
                *component_energy_j.entry(name.clone()).or_default() += joules / all_units;
            }
            let energy_j = joules(phases).map(|joules| joules / all_units);
            let run_totals = run.emissions.kg_co2e.zip(run.energy.total_j);
            let kg_per_j = run_totals.map(|(kg, joules)| kg / joules);
            InferencePart {
                throughput: units / latency_s.mean,
                latency_s,
                energy_j,
                component_energy_j,
                energy_basis: usages(phases)
                    .iter()
                    .filter_map(|usage| usage.energy_basis)
                    .max(),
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
            forward: part(
                latency(|[_, first, _]| first),
                1,
                &active[..2],
                forward_memory,
            ),
            decode: decoded.map(|tokens| {
                part(
                    latency(|[_, _, rest]| rest),
                    tokens - 1,
                    &[DECODE_PHASE],
                    memory,
                )
            }),
            generate: new_tokens.map(|tokens| {
                part(
                    latency(|[_, first, rest]| first + rest),
                    tokens,
                    &active,
                    memory,
                )
            }),
            response_s: inference
                .arrivals
                .as_ref()
                .map(|_| latency(|times| times.into_iter().sum())),
            active_energy_j: joules(&active),
            idle_energy_j: joules(&[WAIT_PHASE]),
        })
    }
}
