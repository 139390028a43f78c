//! Start-up, memory, and the sampler's processor time.

use std::path::Path;
use std::process::Command;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use candle_meter_tests::{median, resident_mib};
use cpu_time::ProcessTime;
use simulated_nvml::{Gpu, Simulator};

use crate::{builder, judge};

pub(crate) const START_ONCE: &str = "start-once";
const STARTS: usize = 9;

pub(crate) fn run(scratch: &Path) -> Result<()> {
    let start = |_| {
        let output = Command::new(std::env::current_exe()?)
            .arg(START_ONCE)
            .output()?;
        Ok(serde_json::from_slice(&output.stdout)?)
    };
    let starts: Vec<[f64; 3]> = (0..STARTS).map(start).collect::<Result<_>>()?;
    let typical = |figure: usize| median(starts.iter().map(|start| start[figure]));
    judge("start(), in a fresh process", typical(0), "ms", 50.0);
    judge(
        "processor time of all threads until the first window",
        typical(1),
        "ms",
        50.0,
    );
    judge("resident memory added", typical(2), "MiB", 5.0);

    let nvml = Simulator::new([Gpu::new(0, 250.0)])?;
    let meter = builder(scratch, &nvml).start()?;
    let (start, cpu) = (Instant::now(), ProcessTime::now());
    sleep(Duration::from_secs(30));
    let all_percent = 100.0 * cpu.elapsed().as_secs_f64() / start.elapsed().as_secs_f64();
    let sampler_percent = meter
        .finish()?
        .energy
        .sampler_cpu_percent
        .context("no cost")?;
    judge("the sampler, of a core", sampler_percent, "%", 0.2);
    println!("With the thread that writes the run file: {all_percent:.3}%");
    Ok(())
}

/// Prints the milliseconds in `start`, those on any processor, and the MiB added.
pub(crate) fn start_once(scratch: &Path) -> Result<()> {
    let nvml = Simulator::new([Gpu::new(0, 250.0)])?;
    let (mib, cpu, start) = (resident_mib()?, ProcessTime::now(), Instant::now());
    let meter = builder(scratch, &nvml)
        .region("azure:francecentral")
        .start()?;
    let start_ms = start.elapsed().as_secs_f64() * 1e3;
    while meter.progress().energy_j.is_none() {
        sleep(Duration::from_millis(200));
    }
    println!(
        "{:?}",
        [
            start_ms,
            cpu.elapsed().as_secs_f64() * 1e3,
            resident_mib()? - mib
        ]
    );
    Ok(())
}
