//! One trial of `tune`: it starts the program, reads its run as that grows, and kills it after enough steps.

use std::ops::ControlFlow;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use candle_meter_analysis::Summarizer;
use candle_meter_record::{
    Basis, DEFAULT_PHASE, Record, RecordSink, Run, RunReader, Secrets, find_run_files,
};

use super::candidates::Environment;
use crate::runner::TrialCommand;
use crate::statistics::mean;
use crate::{Error, Runner};

/// The meter writes its file this often.
const READ_PERIOD: Duration = Duration::from_millis(100);
/// The first trial has enough steps after the warm-up with either of these counts and times.
const ENOUGH: [(usize, f64); 2] = [(10, 800.0), (3, 10_000.0)];
/// A program may evaluate before it trains. After this long, it is taken not to train at all.
const INFERENCE_MS: f64 = 5000.0;
/// The sensors report once a second. A trial waits for them until its steps have taken this long.
const ENERGY_WAIT_MS: f64 = 2500.0;
/// Rounding errors grow with every update, so only the first losses are compared.
const COMPARED_LOSSES: usize = 10;
/// Another number of threads adds in another order, which moves a loss by less than this share.
const LOSS_TOLERANCE: f64 = 1e-3;
const REPEAT_TOLERANCE: f64 = 1e-5;

/// When a trial ends, unless the program does first.
#[derive(Clone, Copy)]
pub(super) enum Length {
    /// Once its steps are enough to time. This sets the number for all other trials.
    Enough,
    Steps(Steps),
    /// After that many steps, once their energy is known too.
    WithEnergy(Steps),
}

/// The steps that are timed, which are the same in every trial.
#[derive(Clone, Copy, Default)]
pub(super) struct Steps {
    pub(super) count: usize,
    /// False only if the program has none with a backward pass.
    are_training: bool,
}

#[derive(Clone, Default)]
pub(super) struct Measurement {
    pub(super) run: Run,
    pub(super) steps: Steps,
    /// Their mean, as a median would miss work that only some steps do.
    pub(super) step_ms: f64,
    pub(super) losses: Vec<f64>,
    pub(super) joules_per_step: Option<f64>,
    pub(super) energy_basis: Option<Basis>,
}

/// What a run's file has so far.
#[derive(Default)]
struct Reading {
    summarizer: Summarizer,
    /// The times of the steps after the warm-up: those with a backward pass, and the default phase's others.
    training_ms: Vec<f64>,
    other_ms: Vec<f64>,
    losses: Vec<f64>,
}

impl Measurement {
    pub(super) fn take(
        command: &[String],
        environment: &Environment,
        length: Length,
        runner: Runner<'_>,
    ) -> Result<Self, Error> {
        let (program, arguments) = command
            .split_first()
            .ok_or_else(|| Error::unusable_run("there is no command"))?;
        let (scratch, mut secrets) = (tempfile::tempdir()?, Secrets::of_this_process());
        secrets.add_from_command(command);
        let mut process = Command::new(program);
        process.args(arguments).envs(environment);
        let runs = scratch.path();
        let trial = TrialCommand {
            process,
            text: &command.join(" "),
            secrets: &secrets,
            runs,
            folder: None,
        };
        let mut next_read = READ_PERIOD;
        let on_poll = |elapsed: Duration| {
            let is_due = elapsed >= next_read;
            if is_due {
                // Reading takes a core from the trial, so it becomes rarer as the file grows.
                next_read = elapsed + READ_PERIOD.max(elapsed / 8);
            }
            Ok(
                match is_due && Reading::of(runs).is_ok_and(|reading| reading.is_complete(length)) {
                    true => ControlFlow::Break(()),
                    false => ControlFlow::Continue(()),
                },
            )
        };
        runner.run_trial(trial, on_poll, |runs| Reading::of(runs)?.finish(length))
    }

    pub(super) fn agrees_with(&self, other: &Self) -> bool {
        self.is_within(LOSS_TOLERANCE, other)
    }

    pub(super) fn repeats(&self, other: &Self) -> bool {
        self.is_within(REPEAT_TOLERANCE, other)
    }

    fn is_within(&self, tolerance: f64, other: &Self) -> bool {
        let is_near = |(a, b): (&f64, &f64)| (a - b).abs() <= tolerance * a.abs().max(b.abs());
        !self.losses.is_empty() && self.losses.iter().zip(&other.losses).all(is_near)
    }
}

impl Reading {
    /// Reads the lowest rank, whose steps wait for those of the others.
    fn of(runs: &Path) -> Result<Self, Error> {
        let file = find_run_files(runs)
            .ok()
            .and_then(|files| files.into_iter().next());
        let file = file.ok_or_else(|| Error::unusable_run("no run was recorded. The program must start a meter, and must not override CANDLE_METER_DIR"))?;
        let mut reading = Self::default();
        RunReader::open(&file)?.replay(&mut reading)?;
        Ok(reading)
    }

    /// The steps that a trial of this `length` times, and the times of all such steps so far.
    fn timed(&self, length: Length) -> (Steps, &[f64]) {
        let times = |are_training| {
            if are_training {
                &self.training_ms[..]
            } else {
                &self.other_ms
            }
        };
        let steps = match length {
            Length::Steps(steps) | Length::WithEnergy(steps) => steps,
            Length::Enough => {
                let are_training = !self.training_ms.is_empty();
                Steps {
                    count: times(are_training).len(),
                    are_training,
                }
            }
        };
        (steps, times(steps.are_training))
    }

    fn is_complete(&self, length: Length) -> bool {
        let (steps, times) = self.timed(length);
        let total_ms: f64 = times.iter().sum();
        let is_enough = |&(count, ms): &(usize, f64)| steps.count >= count && total_ms >= ms;
        let has_energy = || {
            total_ms >= ENERGY_WAIT_MS
                || self.summarizer.summary().training.joules_per_step.is_some()
        };
        match length {
            Length::Enough => {
                ENOUGH.iter().any(is_enough) && (steps.are_training || total_ms >= INFERENCE_MS)
            }
            Length::Steps(_) => times.len() >= steps.count,
            Length::WithEnergy(_) => times.len() >= steps.count && has_energy(),
        }
    }

    fn finish(self, length: Length) -> Result<Measurement, Error> {
        let (steps, times) = self.timed(length);
        let step_ms =
            Some(mean(times.iter().copied().take(steps.count))).filter(|ms| ms.is_normal());
        let summary = self.summarizer.summary();
        Ok(Measurement {
            run: self.summarizer.run().clone(),
            steps,
            step_ms: step_ms
                .ok_or_else(|| Error::unusable_run("it has no step after the warm-up"))?,
            losses: self.losses,
            joules_per_step: summary.training.joules_per_step,
            energy_basis: summary.energy.basis,
        })
    }
}

impl RecordSink for Reading {
    fn record(&mut self, record: &Record) {
        self.summarizer.record(record);
        let Record::Step(step) = record else {
            return;
        };
        if self.losses.len() < COMPARED_LOSSES {
            self.losses.extend(step.values.loss.map(|loss| loss.0));
        }
        let ms = (step.parts.total() - step.parts.meter_ns).as_millis();
        match (step.warmup, step.training) {
            (false, true) => self.training_ms.push(ms),
            (false, false) if *step.phase == *DEFAULT_PHASE => self.other_ms.push(ms),
            _ => {}
        }
    }
}
