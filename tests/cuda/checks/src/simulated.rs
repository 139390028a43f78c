//! Checks against the simulated driver, where the true time of everything is known.

use std::path::Path;
use std::thread::{scope, sleep};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use candle_core::{Device, Module, Tensor, Var};
use candle_meter::summary::Clock;
use candle_meter::{Detail, Meter, Summary, backward, layer};
use candle_meter_analysis::{Span, headline};
use candle_meter_record::Part;
use candle_meter_report::{StoredRun, Visit};
use candle_meter_tests::models::{Stack, bert};
use candle_nn::Optimizer;

use crate::caps::caps_are_kept;
use crate::driver::{busy_ms, read, rise, set};
use crate::table::Table;

const SHAPE: (usize, usize) = (4, 8);
const EVENT_MS: f64 = 0.0025;
/// Work that is queued first, so that the device is busy however the host is scheduled.
pub(crate) const HEAD_START_MS: u64 = 1500;

pub(crate) fn run(table: &mut Table) {
    table.check("layer times", layer_times_are_the_devices);
    table.check("other thread", |table, device| {
        // candle's stream is another one there, and no context is current.
        let outcome = scope(|scope| {
            scope
                .spawn(|| layer_times_are_the_devices(table, device))
                .join()
        });
        outcome.map_err(|_| anyhow!("it panicked"))?
    });
    table.check("no waiting", training_thread_never_waits);
    table.check("probes", probes_launch_nothing);
    table.check("event pool", events_are_reused);
    table.check("data wait", only_idle_time_is_data_wait);
    table.check("graph capture", capture_is_left_alone);
    table.check("driver fault", faults_cost_steps_not_training);
    table.check("two devices", a_graph_may_span_devices);
    table.check("wrong device", undeclared_gpu_is_reported);
    // The simulated pool counts truly, though its kernels compute nothing.
    table.check("caps", |table, _| {
        caps_are_kept(table, "--batch 64 --seq 64", &[0.8, 0.6])
    });
    table.check("no leak", |table, _| {
        let (alive, created) = (read("timing_events_alive")?, read("timing_events_created")?);
        table.expect(
            alive == 0 && created > 0,
            format_args!("{alive} of {created} events left"),
        );
        Ok(())
    });
}

/// Group `n` runs `n` layers of the stack, so that no two groups take the same time.
fn grouped_loss(stack: &Stack, groups: usize) -> candle_core::Result<Tensor> {
    let mut layers = stack.layers.iter();
    let mut x = stack.input.clone();
    for size in 1..=groups {
        let mut group = layers.by_ref().take(size);
        x = layer(format!("group{size}"), || {
            group.try_fold(x, |x, layer| layer.forward(&x))
        })?;
    }
    x.sqr()?.mean_all()
}

fn layer_times_are_the_devices(table: &mut Table, device: &Device) -> Result<()> {
    const GROUPS: usize = 4;
    let mut stack = Stack::new((1..=GROUPS).sum(), SHAPE, device)?;
    stack.input = Var::from_tensor(&stack.input)?.into_inner();

    // The truth for a group is what it adds to an unmetered model that stops before it.
    let (mut forward_ms, mut backward_ms) = (Vec::new(), Vec::new());
    for groups in 0..=GROUPS {
        forward_ms.push(busy_ms(|| grouped_loss(&stack, groups))?);
        let loss = grouped_loss(&stack, groups)?;
        backward_ms.push(busy_ms(|| loss.backward())?);
    }
    let gradients = grouped_loss(&stack, GROUPS)?.backward()?;
    let optimizer_ms = busy_ms(|| stack.optimizer.step(&gradients))?;

    let meter = table.meter(device).start()?;
    set("occupy_ms", HEAD_START_MS)?;
    let (mut steps_ms, blocked_before) = (Vec::new(), read("blocked_calls")?);
    for _ in 0..10 {
        let step_ms = busy_ms(|| {
            let _step = meter.step();
            stack
                .optimizer
                .backward_step(&grouped_loss(&stack, GROUPS)?)
        })?;
        steps_ms.push(step_ms);
    }
    let folder = meter.run_dir().context("the meter is off")?.to_owned();
    let summary = meter.finish()?;
    let spans = spans_of_the_last_step(&folder)?;
    let span_ms = |name: &str, part| {
        let own = spans
            .iter()
            .filter(|span| span.name() == name && span.part == part);
        own.map(|span| span.ran.duration().as_millis())
            .reduce(|a, b| a + b)
    };

    let (mut forward, mut backward, mut exported) = (Vec::new(), Vec::new(), Vec::new());
    for size in 1..=GROUPS {
        let row = summary
            .layer(&format!("group{size}"))
            .context("a row is missing")?;
        let [true_forward, true_backward] =
            [&forward_ms, &backward_ms].map(|ms| ms[size] - ms[size - 1]);
        forward.push((Some(row.forward_ms), true_forward));
        backward.push((row.backward_ms, true_backward));
        // A span is where the layer ran, so it has the events that end its layers or its nodes.
        for (part, truth, events) in [
            (Part::Forward, true_forward, 2 * size + 1),
            (Part::Backward, true_backward, 3 * size),
        ] {
            let events_ms = EVENT_MS * events as f64;
            let extra_ms = span_ms(&row.path, part).map(|ms| ms - truth);
            exported.push(extra_ms.is_some_and(|ms| (0.0..events_ms + 1e-4).contains(&ms)));
        }
    }
    let steps = &summary.training;
    table.expect_close("each layer, forward", 1.0, &forward);
    table.expect_close("each layer, backward", 1.0, &backward);
    table.expect(
        !exported.contains(&false),
        "each layer's spans are its kernels and its events",
    );
    let is_after_its_launch = |span: &Span| {
        span.host
            .is_some_and(|host| host.start_ns < span.ran.start_ns)
    };
    table.expect(
        spans.iter().all(is_after_its_launch),
        "the spans are where the device ran them, behind the host",
    );
    table.expect_close(
        "optimizer",
        1.0,
        &[(steps.breakdown_ms.optimizer, optimizer_ms)],
    );
    let timed = &steps_ms[steps.warmup_steps as usize..];
    let step_ms = timed.iter().sum::<f64>() / timed.len() as f64;
    table.expect_close("step", 1.0, &[(steps.step_ms.mean, step_ms)]);
    let blocked = read("blocked_calls")? - blocked_before;
    table.expect(
        summary.clock == Clock::Device && blocked > 0,
        format_args!("the host ran ahead, and a full queue blocked {blocked} of its calls"),
    );
    Ok(())
}

fn spans_of_the_last_step(folder: &Path) -> Result<Vec<Span>> {
    let (run, mut spans) = (StoredRun::read(folder, |_| anyhow::Ok(None))?, Vec::new());
    run.first().visit(|visit| {
        if let Visit::Step(traced) = visit {
            spans = traced.spans();
        }
        anyhow::Ok(())
    })?;
    Ok(spans)
}

fn training_thread_never_waits(table: &mut Table, _: &Device) -> Result<()> {
    for dtype in ["f32", "f16", "bf16"] {
        let mut trainer = bert(&format!("--batch 2 --seq 8 --dtype {dtype}"))?;
        let (device, variables) = (trainer.device.clone(), trainer.variables.clone());
        let mut waits = |enabled| -> Result<(u64, Summary)> {
            let before = read("waits_on_this_thread")?;
            let meter = table
                .meter(&device)
                .vars(&variables)
                .enabled(enabled)
                .start()?;
            let _phase = meter.phase("epoch");
            for batch in meter.data(trainer.batches.clone().take(2)) {
                let _step = meter.step();
                trainer.learn_from(&batch?)?;
            }
            let summary = meter.finish()?;
            Ok((read("waits_on_this_thread")? - before, summary))
        };
        let ((without, _), (with, summary)) = (waits(false)?, waits(true)?);
        let query = summary.layer("bert.encoder.layer.3.attention.self.query");
        let is_measured =
            query.is_some_and(|row| row.backward_ms > Some(0.0) && row.weight_norm.is_some());
        table.expect(
            with == without && is_measured,
            format_args!("BERT in {dtype}, with times and norms: {with} synchronising calls, and {without} unmetered"),
        );
    }
    Ok(())
}

fn probes_launch_nothing(table: &mut Table, device: &Device) -> Result<()> {
    let added_launches = |depth| -> Result<u64> {
        let stack = Stack::new(depth, SHAPE, device)?;
        let plain = rise("launches", || stack.loss()?.backward())?;
        let meter = table.meter(device).start()?;
        let metered = || {
            let _step = meter.step();
            rise("launches", || backward(&stack.loss()?))
        };
        // The first three steps also sample each variable's norms.
        (0..3).try_for_each(|_| metered().map(drop))?;
        Ok(metered()? - plain)
    };
    let (shallow, deep) = (added_launches(1)?, added_launches(40)?);
    table.expect(
        shallow == deep,
        format_args!("{shallow} more launches with 1 layer, {deep} with 40"),
    );
    Ok(())
}

fn events_are_reused(table: &mut Table, device: &Device) -> Result<()> {
    let mut stack = Stack::new(4, SHAPE, device)?;
    let (created, recorded) = (
        read("timing_events_created")?,
        read("timing_events_recorded")?,
    );
    let meter = table.meter(device).start()?;
    for _ in 0..300 {
        let _step = meter.step();
        stack.train()?;
        device.synchronize()?;
    }
    drop(meter);
    let created = read("timing_events_created")? - created;
    let recorded = read("timing_events_recorded")? - recorded;
    table.expect(
        3 * created < recorded,
        format_args!("{created} events served {recorded} marks"),
    );
    Ok(())
}

fn only_idle_time_is_data_wait(table: &mut Table, device: &Device) -> Result<()> {
    let mut stack = Stack::new(1, SHAPE, device)?;
    let mut data_ms = |head_start_ms| -> Result<f64> {
        let meter = table.meter(device).start()?;
        set("occupy_ms", head_start_ms)?;
        for _ in 0..6 {
            sleep(Duration::from_millis(30));
            let _step = meter.step();
            stack.train()?;
        }
        meter
            .finish()?
            .training
            .breakdown_ms
            .data
            .context("no data wait")
    };
    let (hidden, exposed) = (data_ms(HEAD_START_MS)?, data_ms(0)?);
    table.expect(
        hidden <= EVENT_MS && exposed > 20.0,
        format_args!(
            "30 ms of loading: {hidden:.1} ms on a busy device, {exposed:.1} on an idle one"
        ),
    );
    Ok(())
}

fn capture_is_left_alone(table: &mut Table, device: &Device) -> Result<()> {
    let mut stack = Stack::new(2, SHAPE, device)?;
    let meter = table.meter(device).start()?;
    train(&meter, &mut stack, 3)?;
    let step = meter.step();
    set("capture", 1)?;
    stack.loss()?;
    // Long enough for the worker to read the earlier steps' events meanwhile.
    sleep(Duration::from_millis(300));
    set("capture", 0)?;
    stack.train()?;
    drop(step);
    let (summary, violations) = (meter.finish()?, read("capture_violations")?);
    table.expect(
        violations == 0 && summary.training.steps == 4,
        format_args!("{violations} calls that would spoil a capture"),
    );
    Ok(())
}

fn faults_cost_steps_not_training(table: &mut Table, device: &Device) -> Result<()> {
    let mut stack = Stack::new(2, SHAPE, device)?;
    let meter = table.meter(device).start()?;
    set("refuse_timing_events", 1)?;
    let trained = train(&meter, &mut stack, 3);
    set("refuse_timing_events", 0)?;
    trained?;
    train(&meter, &mut stack, 4)?;
    let summary = meter.finish()?;
    let (dropped, kept) = (summary.dropped, summary.training.steps);
    table.expect(
        (dropped, kept) == (3, 4) && warns(&summary, "device-clock"),
        format_args!("{dropped} steps dropped and {kept} kept, with one warning"),
    );
    Ok(())
}

fn a_graph_may_span_devices(table: &mut Table, device: &Device) -> Result<()> {
    let (stack, on_host) = (
        Stack::new(1, SHAPE, device)?,
        Var::randn(0f32, 1.0, SHAPE, &Device::Cpu)?,
    );
    let meter = table.meter(device).start()?;
    let _step = meter.step();
    let x = layer("host", || on_host.sqr())?.to_device(device)?;
    let gradients = backward(&stack.layers[0].forward(&x)?.sum_all()?)?;
    let summary = meter.finish()?;
    table.expect(
        gradients.get(&on_host).is_some()
            && summary.training.breakdown_ms.backward > Some(0.0)
            && summary
                .layer("host")
                .is_some_and(|row| row.backward_ms.is_none())
            && warns(&summary, "whole-backward"),
        "the backward pass is timed whole, with one warning",
    );
    Ok(())
}

fn undeclared_gpu_is_reported(table: &mut Table, device: &Device) -> Result<()> {
    on_host_clock(table, device, &Device::Cpu, "other-device")
}

pub(crate) fn host_clock_is_declared(table: &mut Table, device: &Device) -> Result<()> {
    on_host_clock(table, device, device, "host-clock")
}

fn on_host_clock(table: &mut Table, device: &Device, declared: &Device, code: &str) -> Result<()> {
    let meter = table
        .meter(declared)
        .detail(Detail::Auto)
        .energy(false)
        .start()?;
    train(&meter, &mut Stack::new(2, SHAPE, device)?, 2)?;
    let summary = meter.finish()?;
    table.expect(
        summary.clock == Clock::Host && warns(&summary, code),
        format_args!("the clock is the host's, with one `{code}` warning"),
    );
    Ok(())
}

pub(crate) fn train(meter: &Meter, stack: &mut Stack, steps: usize) -> candle_core::Result<()> {
    (0..steps).try_for_each(|_| {
        let _step = meter.step();
        stack.train()
    })
}

/// Whether that is the only doubt about its figures.
fn warns(summary: &Summary, code: &str) -> bool {
    summary
        .findings
        .iter()
        .map(|finding| &finding.code)
        .filter(|code| headline(code).is_none())
        .eq([code])
}
