//! Energy on the simulated CUDA driver, beside the simulated NVML.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use candle_core::{Device, Module};
use candle_meter::Summary;
use candle_meter_tests::models::{Dense, Stack};
use simulated_nvml::{Gpu, Simulator, uuid};

use crate::driver::set;
use crate::table::Table;

pub(crate) fn run(table: &mut Table) {
    table.check("card order", cards_are_matched_by_uuid);
    table.check("device lag", energy_goes_to_when_the_device_worked);
    table.check("launch-bound", a_slow_host_is_found_out);
}

/// The host spends longer on each layer than the device does, unless the device has a head start.
fn a_slow_host_is_found_out(table: &mut Table, device: &Device) -> Result<()> {
    let stack = Stack::new(4, (4, 8), device)?;
    for (is_bound, extra_ms) in [(true, 0), (false, 300)] {
        let mut gpu = Gpu::new(0, 100.0);
        gpu.utilization_percent = 25;
        let nvml = Simulator::new([gpu])?;
        let meter = table.meter(device).nvml_lib(nvml.library()).start()?;
        for _ in 0..20 {
            let _step = meter.step();
            let slowly = |x, layer: &Dense| {
                std::thread::sleep(Duration::from_millis(20));
                layer.forward(&x)
            };
            let output = stack.layers.iter().try_fold(stack.input.clone(), slowly)?;
            set("occupy_ms", extra_ms)?;
            candle_meter::backward(&output)?;
        }
        let found = meter.finish()?.finding("launch-bound").is_some();
        table.expect(
            found == is_bound,
            format_args!("with {extra_ms} ms more on the device, it is found: {found}"),
        );
    }
    Ok(())
}

fn billed(summary: &Summary) -> Vec<String> {
    let gpus = summary
        .energy
        .components
        .iter()
        .filter_map(|part| part.gpu.as_ref());
    gpus.filter_map(|gpu| gpu.uuid.clone()).collect()
}

/// The system's library here lists the two cards the other way round.
fn cards_are_matched_by_uuid(table: &mut Table, _: &Device) -> Result<()> {
    for ordinal in [0, 1] {
        let summary = table
            .meter(&Device::new_cuda(ordinal.into())?)
            .start()?
            .finish()?;
        let billed = billed(&summary);
        table.expect(
            billed == [uuid(ordinal)],
            format_args!("cuda:{ordinal} is billed for {billed:?}"),
        );
    }

    let mut second = Gpu::new(2, 100.0);
    second.processes.push(std::process::id());
    let nvml = Simulator::new([second, Gpu::new(1, 100.0), Gpu::new(0, 100.0)])?;
    let meter = table
        .meter(&Device::new_cuda(0)?)
        .nvml_lib(nvml.library())
        .start()?;
    let billed = billed(&meter.finish()?);
    table.expect(
        billed == [uuid(0), uuid(2)],
        format_args!(
            "a process on two cards of three is billed for {}",
            billed.len()
        ),
    );
    Ok(())
}

/// The host is through both phases at once, long before the device begins the second.
fn energy_goes_to_when_the_device_worked(table: &mut Table, device: &Device) -> Result<()> {
    const PHASES: [(&str, f64); 2] = [("light", 100.0), ("heavy", 300.0)];
    const MILLIS: u64 = 2000;
    let mut gpu = Gpu::new(0, 100.0);
    gpu.sensor.period = Duration::ZERO;
    let nvml = Simulator::new([gpu])?;
    device.synchronize()?;
    let meter = table
        .meter(device)
        .nvml_lib(nvml.library())
        .sample_period(Duration::from_millis(10))
        .start()?;
    while meter.progress().energy_j.is_none() {
        std::thread::sleep(Duration::from_millis(10));
    }
    let mut begins = Instant::now();
    for (name, watts) in PHASES {
        let (_phase, _step) = (meter.phase(name), meter.step());
        set("occupy_ms", MILLIS)?;
        nvml.with(0, |gpu| gpu.draw_from(begins, watts));
        begins += Duration::from_millis(MILLIS);
    }
    let summary = meter.finish()?;
    for (name, watts) in PHASES {
        let phase = summary.phase(name).context("no phase")?;
        let (joules, truth_j) = (
            phase.usage.component_energy_j.get("gpu0"),
            watts * MILLIS as f64 / 1e3,
        );
        table.expect_close(
            &format!("the {name} phase"),
            5.0,
            &[(joules.copied(), truth_j)],
        );
        let with_the_host = phase.usage.energy_j.context("no energy")?;
        table.expect_close(
            "its step",
            5.0,
            &[(phase.steps.joules_per_step, with_the_host)],
        );
    }
    Ok(())
}

/// Without the meter's `cuda` feature only NVML can tell which card the process is on.
pub(crate) fn card_is_found_without_its_uuid(table: &mut Table, device: &Device) -> Result<()> {
    let mut ours = Gpu::new(0, 100.0);
    ours.processes.push(std::process::id());
    for (machine, gpus, expected) in [
        ("its only card", vec![Gpu::new(0, 100.0)], vec![uuid(0)]),
        (
            "the card that lists the process",
            vec![Gpu::new(1, 100.0), ours],
            vec![uuid(0)],
        ),
        (
            "no guess among two",
            vec![Gpu::new(1, 100.0), Gpu::new(0, 100.0)],
            vec![],
        ),
    ] {
        let nvml = Simulator::new(gpus)?;
        let summary = table
            .meter(device)
            .nvml_lib(nvml.library())
            .start()?
            .finish()?;
        let is_warned = summary
            .findings
            .iter()
            .any(|finding| finding.code == "no-gpu-energy");
        table.expect(
            billed(&summary) == expected && is_warned == expected.is_empty(),
            machine,
        );
    }
    Ok(())
}
