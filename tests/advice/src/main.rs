//! Measures the meter's advice against a stopwatch. Each measurement is a new process, as the
//! allocator's and the threads' settings are read at its start.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::process::Command;
use std::time::{Duration, Instant};

use advice_benchmark::{Case, Changes, Layers, cases};
use anyhow::{Context, Result, ensure};
use candle_meter::summary::Advice;
use candle_meter::{Meter, Summary};
use clap::{Args, Parser};

const WARMUP_STEPS: usize = 3;
const MIN_STEPS: usize = 5;
/// A promise above this percentage must be kept to within a third.
const LARGE_PROMISE: f64 = 10.0;

const KEEP_MEMORY: [(&str, &str); 2] = [
    ("MALLOC_MMAP_THRESHOLD_", "33554432"),
    ("MALLOC_TRIM_THRESHOLD_", "1099511627776"),
];

#[derive(Parser)]
enum Action {
    /// Train one case, and print the meter's report
    Train(Training),
    /// Follow each item of advice alone, and then all together
    Measure(Measuring),
}

#[derive(Args)]
struct Training {
    case: String,
    /// The codes of the advice to follow in the model's code
    changes: Vec<String>,
    /// How long to train
    #[arg(long, default_value_t = 3.0)]
    seconds: f64,
    /// Print the stopwatch's median and the summary as JSON
    #[arg(long)]
    json: bool,
}

#[derive(Args)]
struct Measuring {
    /// [default: all]
    cases: Vec<String>,
    #[arg(long, default_value_t = 5)]
    rounds: usize,
    /// This program, built with `-C target-cpu=native`
    #[arg(long)]
    native: Option<PathBuf>,
    /// This program, built with MKL
    #[arg(long)]
    mkl: Option<PathBuf>,
}

fn main() -> Result<()> {
    match Action::parse() {
        Action::Train(training) => training.run(),
        Action::Measure(measuring) => measuring.run(),
    }
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

impl Training {
    fn run(self) -> Result<()> {
        let case = cases()
            .into_iter()
            .find(|case| case.name == self.case)
            .context("there is no such case")?;
        let layers = Layers::new(self.changes.into_iter().collect());
        let (training, evaluation) = case.build(&layers)?;
        let mut update = layers.optimizer()?;
        let meter = Meter::builder(case.name)
            .vars(&layers.variables)
            .quiet(self.json)
            .start()?;
        let (mut times, start) = (Vec::new(), Instant::now());
        while times.len() < WARMUP_STEPS + MIN_STEPS
            || start.elapsed() < Duration::from_secs_f64(self.seconds)
        {
            let (began, step) = (Instant::now(), meter.step());
            let loss = training()?;
            update(&loss)?;
            step.loss(loss.to_scalar::<f32>()?);
            drop((loss, step));
            if let Some(evaluation) = &evaluation {
                let _phase = meter.phase("evaluation");
                let _step = meter.step();
                evaluation()?;
            }
            times.push(began.elapsed().as_secs_f64() * 1e3);
        }
        let summary = meter.finish()?;
        if self.json {
            println!(
                "{}",
                serde_json::to_string(&(median(times.split_off(WARMUP_STEPS)), summary))?
            );
        }
        Ok(())
    }
}

impl Measuring {
    fn run(self) -> Result<()> {
        let chosen =
            |case: &Case| self.cases.is_empty() || self.cases.iter().any(|name| name == case.name);
        let (mut speedups, mut promises) = (Vec::new(), Vec::new());
        for case in cases().into_iter().filter(chosen) {
            let (_, summary) = self.trial(&case, &[], 2.0)?;
            let (mut items, skipped): (Vec<_>, Vec<_>) = summary
                .advice
                .iter()
                .partition(|advice| self.program(&[advice]).is_some());
            // With an evaluation the stopwatch times both, and only this item promises a share of both.
            items.retain(|advice| !case.evaluates || advice.code == "evaluation-graph");
            let mut sides: Vec<_> = items.iter().map(|&advice| vec![advice]).collect();
            sides.push(items.clone());
            let (before_ms, mut ratios) = self.ratios(&case, &sides)?;
            let speedup = 1.0 / ratios.remove(items.len());
            println!(
                "{}: {before_ms:.2} ms, and {speedup:.2} times as fast with all advice",
                case.name
            );
            speedups.extend(case.is_common.then_some(speedup));
            for (advice, ratio) in items.iter().zip(ratios) {
                let (promised, saved) = (
                    advice.saving_percent.unwrap_or(f64::NAN),
                    100.0 * (1.0 - ratio),
                );
                let is_kept = (promised > LARGE_PROMISE)
                    .then_some((saved - promised).abs() <= promised / 3.0);
                let mark = if is_kept == Some(false) {
                    "  MISSED"
                } else {
                    ""
                };
                println!(
                    "  {:18} promised {promised:4.1}%, saved {saved:5.1}%{mark}",
                    advice.code
                );
                promises.extend(is_kept);
            }
            for advice in skipped {
                println!("  {:18} SKIPPED: it needs another build", advice.code);
            }
        }
        let mean = (speedups.iter().map(|speedup| speedup.ln()).sum::<f64>()
            / speedups.len() as f64)
            .exp();
        if !speedups.is_empty() {
            println!(
                "Geometric mean of {} common models: {mean:.2}",
                speedups.len()
            );
        }
        let kept = promises.iter().filter(|&&is_kept| is_kept).count();
        println!(
            "Promises over {LARGE_PROMISE}% that are kept within a third: {kept} of {}",
            promises.len()
        );
        Ok(())
    }

    /// The plain step's time, and each side's as a share of it. A plain trial runs before and after each
    /// other one, as the machine's speed drifts.
    fn ratios(&self, case: &Case, sides: &[Vec<&Advice>]) -> Result<(f64, Vec<f64>)> {
        let time = |advice: &[&Advice]| self.trial(case, advice, 0.3).map(|(ms, _)| ms);
        let (mut plain, mut ratios) = (vec![time(&[])?], vec![Vec::new(); sides.len()]);
        for _ in 0..self.rounds {
            for (own, side) in ratios.iter_mut().zip(sides) {
                let (before, changed, after) = (plain[plain.len() - 1], time(side)?, time(&[])?);
                own.push(changed / (before * after).sqrt());
                plain.push(after);
            }
        }
        Ok((median(plain), ratios.into_iter().map(median).collect()))
    }

    /// The build that follows this advice, if there is one.
    fn program(&self, advice: &[&Advice]) -> Option<PathBuf> {
        let has = |code: &str| advice.iter().any(|advice| advice.code == code);
        match (has("mkl"), has("target-cpu")) {
            (true, _) => self.mkl.clone(),
            (_, true) => self.native.clone(),
            _ => std::env::current_exe().ok(),
        }
    }

    fn trial(&self, case: &Case, advice: &[&Advice], seconds: f64) -> Result<(f64, Summary)> {
        let runs = tempfile::tempdir()?;
        let threads = case
            .threads
            .map(|threads| ("RAYON_NUM_THREADS".to_owned(), threads.to_string()));
        let allocator = KEEP_MEMORY
            .into_iter()
            .filter(|_| case.keeps_memory)
            .map(|(name, value)| (name.to_owned(), value.to_owned()));
        let environment: BTreeMap<_, _> = allocator
            .chain(threads)
            .chain(advice.iter().flat_map(|advice| advice.environment.clone()))
            .collect();
        let output = Command::new(self.program(advice).context("there is no such build")?)
            .args([
                "train",
                "--json",
                "--seconds",
                &seconds.to_string(),
                case.name,
            ])
            .args(
                advice
                    .iter()
                    .map(|advice| advice.code.clone())
                    .collect::<Changes>(),
            )
            .envs(environment)
            .env("CANDLE_METER_DIR", runs.path())
            .current_dir(runs.path())
            .output()?;
        ensure!(
            output.status.success(),
            "{}",
            String::from_utf8_lossy(&output.stderr)
        );
        Ok(serde_json::from_slice(&output.stdout)?)
    }
}
