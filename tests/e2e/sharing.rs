//! Threads that share a meter, and meters that share a thread.

use std::sync::Barrier;

use candle_core::Result;
use candle_meter::{backward, layer};
use candle_nn::Optimizer;

use crate::support::{
    Bench, assert_exact, nap, on_backward, row, slow_optimizer, try_on_manual_clock, variable,
    warnings,
};

#[test]
fn the_rates_and_joules_of_steps_that_overlap_go_by_the_wall_clock() -> Result<()> {
    try_on_manual_clock(|| {
        let (bench, weight, barrier) = (Bench::new(), variable(), Barrier::new(8));
        let meter = bench.meter();
        let train = || {
            for _ in 0..50 {
                let step = meter.step();
                layer("device", || {
                    if barrier.wait().is_leader() {
                        nap(20);
                    }
                    barrier.wait();
                });
                backward(&weight.sqr().unwrap()).unwrap();
                step.samples(4);
                drop(step);
                barrier.wait();
            }
        };
        std::thread::scope(|scope| (0..8).for_each(|_| _ = scope.spawn(train)));
        let summary = meter.finish()?;

        let (steps, phase) = (&summary.training, summary.phase("train").unwrap());
        assert_exact(steps.step_ms.mean, 20.0);
        assert_exact(steps.steps_per_s, 400.0);
        assert_exact(steps.samples_per_s, 1600.0);
        assert_exact(phase.duration_s, 1.0);
        let total_j = summary.energy.total_j.unwrap();
        assert_exact(phase.usage.energy_j, total_j);
        assert_exact(steps.joules_per_step, total_j / 400.0);
        assert_exact(steps.joules_per_sample, total_j / 1600.0);
        Ok(())
    })
}

#[test]
fn phases_on_two_threads_share_the_energy_of_the_time_that_they_overlap() -> Result<()> {
    try_on_manual_clock(|| {
        let (bench, weight) = (Bench::new(), variable());
        let meter = bench.meter();
        let train = || {
            for _ in 0..50 {
                let _step = meter.step();
                nap(20);
                backward(&weight.sqr().unwrap()).unwrap();
            }
        };
        let evaluate_beside_training = || {
            let _phase = meter.phase("evaluation");
            std::thread::scope(|scope| _ = scope.spawn(train));
        };
        std::thread::scope(|scope| _ = scope.spawn(evaluate_beside_training));
        let summary = meter.finish()?;

        let total_j = summary.energy.total_j.unwrap();
        for path in ["train", "evaluation"] {
            assert_exact(summary.phase(path).unwrap().usage.energy_j, total_j / 2.0);
        }
        assert_exact(summary.training.joules_per_step, total_j / 100.0);
        Ok(())
    })
}

#[test]
fn each_meter_with_an_open_step_sees_the_backward_pass_and_the_update() -> Result<()> {
    try_on_manual_clock(|| {
        for is_one_call in [true, false] {
            let (benches, weight) = ([Bench::new(), Bench::new()], variable());
            let mut optimizer = slow_optimizer(&weight, 3);
            let [outer, inner] = benches.each_ref().map(Bench::meter);
            for _ in 0..5 {
                let (_outer, _inner) = (outer.step(), inner.step());
                let loss = layer("model", || (nap(1), on_backward(&weight, || nap(2))).1)?;
                match is_one_call {
                    true => optimizer.backward_step(&loss)?,
                    false => optimizer.step(&backward(&loss)?)?,
                }
            }
            let [outer, inner] = [outer.finish()?, inner.finish()?];
            for summary in [&outer, &inner] {
                let parts = summary.training.breakdown_ms;
                assert_eq!(summary.training.steps, 5);
                assert_eq!(
                    [parts.forward, parts.backward, parts.optimizer],
                    [1.0, 2.0, 3.0].map(Some)
                );
            }
            assert_exact(row(&inner, "model").backward_ms, 2.0);
            assert_eq!(warnings(&inner), [""; 0]);
            assert_eq!(warnings(&outer), ["whole-backward"]);
            assert!(outer.findings[0].message.contains("another meter"));
        }
        Ok(())
    })
}
