//! A sweep's folder: its design, a folder for each trial, and at the end its results.

use std::fs::{self, File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use candle_meter_record::files;
use serde::{Deserialize, Serialize};

use super::{Design, Measurement, Study, formats};
use crate::Error;
use crate::file::read_text;
use crate::runner::LOCK;

const FORMAT_VERSION: u32 = 1;
const DEFAULT_ROOT: &str = "meter-sweeps";
const DEFAULT_REPEATS: usize = 3;
const DESIGN: &str = "design.json";
const MEASUREMENT: &str = "measurement.json";
/// Written last, so it marks a sweep that has ended.
const RESULTS: &str = "results.json";
/// A process that was killed may take this long to give back a GPU's memory.
const DYING: Duration = Duration::from_secs(10);
const POLL: Duration = Duration::from_millis(20);

#[derive(PartialEq, Serialize, Deserialize)]
struct Stored {
    format_version: u32,
    design: Design,
    #[serde(default)]
    repeats: Option<usize>,
    /// Absent where the design has nothing hidden.
    #[serde(default)]
    hidden_digest: Option<u16>,
    /// The chosen GPU's UUID, or empty. Absent where that was not recorded.
    #[serde(default)]
    gpu: Option<String>,
}

#[derive(Deserialize)]
struct Version {
    format_version: u32,
}

pub(super) struct Store {
    folder: PathBuf,
    /// How often each setting is to be run.
    pub(super) repeats: usize,
    /// The most repeats that any setting has begun.
    pub(super) begun_repeats: usize,
    _lock: File,
}

impl Store {
    /// With no folder given, that of an unfinished sweep of this design, or else a new one.
    pub(super) fn open(
        design: &Design,
        gpu: &str,
        folder: Option<&Path>,
        repeats: Option<usize>,
    ) -> Result<Self, Error> {
        let (hidden_digest, design) = (design.hidden_digest(), design.redacted());
        let ours = |folder: &Path| {
            read::<Stored>(&folder.join(DESIGN)).filter(|stored| {
                let digest = stored
                    .hidden_digest
                    .unwrap_or_else(|| stored.design.hidden_digest());
                let is_on_the_gpu = stored.gpu.as_ref().is_none_or(|stored| stored == gpu);
                stored.design.redacted() == design && digest == hidden_digest && is_on_the_gpu
            })
        };
        let mut numbered = (1..).map(|number| Path::new(DEFAULT_ROOT).join(format!("{number:03}")));
        let unfinished = entries(DEFAULT_ROOT.as_ref())
            .filter(|folder| ours(folder).is_some() && !folder.join(RESULTS).exists());
        let folder = folder
            .map(PathBuf::from)
            .or_else(|| unfinished.max())
            .or_else(|| numbered.find(|folder| !folder.exists()))
            .unwrap_or_default();
        let failed = |error: io::Error| Error::in_file(&folder, error);
        let lock = || {
            let file = File::open(folder.join(DESIGN)).map_err(failed)?;
            match file.try_lock() {
                Err(TryLockError::WouldBlock) => {
                    Err(Error::in_file(&folder, "this sweep is running already"))
                }
                _ => Ok(file),
            }
        };

        fs::create_dir_all(&folder).map_err(failed)?;
        let old = ours(&folder);
        let earlier_lock = match old {
            Some(_) => Some(lock()?),
            None => refuse_unless_empty(&folder).map(|()| None)?,
        };
        let number = |trial: PathBuf| trial.to_str()?.rsplit_once("-trial-")?.1.parse().ok();
        let begun_repeats: Option<usize> = entries(&folder).filter_map(number).max();
        let least = if folder.join(RESULTS).exists() {
            1
        } else {
            DEFAULT_REPEATS
        };
        let repeats = (repeats.or(old.as_ref().and_then(|old| old.repeats)))
            .unwrap_or(begun_repeats.map_or(DEFAULT_REPEATS, |begun| begun.max(least)));
        let new = Stored {
            format_version: FORMAT_VERSION,
            design,
            repeats: Some(repeats),
            hidden_digest: Some(hidden_digest),
            gpu: Some(gpu.to_owned()),
        };
        let _lock = match earlier_lock {
            Some(lock) if old.as_ref() == Some(&new) => lock,
            _ => write_json(&folder.join(DESIGN), &new).and_then(|()| lock())?,
        };
        entries(&folder).try_for_each(|trial| wait_for_end(&trial))?;
        Ok(Self {
            folder: std::path::absolute(&folder).map_err(failed)?,
            repeats,
            begun_repeats: begun_repeats.unwrap_or(0),
            _lock,
        })
    }

    pub(super) fn folder(&self) -> &Path {
        &self.folder
    }

    /// By number, as a value may be any text.
    pub(super) fn trial(&self, setting: usize, repeat: usize) -> PathBuf {
        self.folder
            .join(format!("setting-{}-trial-{}", setting + 1, repeat + 1))
    }

    pub(super) fn load(trial: &Path) -> Option<Measurement> {
        read(&trial.join(MEASUREMENT))
    }

    pub(super) fn save(trial: &Path, measurement: &Measurement) -> Result<(), Error> {
        write_json(&trial.join(MEASUREMENT), measurement)
    }

    /// Removes what a trial that failed or was interrupted has left.
    pub(super) fn clear(trial: &Path) -> Result<(), Error> {
        let cleared = if trial.exists() {
            fs::remove_dir_all(trial)
        } else {
            Ok(())
        };
        cleared
            .and_then(|()| fs::create_dir(trial))
            .map_err(|error| Error::in_file(trial, error))
    }

    pub(super) fn finish(&self, study: &Study) -> Result<(), Error> {
        write(&self.folder.join("results.txt"), &study.to_string())?;
        write(&self.folder.join("results.csv"), &formats::csv(study)?)?;
        write(&self.folder.join("results.html"), &formats::html(study))?;
        write_json(&self.folder.join(RESULTS), &formats::json(study))
    }
}

fn entries(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.map(|entry| entry.path())
}

fn refuse_unless_empty(folder: &Path) -> Result<(), Error> {
    let is_a_draft = |path: PathBuf| path.to_string_lossy().ends_with(files::DRAFT_ENDING);
    let problem = match read(&folder.join(DESIGN)) {
        _ if entries(folder).all(is_a_draft) => return Ok(()),
        Some(Version { format_version }) if format_version > FORMAT_VERSION => {
            format!("it has format version {format_version}, which needs a newer candle-meter")
        }
        _ => "it holds another sweep, one on another GPU, or other files: give --dir a new folder"
            .to_owned(),
    };
    Err(Error::in_file(folder, problem))
}

/// What is left of a killed sweep's trial would draw power during the next.
fn wait_for_end(trial: &Path) -> Result<(), Error> {
    let (Ok(lock), start) = (File::open(trial.join(LOCK)), Instant::now()) else {
        return Ok(());
    };
    while let Err(TryLockError::WouldBlock) = lock.try_lock() {
        if start.elapsed() > DYING {
            let problem = "a process that this trial started is still running, and would spoil the \
                           others: end it first";
            return Err(Error::in_file(trial, problem));
        }
        std::thread::sleep(POLL);
    }
    Ok(())
}

fn read<T: for<'a> Deserialize<'a>>(path: &Path) -> Option<T> {
    serde_json::from_str(&read_text(path).ok()?).ok()
}

fn write_json(path: &Path, value: &impl Serialize) -> Result<(), Error> {
    write(
        path,
        &serde_json::to_string_pretty(value).map_err(io::Error::from)?,
    )
}

fn write(path: &Path, text: &str) -> Result<(), Error> {
    files::replace(path, |output| output.write_all(text.as_bytes()))
        .map_err(|error| Error::in_file(path, error))
}
