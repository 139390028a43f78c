//! Sets a GPU for a trial, and puts it back.
//!
//! What to put back is on the disk before anything changes. The journal is locked for as long as its
//! sweep lives, so one that is not locked was left by a kill.

use std::fs::{self, File, TryLockError};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use candle_meter_energy::Card;
use serde::{Deserialize, Serialize};

use super::{Design, Ramp, Setting};
use crate::Error;

const ENDING: &str = "journal";

#[derive(Serialize, Deserialize)]
struct Journal {
    gpu: String,
    /// The limit as it was, if the sweep changes it.
    power_limit_mw: Option<u32>,
    /// NVML cannot tell whether clocks were locked, so they are put back by freeing them.
    locks_clock: bool,
}

/// A card that this sweep may change. Dropping it puts the card back.
pub(super) struct Hardware {
    card: Card,
    journal: Journal,
    /// Until the card has been put back.
    file: Option<(PathBuf, File)>,
    ramp_time: Duration,
    power_limit_mw: Option<u32>,
    clock_lock: Option<u32>,
}

fn variable(name: &str) -> Option<PathBuf> {
    std::env::var_os(name)
        .filter(|value| !value.is_empty())
        .map(PathBuf::from)
}

pub(super) fn library() -> Option<PathBuf> {
    variable("CANDLE_METER_NVML_LIB")
}

fn journals() -> PathBuf {
    let home = || {
        std::env::home_dir()
            .unwrap_or_else(std::env::temp_dir)
            .join(".local/state")
    };
    variable("XDG_STATE_HOME")
        .unwrap_or_else(home)
        .join("candle-meter")
}

/// Puts back every GPU that a killed sweep left changed, and returns their UUIDs.
pub fn restore() -> Result<Vec<String>, Error> {
    let entries = match fs::read_dir(journals()) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
        entries => entries.map_err(|error| Error::in_file(journals(), error))?,
    };
    let mut restored = Vec::new();
    for path in entries
        .flatten()
        .map(|entry| entry.path())
        .filter(|it| it.extension() == Some(ENDING.as_ref()))
    {
        let file = File::open(&path).map_err(|error| Error::in_file(&path, error))?;
        match file.try_lock() {
            Err(TryLockError::WouldBlock) => continue,
            locked => locked.map_err(|error| Error::in_file(&path, error))?,
        }
        // A sweep that was killed before it had written its journal had changed nothing.
        if file.metadata()?.len() > 0 {
            let journal: Journal =
                serde_json::from_reader(&file).map_err(|error| Error::in_file(&path, error))?;
            let card = Card::open(library().as_deref(), Some(&journal.gpu));
            card.map_err(Error::from)
                .and_then(|card| journal.put_back(&card))
                .map_err(|error| not_restored(&path, error))?;
            restored.push(journal.gpu);
        }
        fs::remove_file(&path)?;
    }
    Ok(restored)
}

fn not_restored(journal: &Path, cause: Error) -> Error {
    Error::NotRestored {
        journal: journal.to_owned(),
        cause: cause.into(),
    }
}

impl Journal {
    /// Tries both, whichever fails.
    fn put_back(&self, card: &Card) -> Result<(), Error> {
        let power = self
            .power_limit_mw
            .map(|limit| card.set_power_limit_mw(limit));
        let clock = self.locks_clock.then(|| card.lock_clock_mhz(None));
        Ok(power.into_iter().chain(clock).collect::<Result<(), _>>()?)
    }
}

impl Hardware {
    /// Checks every value against the card's range, and then the permission, before any trial.
    /// Returns nothing for a design that leaves the hardware alone.
    pub(super) fn take(design: &Design, gpu: Option<&str>) -> Result<Option<Self>, Error> {
        let ramps = design.ramps.iter().flat_map(|ramp| ramp.0);
        let powers: Vec<_> = design
            .power_caps
            .iter()
            .flatten()
            .copied()
            .chain(ramps)
            .collect();
        let clocks: Vec<_> = design.clock_locks.iter().flatten().copied().collect();
        if powers.is_empty() && clocks.is_empty() {
            return Ok(None);
        }
        let card = Card::open(library().as_deref(), gpu)?;
        let mut journal = Journal {
            gpu: card.uuid().to_owned(),
            power_limit_mw: None,
            locks_clock: !clocks.is_empty(),
        };
        let check = |values: &[u32], (least, most): (u32, u32), unit: &str| match values
            .iter()
            .find(|it| !(least..=most).contains(it))
        {
            Some(value) => Err(Error::Design(format!(
                "{value} {unit} is outside this GPU's range, which is {least} to {most} {unit}"
            ))),
            None => Ok(()),
        };
        if !powers.is_empty() {
            let (least, most) = card.power_range_mw()?.into_inner();
            check(&powers, (least.div_ceil(1000), most / 1000), "W")?;
            journal.power_limit_mw = Some(card.power_limit_mw()?);
        }
        if !clocks.is_empty() {
            check(&clocks, card.clock_range_mhz()?.into_inner(), "MHz")?;
        }

        let (path, mut file) = create(card.uuid())?;
        // Putting it back as it is shows whether there is permission.
        if let Err(error) = journal.put_back(&card) {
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
            file: Some((path, file)),
            ramp_time: design.ramp_time,
        }))
    }

    pub(super) fn uuid(&self) -> &str {
        self.card.uuid()
    }

    /// Makes the card as `setting` wants it, this long into a trial. A ramp moves in whole watts.
    pub(super) fn apply(&mut self, setting: &Setting, elapsed: Duration) -> Result<(), Error> {
        let on_ramp = setting.ramp.map(|Ramp([from, to])| {
            let way = elapsed.div_duration_f64(self.ramp_time).min(1.0);
            (f64::from(from) + way * (f64::from(to) - f64::from(from))).round() as u32
        });
        let limit_mw = on_ramp
            .or(setting.power_cap)
            .map(|watts| 1000 * watts)
            .or(self.journal.power_limit_mw);
        if let Some(limit) = limit_mw.filter(|_| limit_mw != self.power_limit_mw) {
            self.card.set_power_limit_mw(limit)?;
            self.power_limit_mw = limit_mw;
        }
        if setting.clock_lock != self.clock_lock {
            self.card.lock_clock_mhz(setting.clock_lock)?;
            self.clock_lock = setting.clock_lock;
        }
        Ok(())
    }

    pub(super) fn give_back(mut self) -> Result<(), Error> {
        self.put_back()
    }

    /// The journal stays if that fails.
    fn put_back(&mut self) -> Result<(), Error> {
        let Some((path, _lock)) = self.file.take() else {
            return Ok(());
        };
        self.journal
            .put_back(&self.card)
            .map_err(|error| not_restored(&path, error))?;
        Ok(fs::remove_file(path)?)
    }
}

impl Drop for Hardware {
    fn drop(&mut self) {
        if let Err(error) = self.put_back() {
            // Another error is on its way to the user, and this one must not be lost behind it.
            let _ = writeln!(io::stderr(), "error: {error}");
        }
    }
}

fn create(uuid: &str) -> Result<(PathBuf, File), Error> {
    let path = journals().join(uuid).with_extension(ENDING);
    let created = fs::create_dir_all(journals()).and_then(|()| File::create_new(&path));
    let file = created.map_err(|error| match error.kind() {
        io::ErrorKind::AlreadyExists => Error::Design(format!("another sweep is changing {uuid}")),
        _ => Error::in_file(&path, error),
    })?;
    file.lock()?;
    Ok((path, file))
}
