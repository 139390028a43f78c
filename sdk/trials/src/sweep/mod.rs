//! Sweeps: run a command under many settings, and find the one that is best at an [`Objective`].
//!
//! [`Sweep::run`] expands a `design` into settings. For each trial it sets the GPU (`gpu_control`),
//! takes a `measurement` and saves it in the `store`. It then compares the settings (`results`),
//! and `text` and [`formats`] print the comparison.

mod design;
mod estimate;
mod fields;
pub mod formats;
mod gpu_control;
mod measurement;
mod objective;
mod results;
mod store;
mod tables;
mod text;
mod training;

use std::ops::ControlFlow;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use candle_meter_energy::{Driver, GpuChoice, SensorChoice};

pub use self::design::{Axis, Design, Ramp, Setting};
use self::gpu_control::GpuGuard;
pub use self::gpu_control::restore_gpus;
use self::measurement::{Measurement, measure_idle};
pub use self::objective::Objective;
pub use self::results::SweepResults;
use self::store::Store;
use self::training::Training;
use crate::runner::TrialCommand;
use crate::{Error, Runner};

/// The folder of runs in a trial's folder.
const RUNS: &str = "runs";
const VISIBLE_DEVICES: &str = "CUDA_VISIBLE_DEVICES";

/// A design, and the options for running it.
pub struct Sweep<'a> {
    /// The command and what is varied.
    pub design: Design,
    /// The number of trials of each setting. The default is that of the resumed sweep, or 3.
    pub repeats: Option<usize>,
    /// The default is energy, or the loss if the settings differ in their learning rate.
    pub objective: Option<Objective>,
    /// How much slower than the fastest setting the best may be, as a fraction.
    pub max_slowdown: Option<f64>,
    /// Where to keep the trials and results. The default is a folder under `meter-sweeps`.
    pub folder: Option<PathBuf>,
    /// The NVML UUID of the GPU to train on, measure and set, if the machine has several.
    pub gpu: Option<String>,
    /// Runs each trial.
    pub runner: Runner<'a>,
}

/// The events that a sweep reports while it runs.
pub enum Progress<'a> {
    /// The sweep has opened its folder.
    Started {
        /// Where the trials and results are kept.
        folder: &'a Path,
        /// The total number of trials.
        trials: usize,
        /// How many of them the folder already has.
        done: usize,
    },
    /// A trial of this setting is starting.
    TrialStarted(&'a Setting),
    /// That trial has ended, with its error if it failed.
    TrialEnded(Option<&'a Error>),
}

impl Sweep<'_> {
    /// Runs the trials that the folder does not have yet. The GPU is restored however this ends.
    pub fn run(&self, mut report: impl FnMut(Progress<'_>)) -> Result<SweepResults, Error> {
        let settings = self.design.settings()?;
        self.require_visible_gpu()?;
        let redacted = self.design.redacted().settings()?;
        let (gpu, folder) = (self.gpu.as_deref(), self.folder.as_deref());
        let mut guard = GpuGuard::acquire(&self.design, gpu)?;
        let store = Store::open(&self.design, gpu.unwrap_or_default(), folder, self.repeats)?;

        let mut measurements = vec![Vec::new(); settings.len()];
        let mut pending = Vec::new();
        for (repeat, index) in schedule(settings.len(), store.repeats.max(store.started_repeats)) {
            let folder = store.trial_folder(index, repeat);
            match store::load_measurement(&folder) {
                Some(measurement) => {
                    measurements[index].push(self.with_training(measurement, &folder))
                }
                None if repeat < store.repeats => pending.push((index, folder)),
                None => {}
            }
        }
        let done = measurements.iter().map(Vec::len).sum();
        report(Progress::Started {
            folder: &store.folder,
            trials: done + pending.len(),
            done,
        });

        let (mut failures, mut last_failure) = (vec![0; settings.len()], None);
        for (index, folder) in pending {
            report(Progress::TrialStarted(&redacted[index]));
            let outcome = self.run_trial(&settings[index], &folder, guard.as_mut());
            match outcome.or_else(|error| failed_training(error, &folder)) {
                Ok(measurement) => {
                    store::save_measurement(&folder, &measurement)?;
                    let measurement = self.with_training(measurement, &folder);
                    let is_healthy = measurement.training.failure.is_none();
                    measurements[index].push(measurement);
                    report(Progress::TrialEnded(None));
                    // A misspelt name must not cost the whole sweep.
                    if is_healthy {
                        self.objective(&measurements)?;
                    }
                }
                Err(error @ Error::Command { .. }) => {
                    report(Progress::TrialEnded(Some(&error)));
                    failures[index] += 1;
                    last_failure = Some(error);
                }
                Err(error) => return Err(error),
            }
        }
        guard.map_or(Ok(()), |mut guard| guard.restore())?;
        if let Some(error) = last_failure.filter(|_| measurements.iter().all(Vec::is_empty)) {
            return Err(error);
        }
        let objective = self.objective(&measurements)?;
        let results = SweepResults::new(
            redacted,
            &measurements,
            failures,
            objective,
            self.max_slowdown,
        );
        store.save_results(&results)?;
        Ok(results)
    }

    fn with_training(&self, measurement: Measurement, folder: &Path) -> Measurement {
        let target_loss = self.objective.as_ref().and_then(Objective::target_loss);
        Measurement {
            training: Training::read(&folder.join(RUNS), target_loss),
            ..measurement
        }
    }

    /// The one that was asked for, if any.
    fn objective(&self, measurements: &[Vec<Measurement>]) -> Result<Option<Objective>, Error> {
        let trials = measurements.iter().flatten().map(|trial| &trial.training);
        self.objective
            .as_ref()
            .map(|objective| objective.resolve(trials))
            .transpose()
    }

    /// Fails if the chosen GPU is not among those that a scheduler has given this job.
    fn require_visible_gpu(&self) -> Result<(), Error> {
        let visible = std::env::var(VISIBLE_DEVICES).unwrap_or_default();
        let Some(uuid) = &self.gpu else {
            return Ok(());
        };
        if visible.is_empty() || visible.starts_with("MIG-") {
            return Ok(());
        }
        // CUDA's order is NVML's unless the GPUs differ in speed.
        let uuids = Driver::find(gpu_control::nvml_library().as_deref())?.uuids;
        let is_chosen = |entry: &str| match entry.parse::<usize>() {
            Ok(index) => uuids.get(index) == Some(uuid),
            Err(_) => !entry.is_empty() && uuid.starts_with(entry),
        };
        if visible.split(',').map(str::trim).any(is_chosen) {
            return Ok(());
        }
        Err(Error::InvalidSweep(format!(
            "--gpu is {uuid}, but {VISIBLE_DEVICES} allows only {visible}. If you may use that \
             GPU, set the variable to its UUID"
        )))
    }

    fn run_trial(
        &self,
        setting: &Setting,
        folder: &Path,
        mut guard: Option<&mut GpuGuard>,
    ) -> Result<Measurement, Error> {
        store::reset_trial_folder(folder)?;
        let guarded_gpu = guard.as_ref().map(|guard| guard.uuid().to_owned());
        let gpu = guarded_gpu.or(self.gpu.clone());
        let mut set_gpu = |elapsed| match &mut guard {
            Some(guard) => guard.apply(setting, elapsed),
            None => Ok(()),
        };
        set_gpu(Duration::ZERO)?;
        let sensors = SensorChoice {
            gpus: match gpu.clone() {
                Some(uuid) => GpuChoice::Exactly(vec![uuid]),
                None => GpuChoice::InUse,
            },
            nvml_library: gpu_control::nvml_library(),
            ..SensorChoice::default()
        };
        let idle = || measure_idle(&sensors, self.design.idle, self.runner.interrupted);
        let idle_before = idle()?;

        let words = setting.substitute(&self.design.command);
        let mut process = Command::new(&words[0]);
        process.args(&words[1..]).env("CANDLE_METER_ENERGY", "on");
        process.envs(gpu.as_ref().map(|uuid| ("CANDLE_METER_GPUS", uuid)));
        let visible = std::env::var(VISIBLE_DEVICES).unwrap_or_default();
        // Keep a MIG slice that the user chose: its GPU's UUID would select the first slice.
        if let Some(uuid) = self.gpu.as_deref().filter(|_| !visible.starts_with("MIG-")) {
            process.env(VISIBLE_DEVICES, uuid);
        }
        let trial = TrialCommand {
            process,
            text: &words.join(" "),
            secrets: &self.design.secrets(),
            runs: &folder.join(RUNS),
            folder: Some(folder),
        };
        let read = |runs: &Path| Measurement::read(runs, gpu.is_some());
        let on_poll = |elapsed| set_gpu(elapsed).map(ControlFlow::Continue);
        let mut measurement = self.runner.run_trial(trial, on_poll, read)?;
        measurement.add_idle(idle_before, idle()?);
        Ok(measurement)
    }
}

/// A program may exit with an error when its training fails. That is the trial's result, which a retry must not replace.
fn failed_training(error: Error, folder: &Path) -> Result<Measurement, Error> {
    let runs = folder.join(RUNS);
    match matches!(error, Error::Command { .. }) && Training::read(&runs, None).failure.is_some() {
        true => Ok(Measurement::read(&runs, false).unwrap_or_default()),
        false => Err(error),
    }
}

/// The order of the trials, as `(repeat, setting)`. Each round runs every setting once, shuffled
/// anew, so that drift favours none.
fn schedule(settings: usize, repeats: usize) -> impl Iterator<Item = (usize, usize)> {
    (0..repeats).flat_map(move |repeat| {
        let mut order: Vec<_> = (0..settings).collect();
        fastrand::Rng::with_seed(repeat as u64).shuffle(&mut order);
        order.into_iter().map(move |index| (repeat, index))
    })
}

#[cfg(test)]
mod tests;
