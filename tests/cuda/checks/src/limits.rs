//! Checks against the simulated driver's limits: its queue, its pool, and devices that are unusual.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use candle_core::{DType, Device, Module, Tensor, Var};
use candle_meter::{Benchmark, Detail, Recompute, backward};
use candle_meter_analysis::Dtype;
use candle_meter_calibrate::SweepSize;
use candle_meter_predict::{Family, PredictionRequest, Predictor, Prior, TimeModels};
use candle_meter_record::{Record, RunReader, file_name};
use candle_meter_report::StoredRun;
use candle_meter_tests::median;
use candle_meter_tests::models::{Stack, bert};
use candle_meter_tests::paired::measure;
use simulated_nvml::{Gpu, Simulator, Status, uuid};

use crate::caps::caps_are_kept;
use crate::driver::{busy_ms, read, rise, set};
use crate::operators::timings_of;
use crate::simulated::train;
use crate::sizes::Sizes;
use crate::table::Table;

const SHAPE: (usize, usize) = (4, 8);

type Check = fn(&mut Table, &Device) -> Result<()>;

pub(crate) fn run(table: &mut Table) {
    let checks: [(_, Check); 11] = [
        ("full queue", a_blocked_host_is_not_the_meters_cost),
        ("overhead", overhead_is_within_its_budget),
        ("short kernels", only_a_device_that_waits_is_launch_bound),
        ("loader", advice_keeps_copies_on_the_training_thread),
        ("warm pool", mapping_memory_is_not_timed),
        ("no pools", probes_and_recomputation_need_no_pool),
        ("reduction", a_large_block_is_compared_by_many_threads),
        ("unknown card", a_slice_is_predicted_from_its_own_attributes),
        ("other card", measuring_another_card_is_reported),
        ("8 GB", |table, _| real_checks_fit(table, 7000)),
        ("24 GB", |table, _| real_checks_fit(table, 22_000)),
    ];
    for (name, check) in checks {
        table.check(name, |table, device| {
            let outcome = check(table, device);
            device.synchronize()?;
            set("reset", 0).and(outcome)
        });
    }
}

fn detail_costs_ms(folder: &Path) -> Result<Vec<f64>> {
    let mut costs = Vec::new();
    RunReader::open(&folder.join(file_name(0)))?.replay(&mut |record: &Record| {
        if let Record::Step(step) = record {
            costs.extend(step.detail_cost_ns.map(|cost| cost.as_millis()));
        }
    })?;
    Ok(costs)
}

/// Each call that finds the queue full waits for a kernel, and a step has a dozen events.
fn a_blocked_host_is_not_the_meters_cost(table: &mut Table, device: &Device) -> Result<()> {
    const KERNEL_MS: f64 = 1.0;
    let mut stack = Stack::new(4, SHAPE, device)?;
    set("kernel_ns", (KERNEL_MS * 1e6) as u64)?;
    let meter = table.meter(device).start()?;
    let folder = meter.run_dir().context("the meter is off")?.to_owned();
    let blocked = rise("blocked_calls", || train(&meter, &mut stack, 30))?;
    meter.finish()?;
    let cost_ms = median(detail_costs_ms(&folder)?.into_iter().rev().take(9));
    table.expect(
        blocked > 500 && cost_ms < 2.0 * KERNEL_MS,
        format_args!("with {blocked} calls blocked, a step's detail is booked as {cost_ms:.2} ms"),
    );
    Ok(())
}

fn overhead_is_within_its_budget(table: &mut Table, device: &Device) -> Result<()> {
    // Enough that the first steps, which are detailed at any cost, count for little.
    const STEPS: usize = 400;
    let mut stack = Stack::new(10, SHAPE, device)?;
    let plain_ms = busy_ms(|| stack.train())?;
    let meter = table.meter(device).detail(Detail::Auto).start()?;
    let metered_ms = busy_ms(|| train(&meter, &mut stack, STEPS))? / STEPS as f64;
    let detailed = meter.finish()?.training.detailed_steps;
    let percent = 100.0 * (metered_ms / plain_ms - 1.0);
    table.expect(
        percent <= 0.5,
        format_args!(
            "GPU-bound: {percent:.2}% of {plain_ms:.1} ms, {detailed} of {STEPS} detailed"
        ),
    );

    // The host's time is noisy, so this one is shown and not judged.
    set("kernel_ns", 100)?;
    let mut stack = Stack::new(150, SHAPE, device)?;
    let meter = table.meter(device).detail(Detail::Auto).start()?;
    let overhead = measure(meter, Duration::from_secs(5), || Ok(stack.train()?))?;
    table.note(format_args!(
        "launch-bound: {:.2}% {}",
        overhead.percent(),
        overhead.describe()
    ));
    Ok(())
}

/// With no utilisation to go by, as on a MIG slice. In both, the host takes as long as the device.
fn only_a_device_that_waits_is_launch_bound(table: &mut Table, device: &Device) -> Result<()> {
    let mut stack = Stack::new(40, SHAPE, device)?;
    for (is_bound, kernel_ns) in [(false, 12_000), (true, 100)] {
        let mut gpu = Gpu::new(0, 100.0);
        gpu.failures.insert("Rates", Status::NotSupported);
        let nvml = Simulator::new([gpu])?;
        set("kernel_ns", kernel_ns)?;
        let meter = table.meter(device).nvml_lib(nvml.library()).start()?;
        train(&meter, &mut stack, 60)?;
        let found = meter.finish()?.finding("launch-bound").is_some();
        table.expect(
            found == is_bound,
            format_args!("with kernels of {kernel_ns} ns, `launch-bound` is given: {found}"),
        );
    }
    Ok(())
}

fn advice_keeps_copies_on_the_training_thread(table: &mut Table, device: &Device) -> Result<()> {
    let mut stack = Stack::new(1, SHAPE, device)?;
    let meter = table.meter(device).start()?;
    for () in meter.data((0..10).map(|_| std::thread::sleep(Duration::from_millis(30)))) {
        train(&meter, &mut stack, 1)?;
    }
    let summary = meter.finish()?;
    let finding = summary.finding("input-bound").context("no finding")?;
    table.expect(
        finding
            .message
            .contains("`to_device` on the training thread"),
        "the advice says where to copy a batch",
    );
    Ok(())
}

fn mapping_memory_is_not_timed(table: &mut Table, device: &Device) -> Result<()> {
    const ELEMENTS: usize = 1 << 28;
    // Mapping a result would take 5 ms, and filling it takes a copy's time.
    let reach = SweepSize {
        shapes: 1,
        elements: ELEMENTS,
    };
    let timings = timings_of(device, Dtype::F32, reach)?;
    let fill = timings
        .iter()
        .find(|(operator, _)| operator.family == Family::Fill);
    let fill_ms = fill.context("no fill was timed")?.1;
    table.expect(
        fill_ms < 3.0,
        format_args!("filling 1 GiB is timed as {fill_ms:.2} ms"),
    );

    device.synchronize()?;
    let mut mappings = Vec::new();
    Benchmark::new(table.meter(device))
        .warmup(1)
        .requests(5)
        .forward(|| {
            let request = || Tensor::zeros(ELEMENTS, DType::F32, device);
            mappings.push(rise("mappings", request).ok());
            Ok(())
        })?;
    table.expect(
        mappings[0] > Some(0) && mappings[1..] == [Some(0); 5] && read("release_threshold")? == 0,
        "a benchmark maps memory only as it warms up, and leaves the pool as it was",
    );
    Ok(())
}

fn probes_and_recomputation_need_no_pool(table: &mut Table, _: &Device) -> Result<()> {
    set("pools", 0)?;
    let device = &Device::new_cuda(0)?;
    let mut stack = Stack::new(3, SHAPE, device)?;
    let meter = table.meter(device).vars(&stack.variables).start()?;
    train(&meter, &mut stack, 5)?;
    let summary = meter.finish()?;
    let is_split = summary.layer("layers.1").and_then(|row| row.backward_ms) > Some(0.0);
    table.expect(
        is_split && Tensor::zeros(0, DType::F32, device).is_err(),
        "the backward pass is split by layer, though no tensor can be empty",
    );
    table.expect(recompute(table, device, 8)?, "a block is recomputed");
    Ok(())
}

/// Returns whether a block on so many elements ran again, and gave its input a gradient.
fn recompute(table: &Table, device: &Device, elements: usize) -> Result<bool> {
    let meter = table.meter(device).memory("all").start()?;
    let x = Var::zeros(elements, DType::F32, device)?;
    let block = Recompute::new("block", |x: &Tensor| x.tanh()?.sqr());
    let step = meter.step();
    let gradients = backward(&block.forward(&x)?.get(0)?)?;
    drop(step);
    let memory = meter.finish()?.memory.context("no account")?;
    Ok(gradients.get(&x).is_some() && memory.recomputed_blocks == 1)
}

/// One block of threads would take 20 ms over these.
fn a_large_block_is_compared_by_many_threads(table: &mut Table, device: &Device) -> Result<()> {
    read("take_longest_launch_us")?;
    let was_recomputed = recompute(table, device, 1 << 26)?;
    let longest_us = read("take_longest_launch_us")?;
    table.expect(
        was_recomputed && longest_us < 2000,
        format_args!("its longest kernel takes {longest_us} µs"),
    );
    Ok(())
}

fn a_slice_is_predicted_from_its_own_attributes(table: &mut Table, device: &Device) -> Result<()> {
    set("slice", 1)?;
    set("memory_mib", 9728)?;
    let mut stack = Stack::new(2, SHAPE, device)?;
    let meter = table.meter(device).vars(&stack.variables).start()?;
    let folder = meter.run_dir().context("the meter is off")?.to_owned();
    train(&meter, &mut stack, 8)?;
    meter.finish()?;
    let (run, mut predictor) = (StoredRun::open(&folder)?, Predictor::default());
    predictor.learn_run(&run)?;
    let mut time_models = TimeModels::new(&predictor, Prior::built_in());
    let prediction = PredictionRequest::default().answer(&mut time_models, None)?;
    let sms = run.first().run.device_specs.map(|specs| specs.sms);
    let available = prediction.memory.available_bytes;
    table.expect(
        sms == Some(12) && available == Some((9728 - 512) << 20),
        format_args!(
            "{}: {sms:?} multiprocessors, {available:?} bytes",
            prediction.device
        ),
    );
    Ok(())
}

fn measuring_another_card_is_reported(table: &mut Table, device: &Device) -> Result<()> {
    for card in [0, 1] {
        let summary = table.meter(device).gpus([uuid(card)]).start()?.finish()?;
        let found = summary.finding("no-gpu-energy").is_some();
        table.expect(
            found == (card == 1),
            format_args!("training on card 0 and measuring card {card} is reported: {found}"),
        );
    }
    Ok(())
}

/// The pool refuses what is over its capacity, which fails the check.
fn real_checks_fit(table: &mut Table, memory_mib: u64) -> Result<()> {
    set("kernel_ns", 100)?;
    set("memory_mib", memory_mib)?;
    let device = &Device::new_cuda(0)?;
    let sizes = Sizes::for_memory_of(device)?;
    table.note(&sizes.bert);
    caps_are_kept(table, &sizes.bert, sizes.caps)?;
    for arguments in &sizes.sweep {
        let mut trainer = bert(arguments)?;
        let batch = trainer.batches.draw()?;
        trainer.learn_from(&batch)?;
    }
    Stack::new(6, sizes.heavy, device)?.train()?;
    let largest = SweepSize {
        shapes: 1,
        ..sizes.operators
    };
    timings_of(device, Dtype::F32, largest).map(drop)
}
