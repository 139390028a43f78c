//! Writes inference benchmarks in optimum-benchmark's formats: its `inference_results.csv`, and its
//! JSON report.

use std::io::Write;

use candle_meter_analysis::{InferencePart, InferenceSummary, Latency};
use candle_meter_record::JOULES_PER_KWH;
use serde_json::{Value, json};

use crate::WriteError;

fn megabytes(bytes: Option<u64>) -> Option<f64> {
    bytes.map(|bytes| bytes as f64 / 1e6)
}

/// Writes a row for each benchmark. The columns for generation are included if any of them
/// generates tokens.
pub fn table(benchmarks: &[&InferenceSummary], output: &mut dyn Write) -> Result<(), WriteError> {
    let generates = benchmarks.iter().any(|summary| summary.generate.is_some());
    let mut table = csv::Writer::from_writer(output);
    for (index, benchmark) in benchmarks.iter().enumerate() {
        let (forward, generate) = (Some(&benchmark.forward), benchmark.generate.as_ref());
        let mut cells = speed("forward", "samples", forward).to_vec();
        cells.extend(usage("forward", "sample", forward));
        if generates {
            cells.extend(speed("generate", "tokens", generate));
            cells.extend(speed("decode", "tokens", benchmark.decode.as_ref()));
            cells.extend(usage("generate", "token", generate));
        }
        if index == 0 {
            table.write_record(cells.iter().map(|(name, _)| name))?;
        }
        let text = |(_, figure): &Cell| figure.map(|figure| figure.to_string());
        table.write_record(cells.iter().map(|cell| text(cell).unwrap_or_default()))?;
    }
    Ok(table.flush()?)
}

/// A column's name and its value.
type Cell = (String, Option<f64>);

fn speed(name: &str, units: &str, part: Option<&InferencePart>) -> [Cell; 2] {
    let latency = part.map(|part| part.latency_s.mean);
    let throughput = part.map(|part| part.throughput);
    [
        (format!("{name}.latency(s)"), latency),
        (format!("{name}.throughput({units}/s)"), throughput),
    ]
}

fn usage(name: &str, unit: &str, part: Option<&InferencePart>) -> [Cell; 6] {
    let memory = part.map(|part| part.memory).unwrap_or_default();
    let kwh = part.and_then(|part| Some(part.energy_j? / JOULES_PER_KWH));
    let kg_co2e = part.and_then(|part| part.kg_co2e);
    let memory_cell = |column: &str, bytes| (format!("{name}.{column}(MB)"), megabytes(bytes));
    [
        memory_cell("peak_memory", memory.used_bytes),
        memory_cell("max_memory_used", memory.used_bytes),
        memory_cell("max_memory_allocated", memory.allocated_bytes),
        memory_cell("max_memory_reserved", memory.reserved_bytes),
        (format!("{name}.energy_consumption(kWh/{unit})"), kwh),
        (format!("{name}.carbon_emissions(kgCO2eq/{unit})"), kg_co2e),
    ]
}

/// The JSON report of one benchmark. Its energies are per request.
pub fn report(benchmark: &InferenceSummary, is_on_cpu: bool) -> Value {
    let target = |part: &InferencePart, units_per_sample: u64, units: &str| {
        let kwh = |joules: f64| {
            joules * units_per_sample as f64 * benchmark.batch as f64 / JOULES_PER_KWH
        };
        // optimum-benchmark's readers accept no null here, and it also writes 0 for unmeasured
        // hardware.
        let hardware_kwh = |hardware: &str| {
            let components = part.component_energy_j.iter();
            let matching = components.filter(|(name, _)| name.contains(hardware));
            matching.fold(0.0, |sum, (_, &joules)| sum + kwh(joules))
        };
        let [cpu, ram, gpu] = ["cpu", "ram", "gpu"].map(hardware_kwh);
        let used = megabytes(part.memory.used_bytes);
        json!({
            "memory": {
                "unit": "MB",
                "max_ram": used.filter(|_| is_on_cpu),
                "max_global_vram": used.filter(|_| !is_on_cpu),
                "max_process_vram": null,
                "max_reserved": megabytes(part.memory.reserved_bytes),
                "max_allocated": megabytes(part.memory.allocated_bytes),
            },
            "latency": latency(&part.latency_s),
            "throughput": {"unit": format!("{units}/s"), "value": part.throughput},
            "energy": part.energy_j.map(|joules| json!({"unit": "kWh", "cpu": cpu, "ram": ram, "gpu": gpu, "total": kwh(joules)})),
            "efficiency": part.energy_j.map(|joules| json!({"unit": format!("{units}/kWh"), "value": JOULES_PER_KWH / joules})),
        })
    };
    let first = target(&benchmark.forward, 1, "samples");
    let Some((generate, tokens)) = benchmark.generate.as_ref().zip(benchmark.new_tokens) else {
        return json!({"forward": first});
    };
    let decode = benchmark.decode.as_ref();
    json!({
        "generate": target(generate, tokens, "tokens"),
        "prefill": first,
        "decode": decode.map(|decode| target(decode, tokens - 1, "tokens")),
    })
}

fn latency(latency: &Latency) -> Value {
    let Latency { mean, stdev, .. } = latency;
    let values = &latency.values;
    json!({
        "unit": "s", "values": values, "count": values.len(), "total": values.iter().sum::<f64>(),
        "mean": mean, "p50": latency.p50, "p90": latency.p90, "p95": latency.p95, "p99": latency.p99,
        "stdev": stdev, "stdev_": 100.0 * stdev / mean,
    })
}
