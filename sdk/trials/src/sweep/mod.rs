//! Runs a command under each of many settings, and finds the one that takes the fewest joules.

mod analysis;
mod design;
pub mod formats;
mod hardware;
mod measurement;
mod remarks;
mod sample;
mod store;

use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use candle_meter_energy::{GpuChoice, SensorChoice};

pub use self::analysis::Study;
pub use self::design::{Axis, Design, Ramp, Setting};
use self::hardware::Hardware;
pub use self::hardware::restore;
use self::measurement::Measurement;
use self::store::Store;
use crate::{Error, Runner};

const VISIBLE_DEVICES: &str = "CUDA_VISIBLE_DEVICES";

/// How a design is carried out.
pub struct Sweep<'a> {
    /// What is run.
    pub design: Design,
    /// How often each setting is, if not as often as its folder says.
    pub repeats: Option<usize>,
    /// How much slower than the fastest the best setting may be, as a share.
    pub slowdown: Option<f64>,
    /// Where its trials are kept, if not in a folder of its own under `meter-sweeps`.
    pub folder: Option<PathBuf>,
    /// The UUID, as NVML spells it, of the GPU that trials train on, and that is read and set, if the machine has several.
    pub gpu: Option<String>,
    /// What runs each trial.
    pub runner: Runner<'a>,
}

/// What a sweep tells as it goes.
#[allow(missing_docs, reason = "the names say it")]
pub enum Progress<'a> {
    Began {
        folder: &'a Path,
        trials: usize,
        done: usize,
    },
    Trying(&'a Setting),
    Tried(Option<&'a Error>),
}

impl Sweep<'_> {
    /// Runs the trials that its folder does not have yet. The hardware is put back however it ends.
    pub fn run(&self, mut tell: impl FnMut(Progress<'_>)) -> Result<Study, Error> {
        let settings = self.design.settings()?;
        self.check_visible()?;
        let shown = self.design.redacted().settings()?;
        let mut hardware = Hardware::take(&self.design, self.gpu.as_deref())?;
        let store = Store::open(
            &self.design,
            self.gpu.as_deref().unwrap_or_default(),
            self.folder.as_deref(),
            self.repeats,
        )?;
        let (mut results, mut failures) =
            (vec![Vec::new(); settings.len()], vec![0; settings.len()]);
        let mut last_failure = None;
        let mut pending = Vec::new();
        for (repeat, index) in schedule(settings.len(), store.repeats.max(store.begun_repeats)) {
            let folder = store.trial(index, repeat);
            match Store::load(&folder) {
                Some(measurement) => results[index].push(measurement),
                None if repeat < store.repeats => pending.push((index, folder)),
                None => {}
            }
        }
        let done = results.iter().map(Vec::len).sum();
        tell(Progress::Began {
            folder: store.folder(),
            trials: done + pending.len(),
            done,
        });

        for (index, folder) in pending {
            tell(Progress::Trying(&shown[index]));
            match self.trial(&settings[index], &folder, hardware.as_mut()) {
                Ok(measurement) => {
                    Store::save(&folder, &measurement)?;
                    results[index].push(measurement);
                    tell(Progress::Tried(None));
                }
                Err(error @ Error::Command { .. }) => {
                    tell(Progress::Tried(Some(&error)));
                    failures[index] += 1;
                    last_failure = Some(error);
                }
                Err(error) => return Err(error),
            }
        }
        hardware.map(Hardware::give_back).transpose()?;
        if let Some(error) = last_failure.filter(|_| results.iter().all(Vec::is_empty)) {
            return Err(error);
        }
        let study = Study::new(shown, &results, failures, self.slowdown);
        store.finish(&study)?;
        Ok(study)
    }

    /// A scheduler may have given this job only some of the machine's cards.
    fn check_visible(&self) -> Result<(), Error> {
        let visible = std::env::var(VISIBLE_DEVICES).unwrap_or_default();
        let is_hidden = |uuid: &String| {
            let mut names = visible.split(',').map(str::trim);
            visible.starts_with("GPU-") && !names.any(|name| uuid.starts_with(name))
        };
        match self.gpu.as_ref().filter(|uuid| is_hidden(uuid)) {
            Some(uuid) => Err(Error::Design(format!(
                "--gpu is {uuid}, but {VISIBLE_DEVICES} allows only {visible}"
            ))),
            None => Ok(()),
        }
    }

    fn trial(
        &self,
        setting: &Setting,
        folder: &Path,
        mut hardware: Option<&mut Hardware>,
    ) -> Result<Measurement, Error> {
        Store::clear(folder)?;
        let gpu = hardware
            .as_ref()
            .map(|it| it.uuid().to_owned())
            .or(self.gpu.clone());
        let mut apply = |elapsed| {
            hardware
                .as_mut()
                .map_or(Ok(()), |it| it.apply(setting, elapsed))
        };
        apply(Duration::ZERO)?;
        let sensors = SensorChoice {
            gpus: gpu
                .clone()
                .map_or(GpuChoice::InUse, |uuid| GpuChoice::Exactly(vec![uuid])),
            nvml_library: hardware::library(),
            ..SensorChoice::default()
        };
        let rest = || measurement::rest(&sensors, self.design.idle, self.runner.interrupted);
        let before = rest()?;

        let arguments = setting.fill(&self.design.command);
        let mut command = Command::new(&arguments[0]);
        command
            .args(&arguments[1..])
            .env("CANDLE_METER_ENERGY", "on");
        command.envs(gpu.as_ref().map(|uuid| ("CANDLE_METER_GPUS", uuid)));
        let visible = std::env::var(VISIBLE_DEVICES).unwrap_or_default();
        // A slice that the user chose stays: its card's UUID would mean the card's first slice.
        if let Some(uuid) = self.gpu.as_deref().filter(|_| !visible.starts_with("MIG-")) {
            command.env(VISIBLE_DEVICES, uuid);
        }
        let mut measurement = self.runner.record(
            command,
            (&arguments.join(" "), &self.design.secrets()),
            (&folder.join("runs"), Some(folder)),
            apply,
            |runs| Measurement::read(runs, gpu.is_some()),
        )?;
        measurement.add_rests(before, rest()?);
        Ok(measurement)
    }
}

/// Each round has every setting once, in an order of its own, so that a drift favours none.
fn schedule(settings: usize, repeats: usize) -> impl Iterator<Item = (usize, usize)> {
    (0..repeats).flat_map(move |repeat| {
        let mut order: Vec<_> = (0..settings).collect();
        fastrand::Rng::with_seed(repeat as u64).shuffle(&mut order);
        order.into_iter().map(move |index| (repeat, index))
    })
}

#[cfg(test)]
mod tests;
