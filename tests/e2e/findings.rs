//! Each trouble, really provoked. Those of a GPU are beside the simulated drivers.

use candle_core::{DType, Device, Module, Tensor, Var};
use candle_meter::{Error, FindingCode, Meter, backward, layer};
use candle_meter_tests::manual_clock;

use crate::support::{
    Bench, alone, alone_with, assert_close, input, nap, on_manual_clock, variable, warnings,
};

fn train_once() {
    backward(&variable().sqr().unwrap()).unwrap();
}

#[test]
fn a_slow_loader_is_input_bound_whether_or_not_it_is_marked() {
    on_manual_clock(|| {
        // Unmarked, the wait for the first batch is no gap between steps.
        for (is_marked, words) in [
            (
                true,
                "The wait for data took 50.0% of 8 steps from step 0 on, or 100.0 ms each",
            ),
            (
                false,
                "The gap between steps took 46.7% of 8 steps from step 0 on, or 87.5 ms each",
            ),
        ] {
            let bench = Bench::new();
            let meter = bench.meter();
            let batches = (0..8).map(|_| nap(100));
            let train = |()| drop((meter.step(), nap(100), train_once()));
            match is_marked {
                true => meter.data(batches).for_each(train),
                false => batches.for_each(train),
            }
            let summary = meter.finish().unwrap();
            assert_eq!(warnings(&summary), ["input-bound"]);
            let message = &summary.findings[0].message;
            assert!(message.starts_with(words), "{message}");
        }
    });
}

#[test]
fn a_hidden_state_that_is_not_detached_grows_the_graph() {
    on_manual_clock(|| {
        for is_detached in [false, true] {
            let bench = Bench::new();
            let (cell, meter, mut state) = (bench.linear("cell"), bench.meter(), input());
            for length in 1..8 {
                let _step = meter.step();
                // Longer and longer sequences are no growth.
                for _ in 0..length {
                    state = layer("cell", || cell.forward(&state)?.tanh()).unwrap();
                }
                backward(&state).unwrap();
                if is_detached {
                    state = state.detach();
                }
            }
            let summary = meter.finish().unwrap();
            let found = summary
                .findings
                .iter()
                .map(|finding| (&*finding.code, finding.layer.as_deref(), finding.step));
            let growth = (!is_detached).then_some(("graph-growth", Some("cell"), Some(1)));
            assert_eq!(found.collect::<Vec<_>>(), growth.as_slice());
        }
    });
}

#[test]
fn a_running_sum_of_losses_grows_the_memory() {
    // Otherwise glibc's heap fragments, and grows by up to a third more than what is kept.
    alone_with(&[("MALLOC_MMAP_THRESHOLD_", "1048576")], || {
        manual_clock::install();
        let bench = Bench::new();
        let weights = Var::ones(3 << 17, DType::F32, &Device::Cpu).unwrap();
        let (meter, mut sum) = (bench.meter(), Tensor::new(0f32, &Device::Cpu).unwrap());
        for _ in 0..150 {
            let _step = meter.step();
            let loss = weights.sqr().unwrap().sum_all().unwrap();
            backward(&loss).unwrap();
            sum = (sum + loss).unwrap();
            nap(50);
        }
        let summary = meter.finish().unwrap();
        assert_eq!(warnings(&summary), ["graph-growth"]);
        let message = &summary.findings[0].message;
        let (before, _) = message.split_once(" MiB a step").unwrap();
        // Each step keeps the squares. A reading may be off by two steps' worth, so the leak is slow enough to
        // be measured over fifty.
        assert_close(before.rsplit(' ').next().unwrap().parse().ok(), 1.5, 0.1);
    });
}

#[test]
fn the_first_loss_that_overflows_is_named_and_can_fail_the_run() {
    let bench = Bench::new();
    let meter = bench
        .builder()
        .fail_on(["non-finite-loss", "gradient-cut"])
        .start()
        .unwrap();
    let weight = Var::new(1e3f32, &Device::Cpu).unwrap();
    for _ in 0..6 {
        let step = meter.step();
        let loss = weight.sqr().unwrap();
        backward(&loss).unwrap();
        step.loss(loss.to_scalar::<f32>().unwrap());
        weight.set(&loss).unwrap();
    }
    let Err(Error::Findings {
        findings, summary, ..
    }) = meter.finish()
    else {
        panic!("the run passed")
    };
    assert_eq!(
        findings
            .iter()
            .map(|finding| finding.step)
            .collect::<Vec<_>>(),
        [Some(3)]
    );
    assert!(
        summary
            .to_string()
            .starts_with("The loss is not finite (non-finite-loss)")
    );
    assert_eq!(summary.training.steps, 6);
}

#[test]
fn only_the_chosen_findings_fail_a_run_and_a_code_that_does_not_exist_is_refused() {
    alone(|| {
        let bench = Bench::new();
        let meter = bench.builder().fail_on(["gradient-cut"]).start().unwrap();
        let step = meter.step();
        backward(&variable().sqr().unwrap()).unwrap();
        step.loss(f64::NAN);
        assert_eq!(warnings(&meter.finish().unwrap()), ["non-finite-loss"]);
        let error = Meter::builder("typo")
            .fail_on(["gradient"])
            .start()
            .unwrap_err();
        assert!(
            error
                .to_string()
                .contains("some of out-of-memory, non-finite-gradient")
        );
    });
}

#[test]
fn a_code_that_a_live_run_cannot_have_is_refused_with_the_reason() {
    use FindingCode::{DamagedFile, MissingRanks, RanksApart, Straggler};
    for code in [Straggler, MissingRanks, RanksApart, DamagedFile] {
        let error = Meter::builder("live").fail_on([code]).start().unwrap_err();
        let reason = format!("Only a report on the stored run can find `{code}`");
        assert!(error.to_string().contains(&reason), "{error}");
    }
}

#[test]
fn a_layer_that_becomes_slow_is_named_with_its_first_step() {
    on_manual_clock(|| {
        let bench = Bench::new();
        let meter = bench.meter();
        for index in 0..55 {
            let _step = meter.step();
            let x = layer("steady", || (nap(20), variable().sqr()).1).unwrap();
            let x = layer("tired", || {
                (nap(if index < 40 { 1 } else { 450 }), x.sqr()).1
            });
            backward(&x.unwrap()).unwrap();
        }
        let summary = meter.finish().unwrap();
        assert_eq!(warnings(&summary), ["slowdown"]);
        let slowdown = &summary.findings[0];
        assert_eq!(
            (slowdown.layer.as_deref(), slowdown.step),
            (Some("tired"), Some(40))
        );
        let factor = format!("{:.2} times as long", 470.0 / 21.0);
        assert!(slowdown.message.contains(&factor), "{slowdown:?}");
    });
}

#[test]
fn a_filter_on_the_whole_subscriber_is_said_to_hide_the_spans() {
    use tracing_subscriber::{filter::LevelFilter, prelude::*};
    alone(|| {
        let subscriber = tracing_subscriber::registry().with(candle_meter::tracing_layer());
        subscriber.with(LevelFilter::INFO).init();
        let summary =
            Bench::new().train(|| tracing::trace_span!("block").in_scope(|| variable().sqr()));
        assert_eq!(warnings(&summary), ["no-spans"]);
    });
}
