//! Benchmarks of closures whose durations are known.

use std::time::Duration;

use candle_meter::{Benchmark, Turn, layer};
use simulated_nvml::{Gpu, Simulator, uuid};

use crate::support::{Bench, assert_exact, nap, on_manual_clock, paths, warnings};

#[test]
fn each_percentile_is_that_of_the_requests_after_the_warm_up() {
    on_manual_clock(|| {
        let (bench, mut calls) = (Bench::new(), 0);
        let benchmark = Benchmark::new(bench.builder())
            .warmup(2)
            .requests(11)
            .batch(4);
        let summary = benchmark.forward(|| {
            // The warm-up is slowest of all, and must not show.
            calls += 1;
            nap(if calls <= 2 { 300 } else { 5 * (calls - 2) });
            Ok(())
        });
        let summary = summary.unwrap();
        let forward = &summary.inference.as_ref().unwrap().forward;
        let latency = &forward.latency_s;
        assert_exact(latency.p50, 0.030);
        assert_exact(latency.p90, 0.050);
        assert_exact(latency.p99, 0.0545);
        assert_exact(latency.mean, 0.030);
        assert_exact(forward.throughput, 4.0 / 0.030);
        assert_eq!((latency.values.len(), warnings(&summary)), (11, vec![]));
    });
}

#[test]
fn generation_resets_before_each_request_and_has_the_layers_of_both_parts() {
    on_manual_clock(|| {
        let (bench, mut turns) = (Bench::new(), Vec::new());
        let summary = Benchmark::new(bench.builder())
            .warmup(1)
            .requests(2)
            .generate(3, |turn| {
                turns.push(turn);
                layer("model", || nap(if turn == Turn::Prefill { 20 } else { 2 }));
                Ok(())
            });
        assert_eq!(
            turns,
            [Turn::Reset, Turn::Prefill, Turn::Decode, Turn::Decode].repeat(3)
        );
        let summary = summary.unwrap();
        let inference = summary.inference.as_ref().unwrap();
        let (decode, generate) = (
            inference.decode.as_ref().unwrap(),
            inference.generate.as_ref().unwrap(),
        );
        assert_exact(inference.forward.latency_s.p50, 0.020);
        assert_exact(decode.latency_s.p50, 0.004);
        assert_exact(generate.latency_s.p50, 0.024);
        assert_exact(decode.throughput, 500.0);
        assert_eq!(
            paths(&summary.phase("decode").unwrap().steps.layers),
            ["model"]
        );
        assert!(summary.to_string().contains("first token"));
    });
}

#[test]
fn a_burst_queues_and_the_energy_of_the_wait_is_kept_apart() {
    on_manual_clock(|| {
        let (bench, nvml) = (Bench::new(), Simulator::new([Gpu::new(0, 100.0)]).unwrap());
        let meter = bench.builder().nvml_lib(nvml.library()).gpus([uuid(0)]);
        let benchmark = Benchmark::new(meter)
            .warmup(0)
            .requests(4)
            .in_bursts(2, Duration::from_secs(3));
        let sleep = || {
            nap(400);
            Ok(())
        };
        let summary = benchmark.forward(sleep).unwrap();
        let inference = summary.inference.as_ref().unwrap();
        assert_eq!(
            inference.response_s.as_ref().unwrap().values,
            [0.4, 0.8, 0.4, 0.8]
        );
        assert_exact(inference.forward.component_energy_j["gpu0"], 40.0);
        let wait = &summary.phase("wait").unwrap().usage;
        assert_exact(wait.component_energy_j["gpu0"], 220.0);
        assert_exact(inference.idle_energy_j, wait.energy_j.unwrap());
        assert_exact(
            inference
                .active_energy_j
                .zip(inference.idle_energy_j)
                .map(|(a, b)| a + b),
            summary.energy.total_j.unwrap(),
        );
    });
}

#[test]
fn a_wrong_setting_or_a_failing_closure_is_an_error() {
    let benchmark = || Benchmark::new(Bench::new().builder().enabled(false));
    assert!(
        benchmark()
            .requests(0)
            .forward(|| Ok(()))
            .unwrap_err()
            .to_string()
            .contains("requests is")
    );
    assert!(
        benchmark()
            .in_bursts(0, Duration::ZERO)
            .forward(|| Ok(()))
            .is_err()
    );
    assert!(
        benchmark()
            .generate(2, |_| candle_core::bail!("broken"))
            .unwrap_err()
            .to_string()
            .contains("broken")
    );
}
