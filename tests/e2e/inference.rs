//! Benchmarks of closures whose durations are known.

use std::time::{Duration, Instant};

use candle_meter::{Benchmark, Turn, layer};
use simulated_nvml::{Gpu, Simulator, uuid};

use crate::support::{Bench, assert_close, nap, paths, warnings};

#[test]
fn each_percentile_lies_between_the_sleeps_and_a_stopwatch_around_the_closure() {
    let (bench, mut starts) = (Bench::new(), Vec::new());
    let benchmark = Benchmark::new(bench.builder())
        .warmup(2)
        .requests(11)
        .batch(4);
    let summary = benchmark.forward(|| {
        // The warm-up is slowest of all, and must not show.
        starts.push(Instant::now());
        nap(if starts.len() <= 2 {
            300
        } else {
            5 * (starts.len() as u64 - 2)
        });
        Ok(())
    });
    let (summary, total_s) = (summary.unwrap(), starts[1].elapsed().as_secs_f64() - 0.3);
    let forward = &summary.inference.as_ref().unwrap().forward;
    let latency = &forward.latency_s;
    // No request is quicker than its sleep, so together they overslept by at most this.
    let overslept_s = total_s - 0.330;
    for (found, slept) in [
        (latency.p50, 0.030),
        (latency.p90, 0.050),
        (latency.p99, 0.0545),
        (latency.mean, 0.030),
    ] {
        assert!(
            (slept..=slept + overslept_s).contains(&found),
            "{latency:?}"
        );
    }
    assert_close(Some(forward.throughput), 4.0 / latency.mean, 1e-12);
    assert_eq!((latency.values.len(), warnings(&summary)), (11, vec![]));
}

#[test]
fn generation_resets_before_each_request_and_has_the_layers_of_both_parts() {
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
    assert!(inference.forward.latency_s.p50 >= 0.020 && decode.latency_s.p50 >= 0.004);
    assert_close(
        Some(decode.throughput),
        2.0 / (generate.latency_s.mean - inference.forward.latency_s.mean),
        1e-6,
    );
    assert_eq!(
        paths(&summary.phase("decode").unwrap().steps.layers),
        ["model"]
    );
    assert!(summary.to_string().contains("first token"));
}

#[test]
fn a_burst_queues_and_the_energy_of_the_wait_is_kept_apart() {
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
    assert!(inference.response_s.as_ref().unwrap().values[1] >= 0.8);
    assert_close(
        Some(inference.forward.component_energy_j["gpu0"]),
        100.0 * inference.forward.latency_s.mean,
        0.1,
    );
    assert_eq!(
        inference.idle_energy_j,
        summary.phase("wait").unwrap().usage.energy_j
    );
    assert_close(
        inference
            .active_energy_j
            .zip(inference.idle_energy_j)
            .map(|(a, b)| a + b),
        summary.energy.total_j.unwrap(),
        0.1,
    );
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
