//! How much energy goes to the wrong layer, with and without calibration.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use candle_meter::layer;
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use simulated_nvml::{Gpu, Simulator};

use crate::{builder, judge};

/// Each kind of layer, with its watts and its microseconds in a block.
const KINDS: [(&str, f64, u64); 6] = [
    ("dense", 380.0, 1500),
    ("attention", 300.0, 800),
    ("softmax", 200.0, 500),
    ("gelu", 170.0, 400),
    ("norm", 130.0, 500),
    ("embedding", 80.0, 300),
];
const IDLE_W: f64 = 60.0;
/// A call's power is this far from its kind's at most, and the whole card drifts by as much.
const SPREAD: f64 = 0.05;
const DRIFT_PERIOD_S: f64 = 17.0;
const BLOCKS: usize = 12;
const STEPS: usize = 200;

struct Device {
    nvml: Simulator,
    random: StdRng,
    start: Instant,
}

impl Device {
    /// Runs one call of a kind, and returns its true energy.
    fn run(&mut self, (_, watts, micros): (&str, f64, u64)) -> f64 {
        let drift =
            (std::f64::consts::TAU * self.start.elapsed().as_secs_f64() / DRIFT_PERIOD_S).sin();
        let watts =
            watts * (1.0 + SPREAD * drift) * (1.0 + self.random.random_range(-SPREAD..SPREAD));
        let start = Instant::now();
        self.nvml.draw(watts);
        while start.elapsed() < Duration::from_micros(micros) {}
        self.nvml.draw(IDLE_W);
        watts * start.elapsed().as_secs_f64()
    }
}

pub(crate) fn run(scratch: &Path) -> Result<()> {
    println!(
        "To the wrong layer by time alone: {:.1}%",
        wrong_percent(scratch, &[])?
    );
    println!(
        "With only `dense` calibrated: {:.1}%",
        wrong_percent(scratch, &KINDS[..1])?
    );
    judge(
        "to the wrong layer, with every kind calibrated",
        wrong_percent(scratch, &KINDS)?,
        "%",
        5.0,
    );
    Ok(())
}

fn wrong_percent(scratch: &Path, calibrated: &[(&str, f64, u64)]) -> Result<f64> {
    let mut gpu = Gpu::new(0, IDLE_W);
    // Not a whole part of the meter's period, so that the two slip past each other.
    (gpu.sensor.period, gpu.sensor.lag) = (Duration::from_millis(101), Duration::from_millis(100));
    let (random, start) = (StdRng::seed_from_u64(1), Instant::now());
    let mut device = Device {
        nvml: Simulator::new([gpu])?,
        random,
        start,
    };
    // The least TDP, so that the host's energy does not blur the figure.
    let meter = builder(scratch, &device.nvml)
        .cpu_tdp(1)
        .powercap_dir(scratch)
        .start()?;
    for &kind in calibrated {
        meter.calibrate(kind.0, || Ok(device.run(kind)))?;
    }
    let mut truth_j = [0.0; KINDS.len()];
    for _ in 0..STEPS {
        let _step = meter.step();
        for _ in 0..BLOCKS {
            for (kind, truth_j) in KINDS.into_iter().zip(&mut truth_j) {
                *truth_j += layer(kind.0, || device.run(kind)) / STEPS as f64;
            }
        }
    }
    let steps = meter.finish()?.training;
    let mut wrong_j = 0.0;
    for ((kind, ..), truth_j) in KINDS.into_iter().zip(truth_j) {
        let rows = steps.layers.iter().filter(|row| row.kind == kind);
        let joules = rows
            .map(|row| row.energy_j)
            .sum::<Option<f64>>()
            .context("no energy")?;
        // What one layer has too much, another lacks, so each joule shows twice.
        wrong_j += (joules - truth_j).abs() / 2.0;
    }
    Ok(100.0 * wrong_j / truth_j.iter().sum::<f64>())
}
