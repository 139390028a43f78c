//! Tests of downsampling on synthetic runs.

use super::*;
use crate::{
    Call, DetailSums, Estimate, LayerCost, LayerId, OutOfStepCalls, Parts, Reading, Step, Window,
};

const SECOND: u64 = 1_000_000_000;

fn downsampled(records: impl IntoIterator<Item = Record>) -> Vec<Record> {
    let (mut downsampler, mut kept) = (Downsampler::default(), Vec::new());
    let mut keep = |record: &Record| kept.push(record.clone());
    for record in records {
        downsampler.add(&record, &mut keep);
    }
    downsampler.flush(&mut keep);
    kept
}

/// A step with 100 layers. One starts each second.
fn step(index: u64, millis: u64) -> Step {
    let call = |layer| Call {
        layer: LayerId(layer),
        ..Call::default()
    };
    Step {
        index,
        start_ns: Nanos(index * SECOND),
        parts: Parts {
            other_ns: Nanos(millis * 1_000_000),
            ..Parts::default()
        },
        calls: (0..100).map(call).collect(),
        ..Step::default()
    }
}

#[test]
fn a_long_run_keeps_every_total_every_sum_and_its_slow_steps() {
    let millis = |index| if index == 7777 { 900 } else { 100 + index % 7 };
    let steps = || (0..10_000).map(|index| step(index, millis(index)));
    let (mut truth, mut found) = (DetailSums::default(), DetailSums::default());
    steps().for_each(|step| truth.add(&step));

    let (mut indices, mut whole) = (Vec::new(), Vec::new());
    for record in downsampled(steps().map(Record::Step)) {
        match record {
            Record::Step(step) => {
                found.add(&step);
                indices.push(step.index);
                whole.extend(step.calls.first().map(|_| step.index));
            }
            Record::AggregatedDetail(aggregated) => found += &aggregated.sums,
            other => panic!("{other:?}"),
        }
    }
    assert_eq!(found, truth);
    assert_eq!(indices, (0..10_000).collect::<Vec<_>>());
    assert_eq!(whole[..150], (0..150).collect::<Vec<_>>());
    assert!(whole.contains(&7777) && whole.len() < 200, "{whole:?}");
    assert!(
        whole[151..]
            .iter()
            .all(|&index| index == 7777 || millis(index) <= 103)
    );
    assert!(whole.windows(2).all(|pair| pair[1] - pair[0] < 1000));
}

#[test]
fn layers_outside_steps_are_summed() {
    let once = LayerCost {
        calls: 1,
        ..LayerCost::default()
    };
    let out_of_step = Record::OutOfStepCalls(OutOfStepCalls {
        phase: "serve".into(),
        costs: (0..100).map(|layer| (LayerId(layer), once)).collect(),
    });
    let kept = downsampled(std::iter::repeat_n(out_of_step, 5000));
    let calls = kept.iter().map(|record| match record {
        Record::OutOfStepCalls(out_of_step) => out_of_step.costs[42].1.calls,
        other => panic!("{other:?}"),
    });
    assert_eq!((kept.len(), calls.sum()), (151, 5000));
}

/// The downsampled windows of a run that is three days old.
fn windows(seconds: u64, watts: impl Fn(u64) -> Option<f32>) -> Vec<Window> {
    let window = |second: u64| {
        let watts: Option<Vec<_>> = (0..10).map(|tick| watts(10 * second + tick)).collect();
        Record::Window(Window {
            start_ns: Nanos((3 * 86_400 + second) * SECOND),
            ticks_ns: vec![Nanos(SECOND / 10); 10],
            readings: vec![watts.map(|watts| Reading {
                joules: f64::from(watts.iter().sum::<f32>()) / 10.0,
                watts,
                ..Reading::default()
            })],
            ..Window::default()
        })
    };
    let unwrap = |record| match record {
        Record::Window(window) => window,
        other => panic!("{other:?}"),
    };
    downsampled((0..seconds).map(window))
        .into_iter()
        .map(unwrap)
        .collect()
}

#[test]
fn a_merged_window_keeps_its_joules_its_edges_and_its_peak() {
    let watts = |tick| match tick {
        77 => 410.0,
        203..337 => 100.0,
        _ => 300.0 + (tick % 2) as f32 * 20.0,
    };
    let [minute] = &windows(60, |tick| Some(watts(tick)))[..] else {
        panic!("they are not one");
    };
    let reading = minute.readings[0].as_ref().unwrap();
    let joules = (0..600).map(|tick| f64::from(watts(tick)) / 10.0).sum();
    assert_eq!((reading.joules, minute.ticks_ns.len()), (joules, 10));
    assert!((reading.integral(&minute.ticks_ns).unwrap() - joules).abs() < 0.01);

    let tick_of = |watts| {
        reading
            .watts
            .iter()
            .position(|&tick_w| tick_w == watts)
            .unwrap()
    };
    let start = |tick| minute.ticks_ns[..tick].iter().copied().sum::<Nanos>().0;
    let place = |tick| [start(tick), start(tick + 1)].map(|time| time / (SECOND / 10));
    assert_eq!(
        [410.0, 100.0].map(tick_of).map(place),
        [[77, 78], [203, 337]]
    );
}

#[test]
fn a_gap_is_not_merged_with_readings() {
    let kept = windows(30, |tick| (!(100..120).contains(&tick)).then_some(50.0));
    let shown = |window: &Window| {
        let joules = window.readings[0].as_ref().map(|reading| reading.joules);
        (window.duration().0 / SECOND, joules)
    };
    assert_eq!(
        kept.iter().map(shown).collect::<Vec<_>>(),
        [(10, Some(500.0)), (2, None), (18, Some(900.0))]
    );
}

#[test]
fn forecasts_are_downsampled_except_the_first_of_each_tenth_and_the_last() {
    let run = Run {
        total_steps: Some(100_000),
        ..Run::default()
    };
    let forecast = |steps_done| {
        Record::Forecast(Forecast {
            at_ns: Nanos(steps_done * SECOND),
            steps_done,
            duration_s: Some(Estimate::default()),
            ..Forecast::default()
        })
    };
    let header = [Record::Run(run.into())];
    let kept = downsampled(header.into_iter().chain((0..99_999).map(forecast)));
    assert!(kept.len() < 4000, "{}", kept.len());
    assert!(
        [10_000, 70_000, 99_998]
            .iter()
            .all(|&at| kept.contains(&forecast(at)))
    );
}
