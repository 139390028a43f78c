//! optimum-benchmark's files, from invented benchmarks.

use serde_json::{Value, json};

use crate::{JOULES, run, store};

fn export(new_tokens: Option<u64>, batch: u64, requests: &[[f64; 2]], format: &str) -> String {
    let folder = tempfile::tempdir().unwrap();
    let nanos = |seconds: f64| (seconds * 1e9).round() as u64;
    let requests: Vec<_> = requests
        .iter()
        .map(|&[first, rest]| [0, nanos(first), nanos(rest)])
        .collect();
    let memory = json!([{"allocated_bytes": 601_000_000}, {"allocated_bytes": 621_000_000, "reserved_bytes": 717_000_000}]);
    let benchmark = json!({"inference": {"batch": batch, "new_tokens": new_tokens, "requests": requests, "memory": memory}});
    // Its second of validation, at 110 W, stands in for the first passes.
    store(
        folder.path(),
        "run",
        JOULES.replace("\"validation", "\"prefill") + &benchmark.to_string(),
    );
    run(
        folder.path(),
        "export",
        &["run", "--to", "optimum", "--format", format],
    )
    .unwrap()
}

/// The latencies and throughputs are those of two rows of Hugging Face's optimum/llm-perf-dataset, and of
/// the example in optimum-benchmark's repository.
#[test]
fn the_table_has_optimums_columns_and_formulas() {
    for (batch, tokens, [forward_s, generate_s], expected) in [
        (1, 256, [0.00413, 0.998], [242.0, 257.0, 0.994, 257.0]),
        (1, 256, [0.825, 15.2], [1.21, 16.8, 14.4, 17.7]),
        (8, 512, [0.197, 13.1], [40.6, 313.0, 12.9, 317.0]),
    ] {
        let table = export(
            Some(tokens),
            batch,
            &[[forward_s, generate_s - forward_s]],
            "csv",
        );
        let [names, cells] = [0, 1].map(|line| {
            table
                .lines()
                .nth(line)
                .unwrap()
                .split(',')
                .collect::<Vec<_>>()
        });
        let cell = |name: &str| {
            cells[names.iter().position(|column| *column == name).unwrap()]
                .parse::<f64>()
                .unwrap()
        };
        let columns = [
            "forward.throughput(samples/s)",
            "generate.throughput(tokens/s)",
            "decode.latency(s)",
            "decode.throughput(tokens/s)",
        ];
        assert_eq!(
            columns.map(|name| format!("{:.2e}", cell(name)).parse::<f64>().unwrap()),
            expected
        );
        assert_eq!(
            (
                names.len(),
                cell("forward.max_memory_allocated(MB)"),
                cell("generate.max_memory_reserved(MB)")
            ),
            (18, 601.0, 717.0)
        );
        assert!(
            (cell("forward.energy_consumption(kWh/sample)") * 3.6e6 * batch as f64 - 110.0).abs()
                < 1e-6
        );
    }
}

#[test]
fn the_report_has_exact_percentiles() {
    let seconds = [3, 1, 4, 10, 5, 9, 2, 6, 8, 7, 11].map(|seconds| [f64::from(seconds), 0.0]);
    let report: Value = export(None, 12, &seconds, "json").parse().unwrap();
    let figure = |name: &str| report["forward"]["latency"][name].as_f64().unwrap();
    let expected = [
        ("p50", 6.0),
        ("p90", 10.0),
        ("p95", 10.5),
        ("p99", 10.9),
        ("total", 66.0),
        ("stdev", 10f64.sqrt()),
    ];
    assert!(
        expected
            .iter()
            .all(|(name, value)| (figure(name) - value).abs() < 1e-9),
        "{report}"
    );
    assert_eq!(
        report["forward"]["throughput"],
        json!({"unit": "samples/s", "value": 2.0})
    );
}

#[test]
fn the_report_of_a_generation_has_its_three_targets_and_a_number_for_each_part_of_the_energy() {
    let report: Value = export(Some(5), 2, &[[1.0, 4.0]], "json").parse().unwrap();
    let means =
        ["prefill", "decode", "generate"].map(|name| report[name]["latency"]["mean"].as_f64());
    assert_eq!(means, [1.0, 4.0, 5.0].map(Some));
    assert_eq!(report["generate"]["throughput"]["value"], 2.0);
    let kwh = ["cpu", "ram", "gpu", "total"]
        .map(|part| report["generate"]["energy"][part].as_f64().unwrap());
    let joules = kwh.map(|kwh| (kwh * 3.6e6).round());
    assert_eq!(joules, [10.0, 0.0, 100.0, 110.0]);
}

#[test]
fn a_run_that_is_no_benchmark_is_refused() {
    let folder = tempfile::tempdir().unwrap();
    store(folder.path(), "run", JOULES);
    assert!(
        run(folder.path(), "export", &["run", "--to", "optimum"])
            .unwrap_err()
            .contains("is not a benchmark")
    );
}
