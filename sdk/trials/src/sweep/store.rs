//! A sweep's folder, which holds its design, a folder for each trial, and finally its results. An
//! interrupted sweep resumes from it.

use std::fs::{self, File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use candle_meter_record::files;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::design::Design;
use super::formats;
use super::measurement::Measurement;
use super::results::SweepResults;
use crate::Error;
use crate::runner::LOCK;
use crate::text_file::read_text;

const FORMAT_VERSION: u32 = 1;
const DEFAULT_ROOT: &str = "meter-sweeps";
const DEFAULT_REPEATS: usize = 3;
const DESIGN: &str = "design.json";
const MEASUREMENT: &str = "measurement.json";
/// This file is written last, so it marks a finished sweep.
const RESULTS: &str = "results.json";
/// How long a killed process may take to release a GPU's memory and exit.
const EXIT_TIMEOUT: Duration = Duration::from_secs(10);
const POLL: Duration = Duration::from_millis(20);

/// The contents of `design.json`. Older files lack the optional fields.
#[derive(PartialEq, Serialize, Deserialize)]
struct DesignFile {
    format_version: u32,
    design: Design,
    repeats: Option<usize>,
    /// See [`Design::hidden_digest`].
    hidden_digest: Option<u16>,
    /// The chosen GPU's UUID. It is empty if none was chosen.
    gpu: Option<String>,
}

/// The part of `design.json` that every format version has.
#[derive(Deserialize)]
struct Version {
    format_version: u32,
}

/// A sweep's folder, locked against other sweeps.
pub(super) struct Store {
    pub(super) folder: PathBuf,
    /// How many trials each setting should have.
    pub(super) repeats: usize,
    /// The most trials that any setting has started so far.
    pub(super) started_repeats: usize,
    _lock: File,
}

impl Store {
    /// Opens `folder`. By default, that is the last unfinished sweep of this design, or a new
    /// folder.
    pub(super) fn open(
        design: &Design,
        gpu: &str,
        folder: Option<&Path>,
        repeats: Option<usize>,
    ) -> Result<Self, Error> {
        let (hidden_digest, design) = (design.hidden_digest(), design.redacted());
        let read_if_same_sweep = |folder: &Path| {
            let stored: DesignFile = read_json(&folder.join(DESIGN))?;
            let compute_digest = || stored.design.hidden_digest();
            let is_same = stored.design.redacted() == design
                && stored.hidden_digest.unwrap_or_else(compute_digest) == hidden_digest
                && stored.gpu.as_ref().is_none_or(|stored| stored == gpu);
            is_same.then_some(stored)
        };
        let is_finished = |folder: &Path| folder.join(RESULTS).exists();
        let unfinished = entries(DEFAULT_ROOT.as_ref())
            .filter(|folder| read_if_same_sweep(folder).is_some() && !is_finished(folder));
        let mut numbered = (1..).map(|number| Path::new(DEFAULT_ROOT).join(format!("{number:03}")));
        let folder = folder
            .map(PathBuf::from)
            .or_else(|| unfinished.max())
            .or_else(|| numbered.find(|folder| !folder.exists()))
            .unwrap_or_default();

        fs::create_dir_all(&folder).map_err(|error| Error::in_file(&folder, error))?;
        let old = read_if_same_sweep(&folder);
        let old_lock = match old {
            Some(_) => Some(lock_design(&folder)?),
            None => require_empty(&folder).map(|()| None)?,
        };
        let trial_number = |trial: PathBuf| trial.to_str()?.rsplit_once("-trial-")?.1.parse().ok();
        let started_repeats: Option<usize> = entries(&folder).filter_map(trial_number).max();
        // An older file has no repeats, so they are inferred from its trials.
        let inferred_repeats = match started_repeats {
            Some(started) if is_finished(&folder) => started.max(1),
            started => started.unwrap_or(0).max(DEFAULT_REPEATS),
        };
        let stored_repeats = old.as_ref().and_then(|old| old.repeats);
        let repeats = repeats.or(stored_repeats).unwrap_or(inferred_repeats);
        let new = DesignFile {
            format_version: FORMAT_VERSION,
            design,
            repeats: Some(repeats),
            hidden_digest: Some(hidden_digest),
            gpu: Some(gpu.to_owned()),
        };
        // Writing replaces the file, so the new one must be locked again.
        let _lock = match old_lock {
            Some(lock) if old.as_ref() == Some(&new) => lock,
            _ => write_json(&folder.join(DESIGN), &new).and_then(|()| lock_design(&folder))?,
        };
        entries(&folder).try_for_each(|trial| wait_for_exit(&trial))?;
        Ok(Self {
            folder: std::path::absolute(&folder).map_err(|error| Error::in_file(&folder, error))?,
            repeats,
            started_repeats: started_repeats.unwrap_or(0),
            _lock,
        })
    }

    /// The folder of one trial. It is named by numbers, because a setting's values may be any text.
    pub(super) fn trial_folder(&self, setting: usize, repeat: usize) -> PathBuf {
        let name = format!("setting-{}-trial-{}", setting + 1, repeat + 1);
        self.folder.join(name)
    }

    /// Writes the results in every format.
    pub(super) fn save_results(&self, results: &SweepResults) -> Result<(), Error> {
        write(&self.folder.join("results.txt"), &results.to_string())?;
        write(&self.folder.join("results.csv"), &formats::csv(results))?;
        write(&self.folder.join("results.html"), &formats::html(results))?;
        write_json(&self.folder.join(RESULTS), &formats::json(results))
    }
}

pub(super) fn load_measurement(trial: &Path) -> Option<Measurement> {
    read_json(&trial.join(MEASUREMENT))
}

pub(super) fn save_measurement(trial: &Path, measurement: &Measurement) -> Result<(), Error> {
    write_json(&trial.join(MEASUREMENT), measurement)
}

/// Makes a trial's folder empty, removing what a failed or interrupted attempt left there.
pub(super) fn reset_trial_folder(trial: &Path) -> Result<(), Error> {
    if trial.exists() {
        fs::remove_dir_all(trial).map_err(|error| Error::in_file(trial, error))?;
    }
    fs::create_dir(trial).map_err(|error| Error::in_file(trial, error))
}

fn entries(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.map(|entry| entry.path())
}

fn lock_design(folder: &Path) -> Result<File, Error> {
    let file = File::open(folder.join(DESIGN)).map_err(|error| Error::in_file(folder, error))?;
    if let Err(TryLockError::WouldBlock) = file.try_lock() {
        return Err(Error::in_file(folder, "this sweep is already running"));
    }
    Ok(file)
}

/// Fails if the folder has anything but the partial files of an interrupted write.
fn require_empty(folder: &Path) -> Result<(), Error> {
    let is_partial = |path: PathBuf| path.to_string_lossy().ends_with(files::TEMP_SUFFIX);
    match read_json(&folder.join(DESIGN)) {
        _ if entries(folder).all(is_partial) => Ok(()),
        Some(Version { format_version }) if format_version > FORMAT_VERSION => {
            Err(Error::NewerFormat(folder.into(), format_version))
        }
        _ => Err(Error::in_file(
            folder,
            "it holds another sweep or other files, or this sweep on another GPU: give --dir a new folder",
        )),
    }
}

/// Waits for the processes of a killed sweep's trial to exit. They would draw power during the
/// next.
fn wait_for_exit(trial: &Path) -> Result<(), Error> {
    let (Ok(lock), start) = (File::open(trial.join(LOCK)), Instant::now()) else {
        return Ok(());
    };
    while let Err(TryLockError::WouldBlock) = lock.try_lock() {
        if start.elapsed() > EXIT_TIMEOUT {
            let problem = "a process that this trial started is still running, and would distort \
                           the other trials: stop it first";
            return Err(Error::in_file(trial, problem));
        }
        std::thread::sleep(POLL);
    }
    Ok(())
}

fn read_json<T: DeserializeOwned>(path: &Path) -> Option<T> {
    serde_json::from_str(&read_text(path).ok()?).ok()
}

fn write_json(path: &Path, value: &impl Serialize) -> Result<(), Error> {
    let json = serde_json::to_string_pretty(value).map_err(io::Error::from)?;
    write(path, &json)
}

fn write(path: &Path, text: &str) -> Result<(), Error> {
    files::replace(path, |output| output.write_all(text.as_bytes()))
        .map_err(|error| Error::in_file(path, error))
}
