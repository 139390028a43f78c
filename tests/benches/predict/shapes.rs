//! Predicts larger steps and other models from one short run, and compares with a stopwatch on real ones.

use std::hint::black_box;
use std::path::Path;
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use candle_meter_analysis::{Dtype, allocator_variables};
use candle_meter_predict::Predictor;
use candle_meter_record::{Host, RAYON_THREADS};
use candle_meter_report::StoredRun;
use candle_meter_tests::prediction_errors::Errors;
use candle_meter_tests::small_models::{self, Model, grown, predict};
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

/// The shapes take turns, as the machine's speed drifts. Each round's small run makes a prediction, and the
/// truth is the mean over the rounds.
const ROUNDS: usize = 3;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Setting {
    /// candle's threads and glibc's allocator as they come.
    Default,
    /// One thread, and a heap that keeps its memory.
    Advised,
    /// The defaults, beside a thread that goes through memory for about half of the time.
    Busy,
}

/// What the runs of one model gave.
#[derive(Default)]
struct Measured {
    /// One for each run of its own shape.
    predictors: Vec<Predictor>,
    /// The step of each of those runs, and their mean.
    runs_ms: Vec<f64>,
    own_ms: f64,
    grown_ms: [f64; 2],
}

pub(crate) fn measure(scratch: &Path, setting: Setting) -> Result<()> {
    let (models, is_done) = (
        small_models::all(),
        AtomicBool::new(setting != Setting::Busy),
    );
    let all = std::thread::scope(|scope| {
        scope.spawn(|| keep_busy(&is_done));
        let all = run_all(scratch, &models, setting);
        is_done.store(true, Ordering::Relaxed);
        all
    })?;
    println!("{setting:?}: each error in percent");

    let (mut larger, mut other) = (Errors::default(), Errors::default());
    for (model, own) in models.iter().zip(&all) {
        print!("  {:8} {:6.1} ms", model.name, own.own_ms);
        for (index, shape) in grown(model.shape).enumerate() {
            print!("  {shape:?}");
            for predictor in &own.predictors {
                print!(
                    " {:+.0}",
                    larger.add(predict(predictor, None, shape)?, own.grown_ms[index])
                );
            }
        }
        for (source, theirs) in models
            .iter()
            .zip(&all)
            .filter(|(source, _)| source.name != model.name)
        {
            if model.description.is_some() {
                let mut sum = 0.0;
                for predictor in &theirs.predictors {
                    sum += other.add(
                        predict(predictor, model.description, model.shape)?,
                        own.own_ms,
                    );
                }
                print!("  {} {:+.0}", source.name, sum / ROUNDS as f64);
            }
        }
        println!();
    }
    let error = |own: &Measured, ms: f64| {
        let of_others = (ROUNDS as f64 * own.own_ms - ms) / (ROUNDS - 1) as f64;
        100.0 * (ms / of_others - 1.0).abs()
    };
    let noise: f64 = all
        .iter()
        .flat_map(|own| own.runs_ms.iter().map(|&ms| error(own, ms)))
        .sum();
    println!(
        "one run against the others of the same shape: {:.1}%",
        noise / (ROUNDS * all.len()) as f64
    );
    larger.judge("at 4 times the batch or sequence", 8.0);
    other.judge("from a run of another model", 12.0);
    if setting == Setting::Default {
        calibrated(&models, &all)?;
    }
    Ok(())
}

/// With no run at all.
fn calibrated(models: &[Model], all: &[Measured]) -> Result<()> {
    let (mut predictor, mut errors) = (Predictor::default(), Errors::default());
    predictor.host = Some(Host::here(candle_meter_calibrate::threads()));
    predictor.learn_calibration(&candle_meter_calibrate::sweep_cpu(Dtype::F32)?);
    for (model, own) in models
        .iter()
        .zip(all)
        .filter(|(model, _)| model.description.is_some())
    {
        let predicted = predict(&predictor, model.description, model.shape)?;
        print!("  {} {:+.0}", model.name, errors.add(predicted, own.own_ms));
    }
    println!();
    println!("all models from the calibration alone: {errors}");
    Ok(())
}

fn run_all(scratch: &Path, models: &[Model], setting: Setting) -> Result<Vec<Measured>> {
    let mut all: Vec<_> = models.iter().map(|_| Measured::default()).collect();
    for _ in 0..ROUNDS {
        for (model, own) in models.iter().zip(&mut all) {
            let mut predictor = Predictor::default();
            let ms = run(model, model.shape, setting)?;
            own.runs_ms.push(ms);
            own.own_ms += ms / ROUNDS as f64;
            predictor.learn_run(&StoredRun::open(scratch)?)?;
            own.predictors.push(predictor);
            for (index, shape) in grown(model.shape).enumerate() {
                own.grown_ms[index] += run(model, shape, setting)? / ROUNDS as f64;
            }
        }
    }
    Ok(all)
}

fn run(model: &Model, shape: [usize; 2], setting: Setting) -> Result<f64> {
    let mut command = Command::new(std::env::current_exe()?);
    command
        .args(["train", model.name])
        .args(shape.map(|size| size.to_string()));
    if setting == Setting::Advised {
        command
            .env(RAYON_THREADS, "1")
            .envs(allocator_variables(false, false));
    }
    let output = command.output()?;
    ensure!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );
    Ok(str::from_utf8(&output.stdout)?.trim().parse()?)
}

fn keep_busy(is_done: &AtomicBool) {
    let (mut random, mut memory) = (StdRng::seed_from_u64(0), vec![0_u8; 16 << 20]);
    let mut span = || Duration::from_millis(random.random_range(10..200));
    while !is_done.load(Ordering::Relaxed) {
        let end = Instant::now() + span();
        while Instant::now() < end {
            black_box(&mut memory).fill(1);
        }
        std::thread::sleep(span());
    }
}
