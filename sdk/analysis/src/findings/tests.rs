//! Tests of the detectors: cases that must not be findings, beside the nearest ones that must.

use candle_meter_record::{End, GpuState, Nanos, Parts, Reading, Step, Window};

use super::*;

const MIB: u64 = 1 << 20;

fn parts(data_ms: u64, work_ms: u64) -> Parts {
    Parts {
        data_ns: Nanos(data_ms * 1_000_000),
        backward_ns: Some(Nanos(work_ms * 1_000_000)),
        ..Parts::default()
    }
}

fn step(index: u64, parts: Parts, host: Option<Parts>) -> Record {
    Record::Step(Step {
        index,
        training: true,
        parts,
        host,
        ..Step::default()
    })
}

fn window(gpu: GpuState) -> Record {
    let reading = Reading {
        gpu: Some(gpu),
        ..Reading::default()
    };
    Record::Window(Window {
        readings: vec![Some(reading)],
        ..Window::default()
    })
}

fn first_finding(records: impl IntoIterator<Item = Record>) -> Option<Finding> {
    let end = Record::End(End {
        duration_ns: Nanos::ZERO,
        finished: true,
    });
    let (mut diagnostics, mut records) = (Diagnostics::default(), records.into_iter().chain([end]));
    records.find_map(|record| diagnostics.add(&record).pop())
}

#[test]
fn a_loader_that_stalls_in_bursts_is_input_bound_and_a_checkpoint_or_a_late_hiccup_is_not() {
    let waits = |wait_ms: fn(u64) -> u64| {
        first_finding((0..20_000).map(|index| step(index, parts(wait_ms(index), 50), None)))
    };
    let bursts = waits(|index| if index % 8 == 0 { 200 } else { 0 }).unwrap();
    assert_eq!((&*bursts.code, bursts.step), ("input-bound", Some(0)));
    assert_eq!(waits(|_| 10), None);
    assert_eq!(waits(|index| u64::from(index % 1000 == 5) * 60_000), None);
    assert_eq!(waits(|index| u64::from(index / 20 == 900) * 200), None);
    assert!(waits(|index| u64::from(index > 15_000) * 200).is_some());
}

#[test]
fn a_host_that_is_only_blocked_by_a_busy_gpu_is_not_launch_bound() {
    let run = |host_ms, percent| {
        let state = GpuState {
            utilization_percent: Some(percent),
            ..GpuState::default()
        };
        let second = |index| {
            let step = step(index, parts(0, 1000), Some(parts(0, host_ms)));
            [step, window(state.clone())]
        };
        first_finding((0..30).flat_map(second)).map(|finding| finding.code)
    };
    assert_eq!(run(990, 30).as_deref(), Some("launch-bound"));
    assert_eq!([run(990, 98), run(200, 30)], [None, None]);
}

#[test]
fn the_utilization_from_before_a_short_run_is_no_evidence() {
    let idle = window(GpuState {
        utilization_percent: Some(5),
        ..GpuState::default()
    });
    let steps = (0..20).map(|index| step(index, parts(0, 10), Some(parts(0, 10))));
    assert_eq!(first_finding(steps.chain([idle])), None);
}

#[test]
fn a_moment_at_the_power_cap_or_a_chosen_clock_is_not_throttling() {
    let run = |cause: &str, every: u64| {
        first_finding((1..100).map(|second| {
            window(GpuState {
                throttled_by: (second % every == 0).then(|| [cause.to_owned()].into()),
                ..GpuState::default()
            })
        }))
    };
    assert!(run("power-cap", 2).unwrap().message.contains("5 of the"));
    assert_eq!([run("power-cap", 3), run("clock-setting", 1)], [None, None]);
}

#[test]
fn a_slow_leak_shows_through_the_swings_and_a_jump_or_a_filling_cache_does_not() {
    let run = |bytes: fn(u64) -> u64| {
        let mut diagnostics = Diagnostics::default();
        (0..50_000).find_map(|index| {
            diagnostics.add(&step(index, parts(0, 1), None));
            let swing = index * 7919 % 500 * MIB;
            diagnostics.add_resident_memory(1000 * MIB + bytes(index) + swing)
        })
    };
    let leak = run(|index| index * 20_480).unwrap();
    assert!(leak.message.contains("KiB a step"), "{}", leak.message);
    assert_eq!(run(|_| 0), None);
    assert_eq!(run(|index| u64::from(index > 300) * 4000 * MIB), None);
    assert_eq!(run(|index| index.min(8) * 200 * MIB), None);
}
