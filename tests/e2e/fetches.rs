//! A step's wait for data is the fetching of its own batches.

use candle_core::{Module, Result};
use candle_meter::{Detail, Instrumented, backward, layer};

use crate::support::{Bench, assert_exact, input, nap, try_on_manual_clock, warnings};

fn batches(count: usize, millis: u64) -> impl Iterator<Item = ()> {
    (0..count).map(move |_| nap(millis))
}

#[test]
fn a_look_at_the_data_and_validation_are_no_wait_of_training() -> Result<()> {
    try_on_manual_clock(|| {
        for (has_phase, has_steps) in [(true, true), (true, false), (false, true), (false, false)] {
            let bench = Bench::new();
            let model = Instrumented::new("model", bench.linear("model"));
            let meter = bench.builder().detail(Detail::Every(4)).start()?;
            meter.data(batches(4, 50)).for_each(drop);
            for _ in 0..8 {
                for () in meter.data(batches(12, 1)) {
                    let _step = meter.step();
                    backward(&layer("work", || (nap(19), model.forward(&input())).1)?)?;
                }
                let _phase = has_phase.then(|| meter.phase("validation"));
                for () in meter.data(batches(5, 30)) {
                    let _step = has_steps.then(|| meter.step());
                    model.forward(&input())?;
                }
            }
            let summary = meter.finish()?;
            assert_exact(summary.training.breakdown_ms.data, 1.0);
            assert_eq!(warnings(&summary), [""; 0], "{has_phase} {has_steps}");
        }
        Ok(())
    })
}

#[test]
fn validation_between_a_fetch_and_its_step_is_no_wait() -> Result<()> {
    try_on_manual_clock(|| {
        let bench = Bench::new();
        let model = bench.linear("model");
        let meter = bench.meter();
        for (index, ()) in meter.data(batches(20, 1)).enumerate() {
            if index % 5 == 0 {
                meter.data(batches(5, 30)).for_each(drop);
            }
            let _step = meter.step();
            backward(&model.forward(&input())?)?;
        }
        assert_exact(meter.finish()?.training.breakdown_ms.data, 1.0);
        Ok(())
    })
}

#[test]
fn a_validation_loader_that_lives_on_is_no_wait_though_no_layer_is_instrumented() -> Result<()> {
    try_on_manual_clock(|| {
        for (validation_batches, is_before_fetch) in [(5, true), (5, false), (1, true), (1, false)]
        {
            let bench = Bench::new();
            let model = bench.linear("model");
            let meter = bench.builder().warmup_steps(1).start()?;
            let (mut training, mut held_out) =
                (meter.data(batches(40, 1)), meter.data(batches(99, 30)));
            let mut validate = |is_due: bool| {
                for () in (held_out.by_ref()).take(if is_due { validation_batches } else { 0 }) {
                    model.forward(&input()).unwrap();
                }
            };
            for index in 0..40 {
                validate(index % 5 == 0 && is_before_fetch);
                training.next();
                validate(index % 5 == 0 && !is_before_fetch);
                let _step = meter.step();
                nap(19);
                backward(&model.forward(&input())?)?;
            }
            let summary = meter.finish()?;
            assert_exact(summary.training.breakdown_ms.data, 1.0);
            assert_eq!(warnings(&summary), [""; 0]);
        }
        Ok(())
    })
}

#[test]
fn batches_that_go_through_a_teacher_before_their_step_are_its_wait() -> Result<()> {
    try_on_manual_clock(|| {
        let bench = Bench::new();
        let model = bench.linear("model");
        let meter = bench.meter();
        for _ in 0..3 {
            for _ in meter.data(batches(10, 2)).zip(meter.data(batches(10, 3))) {
                let target = model.forward(&input())?.detach();
                let _step = meter.step();
                backward(&model.forward(&target)?)?;
            }
        }
        assert_exact(meter.finish()?.training.breakdown_ms.data, 5.0);
        Ok(())
    })
}

#[test]
fn every_loader_that_feeds_a_step_counts() -> Result<()> {
    try_on_manual_clock(|| {
        let bench = Bench::new();
        let model = bench.linear("model");
        let meter = bench.meter();
        for _ in meter.data(batches(10, 2)).zip(meter.data(batches(10, 3))) {
            let _step = meter.step();
            backward(&model.forward(&input())?)?;
        }
        assert_exact(meter.finish()?.training.breakdown_ms.data, 5.0);
        Ok(())
    })
}

#[test]
fn an_unmarked_gap_in_which_layers_run_is_no_wait() -> Result<()> {
    try_on_manual_clock(|| {
        let bench = Bench::new();
        let model = Instrumented::new("model", bench.linear("model"));
        let meter = bench.meter();
        for _ in 0..10 {
            let step = meter.step();
            backward(&layer("work", || (nap(5), model.forward(&input())).1)?)?;
            drop(step);
            layer("validation", || nap(100));
        }
        let summary = meter.finish()?;
        assert_exact(summary.training.breakdown_ms.data, 0.0);
        assert_eq!(warnings(&summary), [""; 0]);
        Ok(())
    })
}
