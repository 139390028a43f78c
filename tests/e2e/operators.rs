//! The time of each operator, against times that are planted on the manual clock.

use std::sync::mpsc;

use candle_core::{CpuStorage, CustomOp1, DType, Device, Layout, Result, Shape, Tensor};
use candle_meter::summary::OperatorSummary;
use candle_meter::{Recompute, Summary, backward, layer};
use candle_meter_record::Operator;
use candle_meter_report::summarize;

use crate::support::{
    Bench, assert_close, assert_exact, input, nap, on_manual_clock, row, variable,
};

/// The identity, which takes so many milliseconds forward and backward.
pub(crate) struct Planted(pub(crate) &'static str, pub(crate) u64, pub(crate) u64);

impl CustomOp1 for Planted {
    fn name(&self) -> &'static str {
        self.0
    }

    fn cpu_fwd(&self, x: &CpuStorage, layout: &Layout) -> Result<(CpuStorage, Shape)> {
        nap(self.1);
        Ok((x.clone(), layout.shape().clone()))
    }

    fn bwd(&self, _: &Tensor, _: &Tensor, gradient: &Tensor) -> Result<Option<Tensor>> {
        nap(self.2);
        Ok(Some(gradient.clone()))
    }
}

/// The summary of twenty steps, which is enough for the samples to settle.
pub(crate) fn train(bench: &Bench, mut loss: impl FnMut() -> Result<Tensor>) -> Summary {
    let meter = bench.builder().energy(false).start().unwrap();
    for _ in 0..20 {
        let _step = meter.step();
        backward(&loss().unwrap()).unwrap();
    }
    meter.finish().unwrap()
}

#[track_caller]
fn find<'a>(operators: &'a [OperatorSummary], name: &str) -> &'a OperatorSummary {
    let found = operators.iter().find(|row| row.op == name);
    found.unwrap_or_else(|| panic!("no {name} in {operators:?}"))
}

#[track_caller]
fn assert_times(operators: &[OperatorSummary], name: &str, forward_ms: f64, backward_ms: f64) {
    let found = find(operators, name);
    assert_close(Some(found.forward_ms), forward_ms, 0.04);
    assert_exact(found.backward_ms, backward_ms);
}

#[test]
fn custom_operations_have_their_planted_times_and_all_add_up() {
    on_manual_clock(|| {
        let (bench, weight) = (Bench::new(), variable());
        let summary = train(&bench, || {
            let x = layer("first", || {
                let x = weight.tanh()?.apply_op1(Planted("slow", 12, 5))?;
                x.sqr()?.apply_op1(Planted("quick", 4, 20))?.exp()
            })?;
            x.apply_op1(Planted("slow", 6, 1))?.sum_all()
        });
        let (all, first) = (&summary.training.operators, row(&summary, "first"));
        assert_times(all, "slow", 18.0, 6.0);
        assert_times(all, "quick", 4.0, 20.0);
        assert_times(&first.operators, "slow", 12.0, 5.0);
        assert_times(&row(&summary, "(unowned)").operators, "slow", 6.0, 1.0);
        let slow = find(all, "slow");
        assert_eq!((slow.calls, slow.flops, slow.bytes), (2.0, None, None));
        assert_eq!(slow.shapes[0].shape.as_deref(), Some("f32 2x4"));

        let total = |rows: &[OperatorSummary]| rows.iter().map(|row| row.total_ms()).sum::<f64>();
        assert_exact(total(&first.operators), 41.0);
        assert_exact(total(all), 48.0);
        assert!(summary.to_string().contains("\nquick "), "{summary}");
        assert_eq!(summary, summarize(bench.dir.path()).unwrap());
    });
}

#[test]
fn untracked_work_is_a_row_whether_the_graph_uses_it_or_not() {
    on_manual_clock(|| {
        let (bench, weight) = (Bench::new(), variable());
        let summary = train(&bench, || {
            let masked = layer("mask", || {
                weight.mul(&input().apply_op1(Planted("hidden", 8, 0))?)
            })?;
            let x = layer("metric", || {
                masked.detach().apply_op1(Planted("hidden", 5, 0))?;
                masked.apply_op1(Planted("seen", 10, 0))
            })?;
            let x = layer("pause", || {
                nap(7);
                x.t()?.exp()
            })?;
            x.sum_all()
        });
        for (path, untracked_ms) in [("mask", 8.0), ("metric", 5.0), ("pause", 7.0)] {
            assert_times(
                &row(&summary, path).operators,
                "(untracked)",
                untracked_ms,
                0.0,
            );
        }
        assert_times(&summary.training.operators, "seen", 10.0, 0.0);
        assert!(summary.training.operator("hidden").is_none());
    });
}

/// Makes tensors on another thread in the middle of its forward pass, as a loader would.
struct Interrupted(mpsc::SyncSender<()>);

impl CustomOp1 for Interrupted {
    fn name(&self) -> &'static str {
        "interrupted"
    }

    fn cpu_fwd(&self, x: &CpuStorage, layout: &Layout) -> Result<(CpuStorage, Shape)> {
        nap(8);
        // The second message is taken only once the first has been acted on.
        (0..2).for_each(|_| self.0.send(()).unwrap());
        nap(2);
        Ok((x.clone(), layout.shape().clone()))
    }

    fn bwd(&self, _: &Tensor, _: &Tensor, gradient: &Tensor) -> Result<Option<Tensor>> {
        Ok(Some(gradient.clone()))
    }
}

#[test]
fn the_tensors_of_another_thread_take_no_time_from_an_operator() {
    on_manual_clock(|| {
        for is_loader in [false, true] {
            let (bench, weight) = (Bench::new(), variable());
            let ((ask, asked), (deliver, batches)) = (mpsc::sync_channel(0), mpsc::channel());
            deliver.send(input()).unwrap();
            std::thread::spawn(move || {
                // A loader makes as many tensors each time, and its batch feeds the next step.
                for (round, ()) in asked.iter().step_by(2).enumerate() {
                    (0..if is_loader { 0 } else { round }).for_each(|_| drop(input()));
                    deliver.send(input()).unwrap();
                }
            });
            let fixed = input();
            let meter = bench.builder().warmup_steps(1).start().unwrap();
            for _ in 0..10 {
                let batch = batches.recv().unwrap();
                let _step = meter.step();
                let x = weight.mul(if is_loader { &batch } else { &fixed }).unwrap();
                let loss = x.apply_op1(Interrupted(ask.clone())).unwrap().sum_all();
                backward(&loss.unwrap()).unwrap();
            }
            let summary = meter.finish().unwrap();
            assert_times(&summary.training.operators, "interrupted", 10.0, 0.0);
        }
    });
}

#[test]
fn a_tensor_for_the_next_step_does_not_hide_a_dead_end() {
    on_manual_clock(|| {
        for is_copy in [false, true] {
            let (bench, weight, mut state) = (Bench::new(), variable(), input());
            let summary = train(&bench, || {
                let x = weight.mul(&state)?;
                state = match is_copy {
                    true => x.detach().copy()?,
                    false => x.detach(),
                };
                let x = if is_copy { x.tanh()? } else { x };
                x.detach().apply_op1(Planted("metric", 5, 0))?;
                x.apply_op1(Planted("seen", 10, 0))?.sum_all()
            });
            assert_times(&summary.training.operators, "(untracked)", 5.0, 0.0);
            assert_times(&summary.training.operators, "seen", 10.0, 0.0);
        }
    });
}

#[test]
fn each_accumulated_batch_is_sampled() {
    on_manual_clock(|| {
        let (bench, weight) = (Bench::new(), variable());
        let meter = bench.meter();
        for _ in 0..10 {
            let _step = meter.step();
            for (first_ms, second_ms) in [(9, 1), (1, 19)] {
                let x = weight.apply_op1(Planted("first", first_ms, 1)).unwrap();
                let loss = x.apply_op1(Planted("second", second_ms, 2)).unwrap();
                backward(&loss.sum_all().unwrap()).unwrap();
            }
        }
        let summary = meter.finish().unwrap();
        assert_times(&summary.training.operators, "first", 10.0, 2.0);
        assert_times(&summary.training.operators, "second", 20.0, 4.0);
    });
}

#[test]
fn a_recomputed_operator_has_its_second_run_in_its_backward_time() {
    on_manual_clock(|| {
        let (bench, weight) = (Bench::new(), variable());
        let body = |x: &Tensor| x.apply_op1(Planted("slow", 10, 3));
        let block = Recompute::new("block", body).always();
        let summary = train(&bench, || weight.sqr()?.apply(&block)?.sum_all());
        let slow = find(&row(&summary, "block").operators, "slow");
        assert_eq!(slow.calls, 1.0);
        assert_close(Some(slow.forward_ms), 10.0, 0.04);
        assert_close(Some(slow.backward_ms), 13.0, 0.1);
    });
}

#[test]
fn a_graph_is_stored_once_with_its_layouts_inputs_storages_and_layers() {
    let (bench, weight) = (Bench::new(), variable());
    let summary = train(&bench, || {
        let turned = layer("turn", || weight.t())?;
        turned.ge(&turned)?.where_cond(&turned, &turned)?.sum_all()
    });
    let [graph] = &bench.stored_graphs()[..] else {
        panic!("there is not one graph");
    };
    let names: Vec<_> = graph.nodes.iter().map(|node| node.op.name()).collect();
    assert_eq!(
        names,
        [
            "variable",
            "transpose",
            "cmp",
            "where_cond",
            "sum",
            "reshape"
        ]
    );
    let (turned, chosen) = (&graph.nodes[1], &graph.nodes[3]);
    assert_eq!(
        (&*turned.dims, &*turned.strides),
        (&[4, 2][..], &[1, 4][..])
    );
    assert_eq!(
        (turned.storage, turned.layer.0, &*turned.dtype),
        (0, 1, "f32")
    );
    assert_eq!(
        (chosen.storage, chosen.layer.0, &*chosen.inputs),
        (3, 0, &[2, 1, 1][..])
    );
    assert_eq!(
        (&graph.nodes[2].op, &*graph.backward),
        (&Operator::Cmp, &[5, 4, 3, 1][..])
    );
    for step in bench.stored_steps() {
        assert_eq!(step.operators.unwrap().graphs, [graph.id]);
    }
    let compare = summary.training.operator("cmp").unwrap();
    assert_eq!((compare.calls, compare.backward_ms), (1.0, 0.0));
}

#[test]
fn varying_shapes_add_only_so_much_and_lose_no_work() -> Result<()> {
    const STEPS: usize = 400;
    let (bench, weight) = (Bench::new(), variable());
    let meter = bench.meter();
    for rows in 1..=STEPS {
        let _step = meter.step();
        let x = Tensor::ones((rows, 2), DType::F32, &Device::Cpu)?.matmul(&weight)?;
        backward(&(0..100).try_fold(x, |x, _| x.neg())?.sum_all()?)?;
    }
    let summary = meter.finish()?;
    let nodes: usize = bench
        .stored_graphs()
        .iter()
        .map(|graph| graph.nodes.len())
        .sum();
    assert!((20_000..20_200).contains(&nodes), "{nodes}");
    let shapes = summary
        .training
        .operators
        .iter()
        .flat_map(|row| &row.shapes);
    assert_eq!(shapes.filter(|row| row.shape.is_some()).count(), 600);

    let matmul = summary.training.operator("matmul").unwrap();
    assert_exact(matmul.flops, 6.0 * 8.0 * (STEPS + 1) as f64 / 2.0);
    let by_shape = matmul
        .shapes
        .iter()
        .filter_map(|row| row.flops)
        .sum::<f64>();
    assert_exact(matmul.flops, by_shape);
    assert_eq!(summary, summarize(bench.dir.path()).unwrap());
    Ok(())
}

#[test]
fn slices_at_many_offsets_are_one_shape() -> Result<()> {
    let (bench, long) = (
        Bench::new(),
        candle_core::Var::ones(600, DType::F32, &Device::Cpu)?,
    );
    let summary = bench.train(|| {
        let slices: Result<Vec<_>> = (0..600).map(|start| long.narrow(0, start, 1)).collect();
        Tensor::cat(&slices?, 0)?.sum_all()
    });
    let shapes = |name| {
        let rows = summary.training.operator(name).unwrap().shapes.iter();
        rows.map(|row| row.shape.as_deref()).collect::<Vec<_>>()
    };
    assert_eq!(shapes("narrow"), [Some("f32 600 -> 1")]);
    assert_eq!(shapes("sum"), [Some("f32 600 -> 1")]);
    Ok(())
}

#[test]
fn a_step_with_too_many_operators_keeps_its_layers_and_says_so() -> Result<()> {
    let (bench, weight) = (Bench::new(), variable());
    let meter = bench.meter();
    let step = meter.step();
    let loss = layer("chain", || (0..100).try_fold(weight.sqr()?, |x, _| x.t()))?;
    for _ in 0..2000 {
        backward(&loss)?;
    }
    drop(step);
    let summary = meter.finish()?;
    assert!(summary.finding("no-operators").is_some());
    assert!(summary.training.operators.is_empty());
    assert!(row(&summary, "chain").backward_ms > Some(0.0));
    Ok(())
}

#[test]
fn the_limits_of_a_cpu_are_measured_for_what_the_run_did() {
    let (bench, weight) = (Bench::new(), variable());
    let limits = |summary: Summary| {
        let limits = summary.device_limits.unwrap();
        [limits.flops_per_s, limits.bytes_per_s].map(|rate| rate > Some(0.0))
    };
    assert_eq!(limits(bench.train(|| weight.sqr())), [false, true]);
    assert_eq!(
        limits(bench.train(|| weight.matmul(&input().t()?))),
        [true, true]
    );
    assert_eq!(bench.meter().finish().unwrap().device_limits, None);
}
