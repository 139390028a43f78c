//! The loops that people really write.

use std::sync::Barrier;

use candle_core::{Device, Module, Result};
use candle_meter::summary::Basis;
use candle_meter::{Detail, Metered, backward, instrument_layer, layer};
use candle_meter_record::Step;
use candle_meter_tests::models::Stack;
use candle_nn::{AdamW, Optimizer, SGD};

use crate::support::{
    Bench, assert_close, calls, input, nap, row, try_alone, try_on_manual_clock, variable, warnings,
};

#[instrument_layer]
fn total(x: &candle_core::Tensor) -> Result<candle_core::Tensor> {
    x.sum_all()
}

fn stack(bench: &mut Bench) -> Stack {
    let stack = Stack::new(1, (2, 4), &Device::Cpu).unwrap();
    bench.vars = stack.variables.clone();
    stack
}

#[test]
fn accumulation_sums_the_calls_of_a_step() -> Result<()> {
    try_alone(|| {
        for one_backward in [false, true] {
            let mut bench = Bench::new();
            let mut stack = stack(&mut bench);
            let meter = bench.meter();
            let step = meter.step();
            let (mut gradients, mut losses) =
                (candle_core::backprop::GradStore::default(), Vec::new());
            for loss in [1.0, 2.0, 6.0] {
                step.samples(2).tokens(10_u64).loss(loss);
                losses.push(total(&stack.layers[0].forward(&input())?)?);
                if !one_backward {
                    gradients.extend(backward(&losses.remove(0))?)?;
                }
            }
            if one_backward {
                gradients = backward(&candle_core::Tensor::stack(&losses, 0)?)?;
            }
            stack.optimizer.step(&gradients)?;
            let summary = meter.finish()?;

            assert_eq!(
                calls(&summary.training.layers),
                [("layers.0", 3.0), ("total", 3.0)]
            );
            let dense = row(&summary, "layers.0");
            assert_eq!(
                (dense.parameters, dense.activation_bytes),
                (Some(16), Some(if one_backward { 3 * 64 } else { 64 }))
            );
            let steps = &summary.training;
            assert_eq!(
                (steps.samples, steps.tokens, steps.loss.last),
                (Some(6), Some(30), Some(3.0))
            );
            assert_eq!(warnings(&summary), [""; 0]);
        }
        Ok(())
    })
}

#[test]
fn an_update_may_come_steps_after_its_gradients_or_between_steps() -> Result<()> {
    try_alone(|| {
        let mut bench = Bench::new();
        let mut stack = stack(&mut bench);
        let meter = bench.meter();
        for own_step in [false, true] {
            let step = meter.step();
            let gradients = backward(&stack.loss()?)?;
            drop(step);
            let _step = own_step.then(|| meter.step());
            stack.optimizer.step(&gradients)?;
        }
        let summary = meter.finish()?;
        assert_eq!(warnings(&summary), [""; 0]);
        assert_eq!(summary.training.steps, 2);
        let updated: Vec<_> = bench
            .stored_steps()
            .iter()
            .map(|step| step.parts.optimizer_ns.is_some())
            .collect();
        assert_eq!(updated, [false, true, true]);
        Ok(())
    })
}

struct Slow(u64);

impl Optimizer for Slow {
    type Config = u64;
    fn new(_: Vec<candle_core::Var>, millis: u64) -> Result<Self> {
        Ok(Self(millis))
    }
    fn step(&mut self, _: &candle_core::backprop::GradStore) -> Result<()> {
        nap(self.0);
        Ok(())
    }
    fn learning_rate(&self) -> f64 {
        0.0
    }
    fn set_learning_rate(&mut self, _: f64) {}
}

#[test]
fn several_optimizers_add_up_and_a_graph_used_twice_is_held_once() -> Result<()> {
    try_on_manual_clock(|| {
        let (bench, weight) = (Bench::new(), variable());
        let (mut first, mut second) = (Metered::<Slow>::empty(3)?, Metered::wrap(Slow(4)));
        let meter = bench.meter();
        let _step = meter.step();
        let shared = layer("shared", || weight.sqr())?;
        first.backward_step(&shared.sum_all()?)?;
        let gradients = backward(&shared.mean_all()?)?;
        first.step(&gradients)?;
        second.step(&gradients)?;
        let summary = meter.finish()?;
        assert_eq!(summary.training.breakdown_ms.optimizer, Some(10.0));
        assert_eq!(row(&summary, "shared").activation_bytes, Some(32));
        assert_eq!(warnings(&summary), [""; 0]);
        Ok(())
    })
}

#[test]
fn a_metered_optimizer_is_its_optimizer() -> Result<()> {
    let (plain_weight, weight) = (variable(), variable());
    let mut plain = AdamW::new_lr(vec![plain_weight.clone()], 0.5)?;
    let mut metered = Metered::wrap(AdamW::new_lr(vec![weight.clone()], 0.1)?);
    metered.set_learning_rate(0.5);
    plain.backward_step(&plain_weight.sqr()?)?;
    metered.backward_step(&weight.sqr()?)?;
    assert_eq!(weight.to_vec2::<f32>()?, plain_weight.to_vec2::<f32>()?);
    assert_eq!(
        (
            metered.inner().params().lr,
            metered.into_inner().learning_rate()
        ),
        (0.5, 0.5)
    );
    Ok(())
}

#[test]
fn skipped_and_warm_up_steps_stay_out_of_the_figures() -> Result<()> {
    try_on_manual_clock(|| {
        let (bench, weight) = (Bench::new(), variable());
        let meter = bench.builder().warmup_steps(2).start()?;
        for (name, train) in [
            ("skipped", false),
            ("cold", true),
            ("cold", true),
            ("skipped", false),
            ("warm", true),
        ] {
            let _step = meter.step();
            nap(if name == "warm" { 10 } else { 70 });
            let loss = layer(name, || weight.sqr())?;
            if train {
                backward(&loss)?;
            }
        }
        let summary = meter.finish()?;
        let steps = &summary.training;
        assert_eq!(
            (steps.steps, steps.warmup_steps, steps.detailed_steps),
            (3, 2, 3)
        );
        assert_eq!(summary.phase("train").unwrap().other_steps, 2);
        assert_eq!(calls(&steps.layers), [("warm", 1.0)]);
        for quantile in [steps.step_ms.median, steps.step_ms.p95, steps.step_ms.mean] {
            assert_close(quantile, 10.0, 1e-3);
        }
        assert_eq!(warnings(&summary), [""; 0]);
        Ok(())
    })
}

#[test]
fn a_run_that_is_all_warm_up_says_so() -> Result<()> {
    let (bench, weight) = (Bench::new(), variable());
    let meter = bench.builder().warmup_steps(3).start()?;
    let _step = meter.step();
    backward(&layer("cold", || weight.sqr())?)?;
    let summary = meter.finish()?;
    assert!(summary.training.detail_is_warmup && summary.layer("cold").is_some());
    assert!(summary.to_string().contains("Warm-up step"));
    Ok(())
}

#[test]
fn a_plain_backward_gives_null_times_and_one_warning() -> Result<()> {
    try_alone(|| {
        for metered_optimizer in [true, false] {
            let (bench, weight) = (Bench::new(), variable());
            let mut optimizer = Metered::<SGD>::new(vec![weight.clone()], 0.1)?;
            let meter = bench.meter();
            for _ in 0..3 {
                let _step = meter.step();
                let gradients = layer("model", || weight.sqr())?.backward()?;
                match metered_optimizer {
                    true => optimizer.step(&gradients)?,
                    false => optimizer.inner_mut().step(&gradients)?,
                }
            }
            let summary = meter.finish()?;
            assert_eq!(
                (
                    summary.training.steps,
                    summary.training.breakdown_ms.backward
                ),
                (3, None)
            );
            let backward_ms = summary.training.layers.iter().map(|row| row.backward_ms);
            assert_eq!(backward_ms.reduce(Option::or), Some(None));
            let model = row(&summary, "model");
            assert_eq!((model.parameters, model.activation_bytes), (None, None));
            assert_eq!(warnings(&summary), ["unmetered-backward"]);
            assert!(summary.to_string().contains("candle_meter::backward"));
        }
        Ok(())
    })
}

#[test]
fn a_plain_backward_is_noticed_in_a_phase_and_beside_a_metered_one() -> Result<()> {
    try_alone(|| {
        for beside_a_metered_one in [false, true] {
            let (bench, weight) = (Bench::new(), variable());
            let mut optimizer = Metered::<SGD>::new(vec![weight.clone()], 0.1)?;
            let meter = bench.meter();
            let (_phase, _step) = (meter.phase("fit"), meter.step());
            if beside_a_metered_one {
                optimizer.backward_step(&layer("critic", || weight.sqr())?)?;
            }
            let gradients = layer("generator", || weight.sqr())?.backward()?;
            if beside_a_metered_one {
                optimizer.step(&gradients)?;
            }
            assert_eq!(warnings(&meter.finish()?), ["unmetered-backward"]);
        }
        Ok(())
    })
}

#[test]
fn plain_passes_between_layers_are_not_forward_time() -> Result<()> {
    try_on_manual_clock(|| {
        let (bench, weight) = (Bench::new(), variable());
        let meter = bench.meter();
        let _step = meter.step();
        for _ in 0..3 {
            layer("model", || crate::support::on_backward(&weight, || nap(5)))?.backward()?;
        }
        let parts = meter.finish()?.training.breakdown_ms;
        assert_eq!((parts.forward, parts.other), (Some(0.0), Some(15.0)));
        Ok(())
    })
}

#[test]
fn a_missing_step_is_named_as_the_cause() -> Result<()> {
    try_alone(|| {
        for ends_at_once in [false, true] {
            let (bench, weight) = (Bench::new(), variable());
            let meter = bench.meter();
            drop(ends_at_once.then(|| meter.step()));
            backward(&weight.sqr()?)?;
            assert_eq!(warnings(&meter.finish()?), ["no-step"]);
        }
        Ok(())
    })
}

#[test]
fn marked_loading_reaches_its_step_past_layers_and_any_number_of_items() -> Result<()> {
    try_on_manual_clock(|| {
        for items in [1, 20_000] {
            let (bench, weight) = (Bench::new(), variable());
            let meter = bench.meter();
            let _phase = meter.phase("epoch");
            meter
                .data((0..items).map(|item| nap(if item == 0 { 20 } else { 0 })))
                .for_each(drop);
            layer("features", || ());
            let _step = meter.step();
            backward(&weight.sqr()?)?;
            let steps = meter.finish()?.training;
            assert_eq!(
                (steps.breakdown_ms.data, steps.data_basis),
                (Some(20.0), Basis::Measured)
            );
        }
        Ok(())
    })
}

#[test]
fn the_wait_for_data_says_how_it_is_known() -> Result<()> {
    try_on_manual_clock(|| {
        for (marked, basis) in [(true, Basis::Measured), (false, Basis::Apportioned)] {
            let (bench, weight) = (Bench::new(), variable());
            let meter = bench.builder().warmup_steps(1).start()?;
            let batches = (0..3).inspect(|_| nap(5));
            let batches: Box<dyn Iterator<Item = _>> = match marked {
                true => Box::new(meter.data(batches)),
                false => Box::new(batches),
            };
            for _ in batches {
                let _step = meter.step();
                backward(&weight.sqr()?)?;
            }
            let steps = meter.finish()?.training;
            assert_eq!(steps.breakdown_ms.data, Some(5.0));
            assert_eq!(steps.data_basis, basis);
        }
        Ok(())
    })
}

#[test]
fn a_resumed_run_keeps_its_numbers_tags_and_values() -> Result<()> {
    let (bench, weight) = (Bench::new(), variable());
    let builder = bench
        .builder()
        .first_step(100_usize)
        .total_steps(105)
        .tag("lr", 0.5);
    let meter = builder.detail(Detail::Every(2)).start()?;
    for loss in [2.0, 1.0, 0.5, f32::INFINITY, f32::NAN] {
        let step = meter.step();
        step.loss(loss).record("norm", 0).record("norm", -loss);
        backward(&weight.sqr()?)?;
    }
    let summary = meter.finish()?;
    let stored = bench.stored_steps();
    let numbers: Vec<_> = stored.iter().map(|step| step.index).collect();
    assert_eq!(numbers, [100, 101, 102, 103, 104]);
    let detailed = |steps: &[Step]| steps.iter().filter(|step| !step.calls.is_empty()).count();
    assert_eq!([detailed(&stored[..2]), detailed(&stored[2..4])], [1, 1]);
    assert!(
        stored
            .iter()
            .all(|step| step.parts.forward_ns.is_some() && step.parts.backward_ns.is_some())
    );
    assert_eq!(stored[3].values.named["norm"].0, f64::NEG_INFINITY);
    assert!(stored[4].values.loss.unwrap().0.is_nan());
    assert_eq!(
        (summary.total_steps, &*summary.tags["lr"]),
        (Some(105), "0.5")
    );
    assert_eq!(summary.training.values["norm"].first, Some(-2.0));
    Ok(())
}

#[test]
fn two_meters_on_two_threads_keep_apart() {
    let in_step = Barrier::new(2);
    let train = |name: &str| {
        let weight = variable();
        Bench::new().train(|| {
            layer(name, || {
                in_step.wait();
                weight.sqr()
            })
        })
    };
    let (left, right) = std::thread::scope(|scope| {
        let left = scope.spawn(|| train("left"));
        let right = train("right");
        (left.join().unwrap(), right)
    });
    for (summary, name) in [(left, "left"), (right, "right")] {
        assert_eq!(calls(&summary.training.layers), [(name, 1.0)]);
        assert_eq!(row(&summary, name).nodes, Some(1));
    }
}

#[test]
fn on_one_thread_layers_go_to_the_meter_that_opened_last() -> Result<()> {
    let benches = [Bench::new(), Bench::new()];
    let (outer, inner) = (benches[0].meter(), benches[1].meter());
    let _step = outer.step();
    layer("around", || {
        let _step = inner.step();
        layer("within", || ());
    });
    layer("after", || ());
    assert_eq!(calls(&inner.finish()?.training.layers), [("within", 1.0)]);
    assert_eq!(
        calls(&outer.finish()?.training.layers),
        [("around", 1.0), ("after", 1.0)]
    );
    Ok(())
}

#[test]
fn one_meter_takes_steps_from_several_threads_and_counts_strays() -> Result<()> {
    try_alone(|| {
        let bench = Bench::new();
        let (meter, weight) = (bench.meter(), variable());
        std::thread::scope(|scope| {
            for _ in 0..2 {
                scope.spawn(|| {
                    let _step = meter.step();
                    backward(&layer("worker", || weight.sqr()).unwrap()).unwrap();
                });
            }
            scope.spawn(|| (0..1000).for_each(|_| layer("stray", || ())));
        });
        let summary = std::thread::spawn(|| meter.finish()).join().unwrap()?;
        assert_eq!(
            (summary.training.steps, calls(&summary.training.layers)),
            (2, vec![("worker", 1.0)])
        );
        assert_eq!(
            (summary.stray_layer_calls, warnings(&summary)),
            (1000, vec!["stray-layers"])
        );
        Ok(())
    })
}
