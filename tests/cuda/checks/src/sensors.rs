//! What a real card's sensors do, and the meter against them. These only read.

use std::fmt::Write;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread::{scope, sleep};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use candle_core::{Device, Module};
use candle_meter::Summary;
use candle_meter::summary::Component;
use candle_meter_tests::median;
use candle_meter_tests::models::Stack;
use nvml_wrapper::enum_wrappers::device::{Clock, TemperatureSensor};
use nvml_wrapper::enums::device::SampleValue;
use nvml_wrapper::structs::device::FieldId;
use nvml_wrapper::sys_exports::field_id::NVML_FI_DEV_POWER_INSTANT;
use nvml_wrapper::{Device as Card, Nvml};

use crate::table::Table;

const POLLS_MS: [u64; 4] = [1, 10, 100, 1000];

/// A steady load, and how long each measurement of it takes.
struct Load {
    stack: Stack,
    device: Device,
    time: Duration,
}

/// Seconds, the counter's joules, and the watts.
type Sample = [f64; 3];

pub(crate) fn run(table: &mut Table, rehearse: bool) {
    table.check("nvml", |table, device| {
        let (shape, millis) = if rehearse {
            ((4, 8), 300)
        } else {
            ((8192, 4096), 5000)
        };
        let load = Load {
            stack: Stack::new(2, shape, device)?,
            device: device.clone(),
            time: Duration::from_millis(millis),
        };
        let found = table.meter(device).start()?.finish()?;
        let uuid = gpu(&found)?.gpu.as_ref().and_then(|gpu| gpu.uuid.clone());
        let nvml = Nvml::init()?;
        let card = nvml.device_by_uuid(uuid.context("no UUID")?)?;
        table.note(format_args!(
            "{}, driver {}",
            card.name()?,
            nvml.sys_driver_version().unwrap_or_default()
        ));

        load.during(|| {
            latencies(table, &card);
            POLLS_MS
                .into_iter()
                .try_for_each(|poll_ms| counter_against_power(table, &card, poll_ms, load.time))
        })?;
        meter_against_counter(table, &card, &load)?;
        calibration(table, &load)
    });
}

fn gpu(summary: &Summary) -> Result<&Component> {
    let gpu = summary
        .energy
        .components
        .iter()
        .find(|part| part.gpu.is_some());
    gpu.with_context(|| format!("no GPU was read: {:?}", summary.findings))
}

impl Load {
    fn once(&self) -> Result<()> {
        self.stack.loss()?;
        Ok(self.device.synchronize()?)
    }

    fn during<T: Send>(&self, watch: impl FnOnce() -> Result<T> + Send) -> Result<T> {
        let is_done = AtomicBool::new(false);
        scope(|scope| {
            let watcher = scope.spawn(|| {
                // The power takes a moment to level off.
                sleep(self.time / 3);
                let outcome = watch();
                is_done.store(true, Relaxed);
                outcome
            });
            while !is_done.load(Relaxed) && !watcher.is_finished() {
                self.once()?;
            }
            watcher.join().map_err(|_| anyhow!("it panicked"))?
        })
    }
}

fn count_j(card: &Card<'_>) -> Result<f64> {
    Ok(card.total_energy_consumption()? as f64 / 1e3)
}

fn instant_w(card: &Card<'_>) -> Result<f64> {
    let mut fields = card.field_values_for(&[FieldId(NVML_FI_DEV_POWER_INSTANT)])?;
    match fields.pop().context("no field")??.value? {
        SampleValue::U32(milliwatts) => Ok(f64::from(milliwatts) / 1e3),
        other => Err(anyhow!("instant power is {other:?}")),
    }
}

fn latencies(table: &Table, card: &Card<'_>) {
    let calls: [(&str, &dyn Fn() -> bool); 10] = [
        ("energy", &|| count_j(card).is_ok()),
        ("instant power", &|| instant_w(card).is_ok()),
        ("mean power", &|| card.power_usage().is_ok()),
        ("power limit", &|| card.enforced_power_limit().is_ok()),
        ("utilisation", &|| card.utilization_rates().is_ok()),
        ("memory", &|| card.memory_info().is_ok()),
        ("temperature", &|| {
            card.temperature(TemperatureSensor::Gpu).is_ok()
        }),
        ("clock", &|| card.clock_info(Clock::SM).is_ok()),
        ("throttling", &|| card.current_throttle_reasons().is_ok()),
        ("processes", &|| {
            card.running_compute_processes_count().is_ok()
        }),
    ];
    for (name, call) in calls {
        let micros = |_| {
            let start = Instant::now();
            call().then(|| start.elapsed().as_secs_f64() * 1e6)
        };
        match (0..21).map(micros).collect::<Option<Vec<_>>>() {
            Some(micros) => table.note(format_args!("{name} takes {:.0} µs", median(micros))),
            None => table.note(format_args!("{name} is not available")),
        }
    }
}

/// There the counter includes the processor, and the power does not.
fn is_on_a_module(card: &Card<'_>) -> bool {
    let name = card.name().unwrap_or_default();
    ["GH200", "GB200", "GB300"]
        .iter()
        .any(|module| name.contains(module))
}

fn counter_against_power(
    table: &mut Table,
    card: &Card<'_>,
    poll_ms: u64,
    time: Duration,
) -> Result<()> {
    let (start, mut samples) = (Instant::now(), Vec::<Sample>::new());
    while samples.len() < 2 || start.elapsed() < time {
        sleep(Duration::from_millis(if samples.is_empty() {
            0
        } else {
            poll_ms
        }));
        samples.push([
            start.elapsed().as_secs_f64(),
            count_j(card)?,
            instant_w(card)?,
        ]);
    }
    let mut raw = "seconds,counter_j,instant_w\n".to_owned();
    for [seconds, count_j, watts] in &samples {
        writeln!(raw, "{seconds:.6},{count_j},{watts}")?;
    }
    table.save(&format!("nvml-every-{poll_ms}ms.csv"), &raw)?;

    let pairs = || samples.windows(2).map(|pair| (pair[0], pair[1]));
    let counted_j: f64 = pairs().map(|(a, b)| b[1] - a[1]).sum();
    let integrated_j: f64 = pairs().map(|(a, b)| b[2] * (b[0] - a[0])).sum();
    let what = format!("read every {poll_ms} ms, the counter against {integrated_j:.0} J of power");
    match poll_ms {
        1000 if !is_on_a_module(card) => {
            table.expect_close(&what, 10.0, &[(Some(counted_j), integrated_j)])
        }
        _ => table.note(format_args!(
            "{what}: {:+.1}%",
            100.0 * (counted_j / integrated_j - 1.0)
        )),
    }
    if poll_ms == 1 {
        for (name, figure) in [("counter", 1), ("power", 2)] {
            let changes: Vec<_> = pairs()
                .filter(|(a, b)| a[figure] != b[figure])
                .map(|(_, b)| b[0])
                .collect();
            let period_ms = median(changes.windows(2).map(|pair| (pair[1] - pair[0]) * 1e3));
            match period_ms.is_nan() {
                true => table.note(format_args!("the {name} did not move")),
                false => table.note(format_args!("the {name} moves every {period_ms:.0} ms")),
            }
        }
    }
    Ok(())
}

fn meter_against_counter(table: &mut Table, card: &Card<'_>, load: &Load) -> Result<()> {
    let (before_j, start) = (count_j(card)?, Instant::now());
    let meter = table.meter(&load.device).start()?;
    let start_ms = start.elapsed().as_secs_f64() * 1e3;
    while start.elapsed() < 2 * load.time {
        let _step = meter.step();
        load.once()?;
    }
    let counted_j = count_j(card)? - before_j;
    let summary = meter.finish()?;
    let gpu = gpu(&summary)?;
    let what = format!("the meter, against the counter's {counted_j:.0} J");
    match is_on_a_module(card) {
        true => table.note(format_args!(
            "{what} for the whole module: {:?} J",
            gpu.joules
        )),
        false => table.expect_close(&what, 3.0, &[(gpu.joules, counted_j)]),
    }
    table.expect(
        start_ms < 50.0,
        format_args!(
            "it started in {start_ms:.1} ms, and read {:.1}% of the run",
            100.0 * gpu.coverage
        ),
    );
    let sampler = summary.energy.sampler_cpu_percent.context("no cost")?;
    table.expect(
        sampler < 0.2,
        format_args!("its sampler took {sampler:.3}% of a core"),
    );
    table.note(format_args!("{:?}", gpu.gpu));
    Ok(())
}

fn calibration(table: &mut Table, load: &Load) -> Result<()> {
    let meter = table
        .meter(&load.device)
        .idle_baseline(Duration::from_secs(2))
        .start()?;
    let Stack { layers, input, .. } = &load.stack;
    let wait = |_| load.device.synchronize();
    meter.calibrate("dense", || layers[0].forward(input).and_then(wait))?;
    meter.calibrate("tanh", || input.tanh().and_then(wait))?;
    let energy = meter.finish()?.energy;
    let is_above_idle = |watts: &f64| energy.idle_w.is_some_and(|idle_w| *watts > idle_w);
    table.expect(
        energy
            .calibrated_w
            .values()
            .filter(|watts| is_above_idle(watts))
            .count()
            == 2,
        format_args!(
            "idle at {:.0?} W, and calibrated at {:.0?}",
            energy.idle_w, energy.calibrated_w
        ),
    );
    Ok(())
}
