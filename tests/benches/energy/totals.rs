//! A run's total against the truth: on invented loads, and on recordings of real sensors.

use std::path::Path;
use std::thread::{scope, sleep};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use simulated_nvml::{Gpu, Simulator, Status};

use crate::{builder, gpu_joules, judge};

/// Each case runs this often at once, starting at different points of the sensor's period.
const REPEATS: u32 = 8;
const PATHS: [(&str, bool); 2] = [("counter", true), ("no counter", false)];

/// Seconds, and the watts from then on. The last entry is the end.
type Trace = [(f64, f64)];

pub(crate) fn run(scratch: &Path) -> Result<()> {
    let mut random = StdRng::seed_from_u64(1);
    let mut load = vec![(0.0, 250.0)];
    while let Some(&(time @ ..20.0, _)) = load.last() {
        load.push((
            time + random.random_range(0.005..0.4),
            random.random_range(80.0..380.0),
        ));
    }
    for (name, has_counter) in PATHS {
        let sensor = |gpu: &mut Gpu| gpu.sensor.lag = Duration::from_millis(50);
        let totals = totals(scratch, &load, has_counter, sensor)?;
        judge(
            &format!("20 s of random load, {name}: worst error"),
            worst(&totals),
            "%",
            0.5,
        );
    }
    Ok(())
}

/// Plays back a folder with `smi.csv` and `meter_1ms.csv`, laid out as `docs/figures.md` says.
pub(crate) fn replay(scratch: &Path, folder: &Path) -> Result<()> {
    let meter = read(&folder.join("meter_1ms.csv"), "power_w")?;
    let mut sensor = read(&folder.join("smi.csv"), "power_draw_instant_w")?;
    let (first, last) = meter
        .first()
        .zip(meter.last())
        .context("the meter's file is empty")?;
    sensor.retain(|(time, _)| (first.0..=last.0).contains(time));
    let (first, last) = sensor
        .first()
        .zip(sensor.last())
        .context("the two do not overlap")?;
    let meter: Vec<_> = meter
        .iter()
        .copied()
        .filter(|(time, _)| (first.0..=last.0).contains(time))
        .collect();
    let meter_j: f64 = meter
        .windows(2)
        .map(|pair| pair[0].1 * (pair[1].0 - pair[0].0))
        .sum();

    let name = folder.file_name().unwrap_or_default().display();
    for (path, has_counter) in PATHS {
        // The recording has the real sensor's period and lag in it already.
        let totals = totals(scratch, &sensor, has_counter, |gpu| {
            gpu.sensor.period = Duration::ZERO
        })?;
        judge(
            &format!("{name}, {path}: worst error from its integral"),
            worst(&totals),
            "%",
            1.0,
        );
        let mean_j = totals.iter().map(|(joules, _)| joules).sum::<f64>() / totals.len() as f64;
        println!(
            "  {mean_j:.0} J, and {:+.1}% from the external meter",
            100.0 * (mean_j / meter_j - 1.0)
        );
    }
    Ok(())
}

fn read(file: &Path, column: &str) -> Result<Vec<(f64, f64)>> {
    let mut reader = csv::Reader::from_path(file).with_context(|| file.display().to_string())?;
    let column = reader
        .headers()?
        .iter()
        .position(|name| name == column)
        .context("a column is missing")?;
    let row = |row: csv::Result<csv::StringRecord>| {
        let row = row?;
        Ok((row[0].parse::<f64>()? / 1e3, row[column].parse()?))
    };
    reader.into_records().map(row).collect()
}

/// The meter's total and the true one, of each repeat.
fn totals(
    scratch: &Path,
    trace: &Trace,
    has_counter: bool,
    sensor: fn(&mut Gpu),
) -> Result<Vec<(f64, f64)>> {
    let (&(zero, first_w), &(end, _)) = trace.first().zip(trace.last()).context("no load")?;
    let once = |repeat: u32| {
        let mut gpu = Gpu::new(0, first_w);
        sensor(&mut gpu);
        if !has_counter {
            gpu.failures
                .insert("EnergyConsumption", Status::NotSupported);
        }
        let nvml = Simulator::new([gpu])?;
        let origin = Instant::now() + Duration::from_millis(300);
        let at = |seconds: f64| origin + Duration::from_secs_f64(seconds - zero);
        nvml.with(0, |gpu| {
            trace
                .iter()
                .for_each(|&(time, watts)| gpu.draw_from(at(time), watts))
        });

        sleep(origin + Duration::from_millis(100) * repeat / REPEATS - Instant::now());
        let (start, meter) = (Instant::now(), builder(scratch, &nvml).start()?);
        sleep(at(end) - Instant::now());
        let truth_j = nvml.with(0, |gpu| gpu.joules_between(start, Instant::now()));
        Ok((gpu_joules(&meter.finish()?)?, truth_j))
    };
    scope(|scope| {
        let runs: Vec<_> = (0..REPEATS)
            .map(|repeat| scope.spawn(move || once(repeat)))
            .collect();
        runs.into_iter()
            .map(|run| run.join().map_err(|_| anyhow!("it panicked"))?)
            .collect()
    })
}

fn worst(totals: &[(f64, f64)]) -> f64 {
    let errors = totals
        .iter()
        .map(|(joules, truth_j)| 100.0 * (joules / truth_j - 1.0));
    errors
        .max_by(|a, b| a.abs().total_cmp(&b.abs()))
        .unwrap_or(f64::NAN)
}
