//! A program's own sinks: what they receive, and that a broken one costs the run nothing.

use std::sync::mpsc::{self, Receiver};
use std::time::Duration;

use candle_core::Result;
use candle_meter::sink::{Event, StepEvent};
use candle_meter::summary::{Basis, Clock};
use candle_meter::{FindingCode, Meter, Sink, Summary, backward, layer};
use candle_meter_report::summarize;
use candle_nn::Optimizer;

use crate::support::{
    Bench, assert_exact, nap, on_backward, slow_optimizer, try_alone, try_on_manual_clock,
    variable, wait_until, warnings,
};

/// More than a sink's queue holds, and fewer than the worker's does.
const MANY_STEPS: u64 = 10_000;

/// A sink that passes each event on to the test.
fn forwarding() -> (impl Sink, Receiver<Event>) {
    let (sender, events) = mpsc::channel();
    (move |event: Event| sender.send(event).unwrap(), events)
}

fn steps(events: &[Event]) -> Vec<&StepEvent> {
    let steps = events.iter().filter_map(|event| match event {
        Event::Step(step) => Some(step),
        _ => None,
    });
    steps.collect()
}

fn train(meter: &Meter, steps: u64) -> Result<()> {
    let weight = variable();
    for _ in 0..steps {
        let _step = meter.step();
        backward(&weight.sqr()?)?;
    }
    Ok(())
}

/// Empty steps, which are quick even in a debug build.
fn run_many_steps(meter: &Meter) {
    let _phase = meter.phase("many");
    for _ in 0..MANY_STEPS {
        drop(meter.step());
    }
}

/// The run file is complete, and has all that the summary has.
#[track_caller]
fn assert_stored_in_full(bench: &Bench, summary: &Summary) {
    let stored = summarize(bench.dir.path()).unwrap();
    assert!(stored.finished && stored.dropped == 0);
    assert_eq!(stored.training.steps, summary.training.steps);
    assert_eq!(stored.findings, summary.findings);
}

#[test]
fn each_sink_gets_the_steps_the_findings_and_then_the_summary() -> Result<()> {
    try_on_manual_clock(|| {
        let (bench, weight) = (Bench::new(), variable());
        let ((first, events), (second, copies)) = (forwarding(), forwarding());
        let meter = bench.builder().sink(first).sink(second).start()?;
        let mut optimizer = slow_optimizer(&weight, 4);
        for loss in [0.5, f64::INFINITY] {
            let step = meter.step();
            step.data(|| nap(1));
            let output = layer("outer", || {
                nap(10);
                layer("inner", || {
                    nap(20);
                    on_backward(&weight, || nap(7))
                })
            })?;
            optimizer.step(&backward(&output)?)?;
            step.samples(4).tokens(64).loss(loss).record("lr", 0.25);
        }
        let summary = meter.finish()?;
        assert_eq!(warnings(&summary), ["non-finite-loss"]);

        let events: Vec<_> = events.try_iter().collect();
        assert_eq!(events, copies.try_iter().collect::<Vec<_>>());
        let [Event::Step(step), Event::Step(next), finding, end] = &events[..] else {
            panic!("{events:?}");
        };
        assert_eq!(*finding, Event::Finding(summary.findings[0].clone()));
        assert_eq!(*end, Event::End(summary.into()));

        assert_eq!((step.index, next.index), (0, 1));
        assert_eq!((&*step.phase, step.training), ("train", true));
        assert_eq!((step.samples, step.tokens), (Some(4), Some(64)));
        assert_eq!((step.loss, step.values["lr"]), (Some(0.5), 0.25));
        assert_eq!(
            (step.data_basis, step.clock),
            (Basis::Measured, Clock::Host)
        );
        assert_exact(step.breakdown_ms.data, 1.0);
        assert_exact(step.breakdown_ms.forward, 30.0);
        assert_exact(step.breakdown_ms.backward, 7.0);
        assert_exact(step.breakdown_ms.optimizer, 4.0);

        let paths: Vec<_> = step.layers.iter().map(|layer| &*layer.path).collect();
        assert_eq!(paths, ["(unowned)", "outer", "outer.inner"]);
        let (outer, inner) = (&step.layers[1], &step.layers[2]);
        assert_exact(outer.forward_ms, 30.0);
        assert_exact(outer.self_forward_ms, 10.0);
        assert_exact(outer.backward_ms, 7.0);
        assert_exact(outer.self_backward_ms, 0.0);
        assert_exact(inner.self_backward_ms, 7.0);
        Ok(())
    })
}

#[test]
fn a_dropped_meter_ends_its_sinks_and_one_that_is_off_calls_none() -> Result<()> {
    for enabled in [true, false] {
        let (bench, (sink, events)) = (Bench::new(), forwarding());
        let meter = bench.builder().enabled(enabled).sink(sink).start()?;
        train(&meter, 2)?;
        drop(meter);
        // This ends only if the sink has been dropped.
        let events: Vec<_> = events.iter().collect();
        let has_ended = matches!(events.last(), Some(Event::End(summary)) if !summary.finished);
        let expected_steps = if enabled { 2 } else { 0 };
        assert_eq!((steps(&events).len(), has_ended), (expected_steps, enabled));
        // This loop marks no data loading.
        assert!(
            steps(&events)
                .iter()
                .all(|step| step.data_basis == Basis::Apportioned)
        );
    }
    Ok(())
}

#[test]
fn a_slow_sink_misses_a_counted_number_of_steps_but_gets_the_end() -> Result<()> {
    try_alone(|| {
        let (bench, (mut sink, events)) = (Bench::new(), forwarding());
        let (hold, held) = mpsc::channel::<()>();
        let slow = move |event: Event| {
            // Blocks until `hold` is dropped.
            let _ = held.recv();
            sink.handle(event);
        };
        let meter = bench.builder().sink(slow).start()?;
        train(&meter, 1)?;
        run_many_steps(&meter);
        // Once the worker has seen this step, it has offered the sink all the others.
        train(&meter, 1)?;
        wait_until(|| meter.progress().steps == 2);
        drop(hold);
        let summary = meter.finish()?;

        let events: Vec<_> = events.try_iter().collect();
        assert!(matches!(events.last(), Some(Event::End(_))));
        let missed = MANY_STEPS + 2 - steps(&events).len() as u64;
        let message = &summary.finding(FindingCode::Sink).unwrap().message;
        assert!(message.contains(&format!(" {missed} steps")), "{message}");
        assert_stored_in_full(&bench, &summary);
        Ok(())
    })
}

#[test]
fn sinks_that_stay_slow_get_findings_early_and_the_end_in_time_and_are_counted_apart() -> Result<()>
{
    const STEPS: usize = 1000;
    try_alone(|| {
        // All the steps would take such a sink 20 seconds or more.
        let slow = |millis| {
            let (mut sink, events) = forwarding();
            let slow = move |event: Event| {
                std::thread::sleep(Duration::from_millis(millis));
                sink.handle(event);
            };
            (slow, events)
        };
        let (bench, (second, second_events), (third, third_events)) =
            (Bench::new(), slow(20), slow(50));
        let builder = bench.builder().sink(|_: Event| {});
        let meter = builder.sink(second).sink(third).start()?;
        let phase = meter.phase("many");
        for _ in 1..STEPS {
            drop(meter.step());
        }
        meter.step().loss(f64::NAN);
        drop(phase);

        let is_the_finding = |event: &Event| match event {
            Event::Finding(finding) => finding.code == FindingCode::NonFiniteLoss,
            _ => false,
        };
        let before: Vec<_> = third_events
            .iter()
            .take_while(|event| !is_the_finding(event))
            .collect();
        assert!(before.len() < STEPS / 2, "{}", before.len());
        let summary = meter.finish()?;

        let message = &summary.finding(FindingCode::Sink).unwrap().message;
        assert!(!message.contains("Sink 1"), "{message}");
        for (number, mut received, events) in
            [(2, Vec::new(), second_events), (3, before, third_events)]
        {
            received.extend(events.try_iter());
            assert!(matches!(received.last(), Some(Event::End(_))));
            // The sink has been dropped.
            assert_eq!(events.try_recv(), Err(mpsc::TryRecvError::Disconnected));
            let missed = STEPS - steps(&received).len();
            let count = format!("Sink {number} of 3 was too slow, and missed {missed} steps.");
            assert!(message.contains(&count), "{message}");
        }
        assert_stored_in_full(&bench, &summary);
        Ok(())
    })
}

#[test]
fn the_run_file_is_complete_when_a_sink_gets_the_end() -> Result<()> {
    let (bench, (sender, stored)) = (Bench::new(), mpsc::channel());
    let dir = bench.dir.path().to_owned();
    let reading = move |event: Event| {
        if let Event::End(_) = event {
            sender.send(summarize(dir.as_path()).unwrap()).unwrap();
        }
    };
    let meter = bench.builder().sink(reading).start()?;
    train(&meter, 2)?;
    meter.finish()?;
    let stored = stored.recv().unwrap();
    assert!(stored.complete && stored.finished && stored.training.steps == 2);
    Ok(())
}

#[test]
fn a_hanging_sink_stalls_neither_training_nor_the_end_nor_another_sink() -> Result<()> {
    try_on_manual_clock(|| {
        let (bench, (healthy, events)) = (Bench::new(), forwarding());
        let (_never_sent, never) = mpsc::channel::<()>();
        let hanging = move |_: Event| {
            let _ = never.recv();
        };
        let meter = bench.builder().sink(hanging).sink(healthy).start()?;
        train(&meter, 3)?;
        wait_until(|| meter.progress().steps == 3);
        let summary = meter.finish()?;

        assert_eq!(warnings(&summary), ["sink"]);
        let message = &summary.findings[0].message;
        assert!(
            message.starts_with("Sink 1 of 2 had not finished 5s"),
            "{message}"
        );
        assert!(message.contains("not handled 3 steps"), "{message}");
        assert_stored_in_full(&bench, &summary);
        let events: Vec<_> = events.try_iter().collect();
        assert_eq!((steps(&events).len(), events.len()), (3, 4));
        Ok(())
    })
}

#[test]
fn a_sink_that_panics_costs_one_finding_whenever_it_does() -> Result<()> {
    try_on_manual_clock(|| {
        for only_at_the_end in [false, true] {
            let (bench, (healthy, events)) = (Bench::new(), forwarding());
            let broken = move |event: Event| {
                assert!(only_at_the_end && !matches!(event, Event::End(_)), "broken");
            };
            let meter = bench.builder().sink(broken).sink(healthy).start()?;
            train(&meter, 3)?;
            if !only_at_the_end {
                // The finding does not wait for the run to end.
                let file = meter.run_dir().unwrap().join("rank-0.jsonl");
                let run = || std::fs::read_to_string(&file).unwrap_or_default();
                wait_until(|| run().contains("meter-thread"));
            }
            let summary = meter.finish()?;

            assert_eq!(warnings(&summary), ["meter-thread"]);
            assert!(summary.findings[0].message.starts_with("A sink panicked"));
            assert_stored_in_full(&bench, &summary);
            assert_eq!(steps(&events.try_iter().collect::<Vec<_>>()).len(), 3);
        }
        Ok(())
    })
}
