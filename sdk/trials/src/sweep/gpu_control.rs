//! Sets a GPU's power limit and clock for each trial, and restores them afterwards.
//!
//! The original settings are written to a journal before anything changes. A sweep keeps its
//! journal locked while it runs, so an unlocked journal was left by a sweep that was killed.

use std::fs::{self, File, TryLockError};
use std::io::{self, Write};
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::time::Duration;

use candle_meter_energy::GpuControl;
use serde::{Deserialize, Serialize};

use super::design::{Design, Ramp, Setting};
use crate::Error;

const JOURNAL_EXTENSION: &str = "journal";

/// What is needed to restore one GPU.
#[derive(Serialize, Deserialize)]
struct Journal {
    gpu: String,
    /// The original limit, if the sweep changes it.
    power_limit_mw: Option<u32>,
    /// NVML cannot tell whether clocks were locked before, so restoring them means unlocking them.
    locks_clock: bool,
}

impl Journal {
    /// Restores the power limit and the clock. It tries both, even if one fails.
    fn restore(&self, card: &GpuControl) -> Result<(), Error> {
        let set_limit = |limit_mw| card.set_power_limit_mw(limit_mw);
        let power = self.power_limit_mw.map(set_limit);
        let clock = self.locks_clock.then(|| card.lock_clock_mhz(None));
        Ok(power.into_iter().chain(clock).collect::<Result<(), _>>()?)
    }
}

/// A GPU that this sweep may change. Dropping the guard restores the GPU.
pub(super) struct GpuGuard {
    card: GpuControl,
    journal: Journal,
    /// The locked journal file, until the GPU has been restored.
    journal_file: Option<(PathBuf, File)>,
    ramp_time: Duration,
    /// The limit that is set now.
    power_limit_mw: Option<u32>,
    /// The clock that is locked now.
    clock_lock: Option<u32>,
}

impl GpuGuard {
    /// Checks the design's values against the GPU's ranges, checks the permission to set them, and
    /// writes the journal. Returns `None` for a design that does not change the hardware.
    pub(super) fn acquire(design: &Design, gpu: Option<&str>) -> Result<Option<Self>, Error> {
        let mut powers: Vec<_> = design.power_caps.iter().flatten().copied().collect();
        powers.extend(design.ramps.iter().flat_map(|ramp| ramp.0));
        let clocks: Vec<_> = design.clock_locks.iter().flatten().copied().collect();
        if powers.is_empty() && clocks.is_empty() {
            return Ok(None);
        }
        let card = GpuControl::open(nvml_library().as_deref(), gpu)?;
        let mut journal = Journal {
            gpu: card.uuid().to_owned(),
            power_limit_mw: None,
            locks_clock: !clocks.is_empty(),
        };
        if !powers.is_empty() {
            let (min_mw, max_mw) = card.power_range_mw()?.into_inner();
            require_in_range(&powers, min_mw.div_ceil(1000)..=max_mw / 1000, "W")?;
            journal.power_limit_mw = Some(card.power_limit_mw()?);
        }
        if !clocks.is_empty() {
            require_in_range(&clocks, card.clock_range_mhz()?, "MHz")?;
        }

        let (path, mut file) = create_journal(card.uuid())?;
        // Restoring the current settings changes nothing, but shows whether there is permission.
        if let Err(error) = journal.restore(&card) {
            let _ = fs::remove_file(&path);
            return Err(error);
        }
        file.write_all(&serde_json::to_vec(&journal).map_err(io::Error::from)?)?;
        file.sync_all()?;
        Ok(Some(Self {
            power_limit_mw: journal.power_limit_mw,
            clock_lock: None,
            card,
            journal,
            journal_file: Some((path, file)),
            ramp_time: design.ramp_time,
        }))
    }

    pub(super) fn uuid(&self) -> &str {
        self.card.uuid()
    }

    /// Sets the GPU as `setting` requires, `elapsed` into a trial. A ramp moves in whole watts.
    pub(super) fn apply(&mut self, setting: &Setting, elapsed: Duration) -> Result<(), Error> {
        let ramp_w = setting.ramp.map(|Ramp([from, to])| {
            let progress = elapsed.div_duration_f64(self.ramp_time).min(1.0);
            (f64::from(from) + progress * (f64::from(to) - f64::from(from))).round() as u32
        });
        let cap_mw = ramp_w.or(setting.power_cap).map(|watts| 1000 * watts);
        if let Some(limit_mw) = cap_mw.or(self.journal.power_limit_mw)
            && Some(limit_mw) != self.power_limit_mw
        {
            self.card.set_power_limit_mw(limit_mw)?;
            self.power_limit_mw = Some(limit_mw);
        }
        if setting.clock_lock != self.clock_lock {
            self.card.lock_clock_mhz(setting.clock_lock)?;
            self.clock_lock = setting.clock_lock;
        }
        Ok(())
    }

    /// Restores the GPU and deletes the journal. If restoring fails, the journal stays.
    pub(super) fn restore(&mut self) -> Result<(), Error> {
        let Some((path, _lock)) = self.journal_file.take() else {
            return Ok(());
        };
        let restored = self.journal.restore(&self.card);
        restored.map_err(|error| not_restored(&path, error))?;
        Ok(fs::remove_file(path)?)
    }
}

impl Drop for GpuGuard {
    fn drop(&mut self) {
        if let Err(error) = self.restore() {
            // The sweep is already returning another error, and this one must be seen too.
            let _ = writeln!(io::stderr(), "error: {error}");
        }
    }
}

/// Restores every GPU that a killed sweep left changed, and returns their UUIDs.
pub fn restore_gpus() -> Result<Vec<String>, Error> {
    let entries = match fs::read_dir(journal_folder()) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
        entries => entries.map_err(|error| Error::in_file(journal_folder(), error))?,
    };
    let mut restored = Vec::new();
    let paths = entries.flatten().map(|entry| entry.path());
    for path in paths.filter(|path| path.extension() == Some(JOURNAL_EXTENSION.as_ref())) {
        let file = File::open(&path).map_err(|error| Error::in_file(&path, error))?;
        match file.try_lock() {
            Err(TryLockError::WouldBlock) => continue,
            locked => locked.map_err(|error| Error::in_file(&path, error))?,
        }
        // A sweep that was killed before it wrote its journal had changed nothing.
        if file.metadata()?.len() > 0 {
            let journal: Journal =
                serde_json::from_reader(&file).map_err(|error| Error::in_file(&path, error))?;
            GpuControl::open(nvml_library().as_deref(), Some(&journal.gpu))
                .map_err(Error::from)
                .and_then(|card| journal.restore(&card))
                .map_err(|error| not_restored(&path, error))?;
            restored.push(journal.gpu);
        }
        fs::remove_file(&path)?;
    }
    Ok(restored)
}

/// The NVML library that the user has chosen, if any.
pub(super) fn nvml_library() -> Option<PathBuf> {
    path_from_env("CANDLE_METER_NVML_LIB")
}

fn journal_folder() -> PathBuf {
    let home = || std::env::home_dir().unwrap_or_else(std::env::temp_dir);
    let state = path_from_env("XDG_STATE_HOME").unwrap_or_else(|| home().join(".local/state"));
    state.join("candle-meter")
}

fn path_from_env(name: &str) -> Option<PathBuf> {
    let value = std::env::var_os(name)?;
    (!value.is_empty()).then(|| value.into())
}

/// Creates and locks an empty journal. It fails if another sweep has one for this GPU.
fn create_journal(uuid: &str) -> Result<(PathBuf, File), Error> {
    let folder = journal_folder();
    let path = folder.join(uuid).with_extension(JOURNAL_EXTENSION);
    let created = fs::create_dir_all(folder).and_then(|()| File::create_new(&path));
    let file = created.map_err(|error| match error.kind() {
        io::ErrorKind::AlreadyExists => {
            Error::InvalidSweep(format!("another sweep is changing {uuid}"))
        }
        _ => Error::in_file(&path, error),
    })?;
    file.lock()?;
    Ok((path, file))
}

fn require_in_range(values: &[u32], range: RangeInclusive<u32>, unit: &str) -> Result<(), Error> {
    let (min, max) = (range.start(), range.end());
    match values.iter().find(|value| !range.contains(value)) {
        Some(value) => Err(Error::InvalidSweep(format!(
            "{value} {unit} is outside this GPU's range, which is {min} to {max} {unit}"
        ))),
        None => Ok(()),
    }
}

fn not_restored(journal: &Path, cause: Error) -> Error {
    let (journal, cause) = (journal.into(), cause.into());
    Error::NotRestored { journal, cause }
}
