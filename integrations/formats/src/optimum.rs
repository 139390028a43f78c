//! optimum-benchmark's `inference_results.csv`, and its JSON report.

use std::io::Write;

use candle_meter_analysis::{InferencePart, InferenceSummary, Latency};
use candle_meter_record::JOULES_PER_KWH;
use serde_json::{Value, json};

use crate::WriteError;

fn megabytes(bytes: Option<u64>) -> Option<f64> {
    bytes.map(|bytes| bytes as f64 / 1e6)
}

/// Writes a row for each benchmark. The columns of generation are there if any of them generates.
pub fn table(benchmarks: &[&InferenceSummary], output: &mut dyn Write) -> Result<(), WriteError> {
    let generates = benchmarks.iter().any(|it| it.generate.is_some());
    let mut table = csv::Writer::from_writer(output);
    for (index, benchmark) in benchmarks.iter().enumerate() {
        let (forward, generate) = (Some(&benchmark.forward), benchmark.generate.as_ref());
        let mut cells = [
            &speed("forward", "samples", forward)[..],
            &usage("forward", "sample", forward),
        ]
        .concat();
        if generates {
            cells.extend(speed("generate", "tokens", generate));
            cells.extend(speed("decode", "tokens", benchmark.decode.as_ref()));
            cells.extend(usage("generate", "token", generate));
        }
        if index == 0 {
            table.write_record(cells.iter().map(|(name, _)| name))?;
        }
        table.write_record(
            cells
                .iter()
                .map(|(_, figure)| figure.map(|it| it.to_string()).unwrap_or_default()),
        )?;
    }
    Ok(table.flush()?)
}

type Cell = (String, Option<f64>);

fn speed(name: &str, units: &str, part: Option<&InferencePart>) -> [Cell; 2] {
    [
        (
            format!("{name}.latency(s)"),
            part.map(|it| it.latency_s.mean),
        ),
        (
            format!("{name}.throughput({units}/s)"),
            part.map(|it| it.throughput),
        ),
    ]
}

fn usage(name: &str, unit: &str, part: Option<&InferencePart>) -> [Cell; 6] {
    let memory = part.map(|it| it.memory).unwrap_or_default();
    [
        (
            format!("{name}.peak_memory(MB)"),
            megabytes(memory.used_bytes),
        ),
        (
            format!("{name}.max_memory_used(MB)"),
            megabytes(memory.used_bytes),
        ),
        (
            format!("{name}.max_memory_allocated(MB)"),
            megabytes(memory.allocated_bytes),
        ),
        (
            format!("{name}.max_memory_reserved(MB)"),
            megabytes(memory.reserved_bytes),
        ),
        (
            format!("{name}.energy_consumption(kWh/{unit})"),
            part.and_then(|it| Some(it.energy_j? / JOULES_PER_KWH)),
        ),
        (
            format!("{name}.carbon_emissions(kgCO2eq/{unit})"),
            part.and_then(|it| it.kg_co2e),
        ),
    ]
}

/// The report of one benchmark. Its energies are those of one request.
pub fn report(benchmark: &InferenceSummary, is_on_cpu: bool) -> Value {
    let target = |part: &InferencePart, each: u64, units: &str| {
        let kwh = |joules: f64| joules * each as f64 * benchmark.batch as f64 / JOULES_PER_KWH;
        // Its readers take no null here, and it writes 0 itself for a part that it did not measure.
        let of = |hardware: &str| {
            let own = part
                .component_energy_j
                .iter()
                .filter(|(name, _)| name.contains(hardware));
            own.map(|(_, &joules)| kwh(joules)).fold(0.0, |a, b| a + b)
        };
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
            "energy": part.energy_j.map(|all| json!({"unit": "kWh", "cpu": of("cpu"), "ram": of("ram"), "gpu": of("gpu"), "total": kwh(all)})),
            "efficiency": part.energy_j.map(|all| json!({"unit": format!("{units}/kWh"), "value": JOULES_PER_KWH / all})),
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
    let Latency {
        mean,
        p50,
        p90,
        p95,
        p99,
        stdev,
        values,
        ..
    } = latency;
    json!({
        "unit": "s", "values": values, "count": values.len(), "total": values.iter().sum::<f64>(),
        "mean": mean, "p50": p50, "p90": p90, "p95": p95, "p99": p99, "stdev": stdev, "stdev_": 100.0 * stdev / mean,
    })
}
