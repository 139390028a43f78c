//! Time, parameters and bytes land on the layer that caused them, and add up.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Instant;

use candle_core::{Module, Result, Tensor};
use candle_meter::{Metered, backward, layer};
use candle_nn::{Optimizer, SGD};
use proptest::prelude::*;

use crate::support::{Bench, calls, input, nap, on_backward, row, seeded, variable};

proptest! {
    #![proptest_config(seeded(24))]

    /// Six residual blocks, each with two branches; the work is in one of them or in their block.
    #[test]
    fn planted_backward_work_lands_on_its_layer(block in 0..6, part in 0..3_usize, swap in any::<bool>()) {
        let (bench, weight) = (Bench::new(), variable());
        let work = |x: Tensor, here| match here == (block, part) {
            true => on_backward(&x, || nap(15)),
            false => Ok(x),
        };
        let start = Instant::now();
        let summary = bench.train(|| {
            (0..6).try_fold(weight.sqr()?, |x, index| layer(format!("block{index}"), || {
                let left = layer("left", || work(x.sin()?, (index, 0)))?;
                let right = layer("right", || work(x.cos()?, (index, 1)))?;
                let joined = if swap { right * left } else { left * right }?;
                work(joined, (index, 2))? + x
            }))
        });
        let step_ms = start.elapsed().as_secs_f64() * 1e3 / 2.0;

        let path = format!("block{block}{}", [".left", ".right", ""][part]);
        prop_assert!(row(&summary, &path).self_backward_ms >= Some(15.0));
        let block = format!("block{block}");
        prop_assert!(row(&summary, &block).backward_ms >= Some(15.0));
        // It is counted once, so it is on no other row too.
        prop_assert!(summary.training.layers.iter().map(|row| row.self_ms).sum::<f64>() <= step_ms);
    }

    #[test]
    fn parts_add_up_to_a_stopwatch(naps in [0..4_u64, 0..4, 0..4, 0..4, 0..4], marked in any::<bool>()) {
        let [data, forward, backward, after, between] = naps;
        let (bench, weight) = (Bench::new(), variable());
        let mut optimizer = Metered::<SGD>::new(vec![weight.clone()], 0.0)?;
        let meter = bench.meter();
        // The run's first and last instants lie between the two stopwatches' starts, and their ends.
        let outer = Instant::now();
        let (mut inner, mut inner_ms) = (None, 0.0);
        for index in 0..5 {
            if index > 0 {
                nap(between);
            }
            let step = meter.step();
            let inner = *inner.get_or_insert_with(Instant::now);
            match marked {
                true => step.data(|| nap(data)),
                false => nap(data),
            }
            let loss = layer("model", || {
                nap(forward);
                on_backward(&weight, move || nap(backward))
            })?;
            optimizer.backward_step(&loss)?;
            nap(after);
            inner_ms = inner.elapsed().as_secs_f64() * 1e3;
        }
        let outer_ms = outer.elapsed().as_secs_f64() * 1e3;
        let steps = meter.finish()?.training;

        let parts = steps.breakdown_ms;
        let total_ms = 5.0 * parts.total();
        prop_assert!((0.999 * inner_ms..1.001 * outer_ms).contains(&total_ms));
        let rows_ms: f64 = steps.layers.iter().map(|row| row.self_ms).sum();
        prop_assert!((rows_ms - parts.total()).abs() < 1e-9);
        let [data, forward, backward, after, between] = naps.map(|nap| nap as f64);
        let (data, other) = if marked { (data, after + 0.8 * between) } else { (0.8 * between, after) };
        prop_assert!(parts.data >= Some(data) && parts.other >= Some(other));
        prop_assert!(parts.forward >= Some(forward) && parts.backward >= Some(backward));
    }
}

#[test]
fn totals_include_children_and_self_figures_do_not() {
    let bench = Bench::new();
    let dense = bench.linear("outer.dense");
    let summary = bench.train(|| {
        layer("outer", || {
            nap(2);
            let inner = layer("dense", || {
                nap(3);
                dense.forward(&input())
            });
            inner?.tanh()
        })
    });
    let (outer, inner) = (row(&summary, "outer"), row(&summary, "outer.dense"));
    assert!(outer.self_forward_ms >= 2.0 && inner.forward_ms >= 3.0);
    assert!((outer.total_ms - outer.self_ms - inner.total_ms).abs() < 1e-9);
    assert_eq!(inner.parent.as_deref(), Some("outer"));
    assert_eq!((outer.parameters, inner.parameters), (Some(20), Some(20)));
    // A transposed weight, a product, a broadcast bias and a sum: two are views of parameters.
    assert_eq!((inner.nodes, inner.activation_bytes), (Some(4), Some(64)));
    assert_eq!((outer.nodes, outer.activation_bytes), (Some(5), Some(96)));
}

#[test]
fn the_run_file_keeps_shapes_and_types() {
    let (bench, weight) = (Bench::new(), variable());
    bench.train(|| {
        layer("widen", || {
            weight
                .t()?
                .matmul(&weight)?
                .to_dtype(candle_core::DType::F64)
        })
    });
    let graph = bench.stored_steps()[0].calls[1].graph.clone().unwrap();
    assert_eq!((graph.shape, &*graph.dtype), (vec![4, 4], "f64"));
    assert_eq!((graph.nodes, graph.activation_bytes), (3, 64 + 128));
}

#[test]
fn an_unused_output_has_forward_time_only() {
    let (bench, weight) = (Bench::new(), variable());
    let summary = bench.train(|| {
        layer("unused", || weight.exp())?;
        layer("used", || weight.sqr())
    });
    let unused = row(&summary, "unused");
    assert!(unused.forward_ms > 0.0);
    assert_eq!(
        (unused.backward_ms, unused.activation_bytes),
        (Some(0.0), Some(0))
    );
}

#[test]
fn a_shared_weight_is_counted_once() {
    let bench = Bench::new();
    let tied = bench.linear("tied");
    let summary = bench.train(|| {
        let encoded = layer("encoder", || tied.forward(&input()))?;
        layer("decoder", || tied.forward(&encoded))
    });
    assert_eq!(row(&summary, "tied").parameters, Some(20));
    assert_eq!(row(&summary, "decoder").parameters, Some(0));
    assert!(row(&summary, "decoder").backward_ms > Some(0.0));
}

#[test]
fn a_weight_on_the_left_belongs_to_its_user() {
    let (bench, first, second) = (
        Bench::new(),
        variable(),
        candle_core::Var::new(2f32, &candle_core::Device::Cpu).unwrap(),
    );
    let summary = bench.train(|| {
        let x = layer("first", || first.sum_all())?;
        layer("second", || second.mul(&x))
    });
    assert_eq!(row(&summary, "first").parameters, Some(8));
    assert_eq!(row(&summary, "second").parameters, Some(1));
}

#[test]
fn nodes_from_before_the_step_are_unowned() -> Result<()> {
    let (bench, weight) = (Bench::new(), variable());
    let cached = on_backward(&weight, || nap(10))?;
    let summary = bench.train(|| layer("user", || cached.sqr()));
    assert!(row(&summary, "(unowned)").backward_ms >= Some(10.0));
    assert_eq!(row(&summary, "user").nodes, Some(1));
    Ok(())
}

#[test]
fn tensors_made_on_other_threads_change_nothing() {
    let (bench, weight, done) = (Bench::new(), variable(), AtomicBool::new(false));
    let summary = std::thread::scope(|scope| {
        scope.spawn(|| {
            while !done.load(Relaxed) {
                input();
            }
        });
        let summary = bench.train(|| {
            let pause = |x: Result<Tensor>| x.inspect(|_| nap(1));
            let x = layer("one", || pause(weight.sqr()))?;
            layer("three", || pause(pause(x.sin())?.cos())?.exp())
        });
        done.store(true, Relaxed);
        summary
    });
    assert_eq!(
        (row(&summary, "one").nodes, row(&summary, "three").nodes),
        (Some(1), Some(3))
    );
}

#[test]
fn layers_and_passes_inside_a_backward_pass_belong_to_its_layer() {
    let (bench, weight) = (Bench::new(), variable());
    let again = || {
        nap(5);
        backward(&layer("again", || variable().sqr()).unwrap()).unwrap();
    };
    let summary = bench.train(|| layer("outer", || on_backward(&weight, again)));
    assert_eq!(calls(&summary.training.layers), [("outer", 1.0)]);
    assert!(row(&summary, "outer").backward_ms >= Some(5.0));
}
