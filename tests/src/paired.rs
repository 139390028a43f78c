//! What the meter adds to a step, measured against the same step in the same process.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use candle_meter::{Meter, Summary};
use candle_meter_record::{Nanos, Record, RunReader, file_name};
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

use crate::median;

/// The outcome of [`measure`].
pub struct Overhead {
    /// The median step without the meter.
    pub plain_s: f64,
    /// What the meter adds to the mean step.
    pub added_s: f64,
    /// The standard error of that.
    pub error_s: f64,
    /// What it adds to a step with layer detail, and to one without.
    pub added_by_kind_s: [Option<f64>; 2],
    /// The share of steps that had layer detail.
    pub detailed: f64,
    /// The metered steps' summary.
    pub summary: Summary,
}

impl Overhead {
    /// [`added_s`](Self::added_s) as a percentage of the step.
    pub fn percent(&self) -> f64 {
        100.0 * self.added_s / self.plain_s
    }

    /// The figures in a line.
    pub fn describe(&self) -> String {
        let (step_ms, error) = (self.plain_s * 1e3, 100.0 * self.error_s / self.plain_s);
        let one_in = 1.0 / self.detailed;
        let [detailed, plain] = self.added_by_kind_s.map(|seconds| {
            seconds.map_or("-".to_owned(), |seconds| {
                format!("{:+.1} µs", seconds * 1e6)
            })
        });
        format!(
            "± {error:.2}% of {step_ms:.2} ms; 1 step in {one_in:.1} detailed ({detailed}; others {plain})"
        )
    }
}

/// Runs `step` in pairs, metered and not, in random order, for about `time`.
///
/// A mean of the differences would be all noise, and their median would miss the rare detailed
/// steps. So this takes the median for each kind of step, and weights them by how often they came.
pub fn measure(
    meter: Meter,
    time: Duration,
    mut step: impl FnMut() -> Result<()>,
) -> Result<Overhead> {
    let (mut plain, mut added) = (Vec::new(), Vec::new());
    let mut order = StdRng::seed_from_u64(0);
    let start = Instant::now();
    while start.elapsed() < time || added.len() < 12 {
        let (with, without) = if order.random() {
            let with = metered(&meter, &mut step)?;
            (with, unmetered(&meter, &mut step)?)
        } else {
            let without = unmetered(&meter, &mut step)?;
            (metered(&meter, &mut step)?, without)
        };
        plain.push(without);
        added.push(with - without);
    }
    let file = meter
        .run_dir()
        .context("the meter is off")?
        .join(file_name(0));
    let summary = meter.finish()?;
    let (mut detail, mut sampled_steps, mut sampling_s) = (Vec::new(), Vec::new(), 0.0);
    RunReader::open(&file)?.replay(&mut |record: &Record| {
        match record {
            Record::Health(health) => {
                sampled_steps.push(health.step);
                sampling_s += health.cost_ns.as_secs();
            }
            // Its calls may have been folded, but only a detailed step sets up probes.
            Record::Step(step) => {
                let is_sampled = sampled_steps.last() == Some(&step.index);
                detail.push(
                    step.parts.meter_ns > Nanos::ZERO && !(is_sampled && step.calls.is_empty()),
                );
            }
            _ => {}
        }
    })?;
    ensure!(detail.len() == added.len(), "steps were dropped");

    // Samples of norms are too rare for a median, so they count by the time that they took.
    let (mut added_s, mut variance) = (sampling_s / added.len() as f64, 0.0);
    let mut added_by_kind_s = [None; 2];
    for (kind, added_to_kind) in [true, false].into_iter().zip(&mut added_by_kind_s) {
        let pairs = added
            .iter()
            .zip(&detail)
            .filter(|(_, detailed)| **detailed == kind);
        let differences: Vec<_> = pairs.map(|(difference, _)| *difference).collect();
        if differences.is_empty() {
            continue;
        }
        let share = differences.len() as f64 / added.len() as f64;
        let middle = median(differences.iter().copied());
        let deviation = median(
            differences
                .iter()
                .map(|difference| (difference - middle).abs()),
        );
        added_s += share * middle;
        *added_to_kind = Some(middle);

        // For normal noise, a median's standard error is 1.86 such deviations over the root of n.
        variance += (share * 1.86 * deviation).powi(2) / differences.len() as f64;
    }
    Ok(Overhead {
        plain_s: median(plain),
        added_s,
        error_s: variance.sqrt(),
        added_by_kind_s,
        detailed: summary.training.detailed_steps as f64 / added.len() as f64,
        summary,
    })
}

/// Without this, candle counts the cores for each matrix product. That makes a small model's step
/// ten times as long, and the meter's share of it ten times as small.
///
/// # Safety
///
/// No other thread may be running.
pub unsafe fn pin_thread_count() {
    let threads = candle_core::utils::get_num_threads().to_string();
    // SAFETY: the caller has no other thread that could read the environment.
    unsafe { std::env::set_var("RAYON_NUM_THREADS", threads) };
}

/// Seconds that `work` takes.
pub fn timed<E>(work: impl FnOnce() -> Result<(), E>) -> Result<f64, E> {
    let start = Instant::now();
    work()?;
    Ok(start.elapsed().as_secs_f64())
}

fn metered(meter: &Meter, step: impl FnOnce() -> Result<()>) -> Result<f64> {
    timed(|| {
        let _step = meter.step();
        step()
    })
}

/// Layers are not recorded while data loads, and a phase's time earns `auto` no detail outside it.
fn unmetered(meter: &Meter, step: impl FnOnce() -> Result<()>) -> Result<f64> {
    let _phase = meter.phase("unmetered");
    meter.data(std::iter::once_with(|| timed(step))).sum()
}
