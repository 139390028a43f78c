//! The meter's times on a real GPU, against a stopwatch on the same work alone.

use anyhow::{Context, Result};
use candle_core::{DType, Device, Tensor, Var};
use candle_meter::{Benchmark, Detail};
use candle_meter_tests::median;
use candle_meter_tests::models::Stack;
use candle_meter_tests::paired::timed;
use candle_nn::{VarBuilder, VarMap, init};

use crate::chain::{Call, Chain};
use crate::pool::Pool;
use crate::sizes::Sizes;
use crate::table::Table;

pub(crate) fn layers(table: &mut Table, device: &Device, sizes: &Sizes) -> Result<()> {
    const DEPTH: usize = 6;
    const STEPS: usize = 20;
    let _pool = Pool::of(device).ok().map(Pool::held).transpose()?;
    let mut stack = Stack::new(DEPTH, sizes.heavy, device)?;
    stack.input = Var::from_tensor(&stack.input)?.into_inner();
    // The layers are alike, so one alone is the whole less the loss, over their number.
    let alone_ms =
        |work: &dyn Fn(usize) -> Result<f64>| anyhow::Ok((work(DEPTH)? - work(0)?) / DEPTH as f64);
    let forward_ms = alone_ms(&|depth| synchronised_ms(device, || stack.loss_after(depth)))?;
    let backward_ms = alone_ms(&|depth| {
        let loss = stack.loss_after(depth)?;
        synchronised_ms(device, || loss.backward())
    })?;

    let meter = table
        .meter(device)
        .vars(&stack.variables)
        .warmup_steps(0)
        .start()?;
    stack.train()?;
    device.synchronize()?;
    let stopwatch_s = timed(|| {
        for _ in 0..STEPS {
            let _step = meter.step();
            stack.train()?;
        }
        device.synchronize()
    })?;
    let steps = meter.finish()?.training;
    let layers = || (0..DEPTH).map(|index| steps.layer(&format!("layers.{index}")));
    let forward: Vec<_> = layers()
        .map(|row| (row.map(|row| row.forward_ms), forward_ms))
        .collect();
    let backward: Vec<_> = layers()
        .map(|row| (row.and_then(|row| row.backward_ms), backward_ms))
        .collect();
    table.expect_close(
        &format!("forward, against {forward_ms:.3} ms alone"),
        10.0,
        &forward,
    );
    table.expect_close(
        &format!("backward, against {backward_ms:.3} ms alone"),
        10.0,
        &backward,
    );
    let sum_ms = steps.layers.iter().map(|row| row.self_ms).sum();
    table.expect_close(
        "all rows, against a stopwatch",
        2.0,
        &[(Some(sum_ms), stopwatch_s * 1e3 / STEPS as f64)],
    );
    Ok(())
}

pub(crate) fn operators(table: &mut Table, device: &Device, sizes: &Sizes) -> Result<()> {
    let _pool = Pool::of(device).ok().map(Pool::held).transpose()?;
    let (variables, (rows, width)) = (VarMap::new(), sizes.heavy);
    let vb = VarBuilder::from_varmap(&variables, DType::F32, device);
    let weight = vb.get_with_hints(
        (width, width / 4),
        "dense.weight",
        init::DEFAULT_KAIMING_NORMAL,
    )?;
    let calls: [(&str, Call<'_>); _] = [
        ("matmul", Box::new(|x| x.matmul(&weight))),
        ("gelu_erf", Box::new(Tensor::gelu_erf)),
        ("tanh", Box::new(Tensor::tanh)),
        ("sqr", Box::new(Tensor::sqr)),
        ("sum", Box::new(|x| x.sum_keepdim(1))),
    ];
    let input = Tensor::randn(0f32, 1.0, (4 * rows, width), device)?;

    let chain = Chain {
        input,
        calls: &calls,
    };
    let truths = chain.times_alone(|work| synchronised_ms(device, work))?;
    let meter = table.meter(device).vars(&variables).start()?;
    chain.train(&meter, 20)?;
    let steps = meter.finish()?.training;
    for (name, [forward_ms, backward_ms]) in truths {
        let row = steps.operator(name).context("an operator is missing")?;
        table.expect_close(
            &format!(
                "{name}: {:.3} and {:.3} ms, against {forward_ms:.3} and {backward_ms:.3} alone",
                row.forward_ms, row.backward_ms
            ),
            10.0,
            &[
                (Some(row.forward_ms), forward_ms),
                (Some(row.backward_ms), backward_ms),
            ],
        );
    }
    Ok(())
}

pub(crate) fn requests(table: &mut Table, device: &Device, sizes: &Sizes) -> Result<()> {
    let stack = Stack::new(6, sizes.heavy, device)?;
    let summary =
        Benchmark::new(table.meter(device).detail(Detail::Auto)).forward(|| stack.loss())?;
    let requests = summary.inference.context("no requests")?.forward;
    let _pool = Pool::of(device).ok().map(Pool::held).transpose()?;
    let stopwatch_ms = synchronised_ms(device, || stack.loss())?;
    table.expect_close(
        &format!("a request, against {stopwatch_ms:.2} ms"),
        5.0,
        &[(Some(1e3 * requests.latency_s.p50), stopwatch_ms)],
    );
    table.note(format_args!("it takes {:.2?} J", requests.energy_j));
    Ok(())
}

/// The median time of `work`, repeated between waits.
fn synchronised_ms<T>(device: &Device, work: impl Fn() -> candle_core::Result<T>) -> Result<f64> {
    const REPEATS: usize = 20;
    let batch = || {
        device.synchronize()?;
        timed(|| {
            (0..REPEATS).try_for_each(|_| work().map(drop))?;
            device.synchronize()
        })
    };
    Ok(median([batch()?, batch()?, batch()?]) * 1e3 / REPEATS as f64)
}
