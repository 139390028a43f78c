//! Time, parameters and bytes land on the layer that caused them, and add up.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use candle_core::backprop::GradStore;
use candle_core::{Module, Result, Tensor, Var};
use candle_meter::{Detail, Metered, backward, layer};
use candle_nn::{Optimizer, SGD};
use proptest::prelude::*;

use crate::support::{
    Bench, assert_exact, calls, input, nap, on_backward, on_manual_clock, row, seeded,
    try_on_manual_clock, variable, wait_until,
};

/// Six residual blocks, each with two branches; the work is in one of them or in their block.
#[test]
fn planted_backward_work_lands_on_its_layer() {
    on_manual_clock(|| {
        proptest!(seeded(24), |(block in 0..6, part in 0..3_usize, swap in any::<bool>())| {
            let (bench, weight) = (Bench::new(), variable());
            let work = |x: Tensor, here| match here == (block, part) {
                true => on_backward(&x, || nap(15)),
                false => Ok(x),
            };
            let summary = bench.train(|| {
                (0..6).try_fold(weight.sqr()?, |x, index| layer(format!("block{index}"), || {
                    let left = layer("left", || work(x.sin()?, (index, 0)))?;
                    let right = layer("right", || work(x.cos()?, (index, 1)))?;
                    let joined = if swap { right * left } else { left * right }?;
                    work(joined, (index, 2))? + x
                }))
            });

            let path = format!("block{block}{}", [".left", ".right", ""][part]);
            assert_exact(row(&summary, &path).self_backward_ms, 15.0);
            assert_exact(row(&summary, &format!("block{block}")).backward_ms, 15.0);
            // It is counted once, so it is on no other row too.
            assert_exact(summary.training.layers.iter().map(|row| row.self_ms).sum::<f64>(), 15.0);
        });
    });
}

#[test]
fn each_part_has_its_own_time_and_the_rows_add_up_to_the_parts() {
    on_manual_clock(|| {
        proptest!(seeded(24), |(naps in [0..4_u64, 0..4, 0..4, 0..4, 0..4], marked in any::<bool>())| {
            let [data, forward, backward, after, between] = naps;
            let (bench, weight) = (Bench::new(), variable());
            let mut optimizer = Metered::<SGD>::new(vec![weight.clone()], 0.0)?;
            let meter = bench.meter();
            for index in 0..5 {
                if index > 0 {
                    nap(between);
                }
                let step = meter.step();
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
            }
            let steps = meter.finish()?.training;

            let [data, forward, backward, after, between] = naps.map(|nap| nap as f64);
            // Five steps have four gaps.
            let gap = 0.8 * between;
            let total = data + forward + backward + after + gap;
            let (data, forward, other) = match marked {
                true => (data, forward, after + gap),
                false => (gap, data + forward, after),
            };
            let parts = steps.breakdown_ms;
            assert_exact(parts.data, data);
            assert_exact(parts.forward, forward);
            assert_exact(parts.backward, backward);
            assert_exact(parts.other, other);
            assert_exact(parts.total(), total);
            assert_exact(steps.layers.iter().map(|row| row.self_ms).sum::<f64>(), total);
        });
    });
}

#[test]
fn totals_include_children_and_self_figures_do_not() {
    on_manual_clock(|| {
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
        assert_eq!((outer.self_forward_ms, inner.forward_ms), (2.0, 3.0));
        assert_eq!(
            (outer.self_ms, outer.total_ms, inner.total_ms),
            (2.0, 5.0, 3.0)
        );
        assert_eq!(inner.parent.as_deref(), Some("outer"));
        assert_eq!((outer.parameters, inner.parameters), (Some(20), Some(20)));
        // A transposed weight, a product, a broadcast bias and a sum: two are views of parameters.
        // The layer also makes its input.
        assert_eq!((inner.nodes, inner.activation_bytes), (Some(4), Some(96)));
        assert_eq!((outer.nodes, outer.activation_bytes), (Some(5), Some(128)));
    });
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
    on_manual_clock(|| {
        let (bench, weight) = (Bench::new(), variable());
        let summary = bench.train(|| {
            layer("unused", || (nap(2), weight.exp()).1)?;
            layer("used", || on_backward(&weight, || nap(3)))
        });
        let unused = row(&summary, "unused");
        assert_eq!(unused.forward_ms, 2.0);
        assert_eq!(
            (unused.backward_ms, unused.activation_bytes),
            (Some(0.0), Some(0))
        );
    });
}

#[test]
fn a_shared_weight_is_counted_once() {
    on_manual_clock(|| {
        let bench = Bench::new();
        let tied = bench.linear("tied");
        let summary = bench.train(|| {
            let encoded = layer("encoder", || tied.forward(&input()))?;
            layer("decoder", || {
                on_backward(&tied.forward(&encoded)?, || nap(3))
            })
        });
        assert_eq!(row(&summary, "tied").parameters, Some(20));
        assert_eq!(row(&summary, "decoder").parameters, Some(0));
        assert_eq!(row(&summary, "decoder").backward_ms, Some(3.0));
    });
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
    try_on_manual_clock(|| {
        let (bench, weight) = (Bench::new(), variable());
        let cached = on_backward(&weight, || nap(10))?;
        let summary = bench.train(|| layer("user", || cached.sqr()));
        assert_eq!(row(&summary, "(unowned)").backward_ms, Some(10.0));
        assert_eq!(row(&summary, "user").nodes, Some(1));
        Ok(())
    })
}

#[test]
fn tensors_made_on_other_threads_change_nothing() {
    let (bench, weight, done) = (Bench::new(), variable(), AtomicBool::new(false));
    let made = AtomicU64::new(0);
    let summary = std::thread::scope(|scope| {
        scope.spawn(|| {
            while !done.load(Relaxed) {
                input();
                made.fetch_add(1, Relaxed);
            }
        });
        let summary = bench.train(|| {
            let pause = |x: Result<Tensor>| {
                // The first may have been begun before `x`.
                let enough = made.load(Relaxed) + 2;
                wait_until(|| made.load(Relaxed) >= enough);
                x
            };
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
    on_manual_clock(|| {
        let (bench, weight) = (Bench::new(), variable());
        let again = || {
            nap(5);
            backward(&layer("again", || variable().sqr()).unwrap()).unwrap();
        };
        let summary = bench.train(|| layer("outer", || on_backward(&weight, again)));
        assert_eq!(calls(&summary.training.layers), [("outer", 1.0)]);
        assert_eq!(row(&summary, "outer").backward_ms, Some(5.0));
    });
}

/// It works for 2 ms before its own backward pass, and for 3 ms after.
struct Prepares;
impl Optimizer for Prepares {
    type Config = ();
    fn new(_: Vec<Var>, (): ()) -> Result<Self> {
        Ok(Self)
    }
    fn step(&mut self, _: &GradStore) -> Result<()> {
        nap(3);
        Ok(())
    }
    fn backward_step(&mut self, loss: &Tensor) -> Result<()> {
        nap(2);
        self.step(&loss.backward()?)
    }
    fn learning_rate(&self) -> f64 {
        0.0
    }
    fn set_learning_rate(&mut self, _: f64) {}
}

#[test]
fn what_an_optimizer_does_around_its_own_backward_pass_is_its_time() -> Result<()> {
    try_on_manual_clock(|| {
        let (bench, weight) = (Bench::new(), variable());
        let meter = bench.builder().detail(Detail::Every(3)).start()?;
        let mut optimizer = Metered::wrap(Prepares);
        for _ in 0..9 {
            let _step = meter.step();
            optimizer.backward_step(&layer("model", || on_backward(&weight, || nap(7)))?)?;
        }
        let parts = meter.finish()?.training.breakdown_ms;
        assert_exact(parts.backward, 7.0);
        assert_exact(parts.optimizer, 5.0);
        Ok(())
    })
}

#[test]
fn unmarked_work_is_forward_time_even_if_the_optimizer_works_before_its_pass() -> Result<()> {
    try_on_manual_clock(|| {
        let (bench, weight) = (Bench::new(), variable());
        let mut optimizer = Metered::<Prepares>::new(vec![weight.clone()], ())?;
        let meter = bench.builder().detail(Detail::Every(3)).start()?;
        for _ in 0..9 {
            let _step = meter.step();
            nap(4);
            optimizer.backward_step(&on_backward(&weight, || nap(2))?)?;
        }
        let parts = meter.finish()?.training.breakdown_ms;
        assert_eq!(
            [parts.forward, parts.backward, parts.optimizer],
            [4.0, 2.0, 5.0].map(Some)
        );
        Ok(())
    })
}
