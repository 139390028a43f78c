//! Means are right for a loop that repeats with any period, whichever steps get detail.

use candle_core::Result;
use candle_meter::summary::Steps;
use candle_meter::{Detail, backward, layer};
use candle_nn::Optimizer;

use crate::support::{
    Bench, assert_close, assert_exact, nap, on_backward, slow_optimizer, try_on_manual_clock,
    variable,
};

/// The last step of each period runs a second model, and has 6 ms of updating.
fn train(detail: Detail, period: u64, steps: u64) -> Result<Steps> {
    let (bench, weight) = (Bench::new(), variable());
    let mut optimizer = slow_optimizer(&weight, 6);
    let meter = bench.builder().detail(detail).energy(false).start()?;
    for index in 1..=steps {
        let _step = meter.step();
        let mut loss = layer("critic", || (nap(1), on_backward(&weight, || nap(2))).1)?;
        let is_last = index % period == 0;
        if is_last {
            loss = layer("generator", || (nap(4), on_backward(&loss, || nap(8))).1)?;
        }
        let gradients = backward(&loss)?;
        if is_last {
            optimizer.step(&gradients)?;
        }
    }
    Ok(meter.finish()?.training)
}

fn total_ms(steps: &Steps, path: &str) -> Option<f64> {
    let row = steps.layers.iter().find(|row| row.path == path);
    row.map(|row| row.total_ms)
}

#[test]
fn the_parts_are_exact_and_add_up_to_the_mean_step_even_in_a_short_run() -> Result<()> {
    try_on_manual_clock(|| {
        for period in [2, 3, 4, 8] {
            for detail in [Detail::Auto, Detail::Every(period), Detail::Every(1000)] {
                let (steps, share) = (train(detail, period, 3 * period)?, 1.0 / period as f64);
                assert_exact(steps.breakdown_ms.forward, 1.0 + 4.0 * share);
                assert_exact(steps.breakdown_ms.backward, 2.0 + 8.0 * share);
                assert_exact(steps.breakdown_ms.optimizer, 6.0 * share);
                assert_exact(steps.step_ms.mean, 3.0 + 18.0 * share);
                let rows_ms: f64 = steps.layers.iter().map(|row| row.self_ms).sum();
                assert_exact(rows_ms, 3.0 + 18.0 * share);
            }
        }
        Ok(())
    })
}

#[test]
fn a_layer_that_runs_once_in_a_period_has_its_share_of_the_mean() -> Result<()> {
    try_on_manual_clock(|| {
        for period in [2, 3, 4, 8] {
            for every in [period, 8] {
                let steps = train(Detail::Every(every), period, 2400)?;
                assert!(steps.detailed_steps <= 2400 / every + 10);
                assert_close(total_ms(&steps, "critic"), 3.0, 0.1);
                assert_close(total_ms(&steps, "generator"), 12.0 / period as f64, 0.1);
            }
        }
        Ok(())
    })
}

#[test]
fn steps_of_evaluation_without_detail_count_as_forward_time() -> Result<()> {
    try_on_manual_clock(|| {
        let bench = Bench::new();
        let meter = bench.builder().detail(Detail::Every(5)).start()?;
        let phase = meter.phase("validation");
        for _ in 0..50 {
            let _step = meter.step();
            layer("model", || nap(3));
            nap(1);
        }
        drop(phase);
        let summary = meter.finish()?;
        let steps = &summary.phase("validation").unwrap().steps;
        assert_exact(steps.breakdown_ms.forward, 3.0);
        assert_exact(steps.breakdown_ms.other, 1.0);
        assert_exact(total_ms(steps, "model"), 3.0);
        Ok(())
    })
}
