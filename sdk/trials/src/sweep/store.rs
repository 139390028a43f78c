//! A sweep's folder: its design, a folder for each trial, and at the end its results.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::{Design, Measurement, Study, formats};
use crate::Error;
use crate::file::read_text;

const FORMAT_VERSION: u32 = 1;
const DEFAULT_ROOT: &str = "meter-sweeps";
const DESIGN: &str = "design.json";
const MEASUREMENT: &str = "measurement.json";
/// Written last, so it marks a sweep that has ended.
const RESULTS: &str = "results.json";

#[derive(PartialEq, Serialize, Deserialize)]
struct Stored {
    format_version: u32,
    design: Design,
}

#[derive(Deserialize)]
struct Version {
    format_version: u32,
}

pub(super) struct Store {
    folder: PathBuf,
    _lock: File,
}

impl Store {
    /// With no folder given, that of an unfinished sweep of this design, or else a new one.
    pub(super) fn open(design: &Design, folder: Option<&Path>) -> Result<Self, Error> {
        let ours = Stored {
            format_version: FORMAT_VERSION,
            design: design.clone(),
        };
        let has_ours = |folder: &Path| read::<Stored>(&folder.join(DESIGN)).as_ref() == Some(&ours);
        let mut numbered = (1..).map(|number| Path::new(DEFAULT_ROOT).join(format!("{number:03}")));
        let earlier = fs::read_dir(DEFAULT_ROOT)
            .into_iter()
            .flatten()
            .flatten()
            .map(|entry| entry.path());
        let unfinished = earlier.filter(|it| has_ours(it) && !it.join(RESULTS).exists());
        let folder = folder
            .map(PathBuf::from)
            .or_else(|| unfinished.max())
            .or_else(|| numbered.find(|it| !it.exists()))
            .unwrap_or_default();
        let failed = |error: io::Error| Error::in_file(&folder, error);

        fs::create_dir_all(&folder).map_err(failed)?;
        if fs::read_dir(&folder).map_err(failed)?.next().is_none() {
            write(&folder.join(DESIGN), &ours)?;
        } else if let Some(Version { format_version }) = read(&folder.join(DESIGN))
            && format_version > FORMAT_VERSION
        {
            let problem =
                format!("it has format version {format_version}, which needs a newer candle-meter");
            return Err(Error::in_file(&folder, problem));
        } else if !has_ours(&folder) {
            return Err(Error::in_file(
                &folder,
                "it holds another sweep or other files: give --dir a new folder",
            ));
        }
        let lock = File::open(folder.join(DESIGN)).map_err(failed)?;
        lock.try_lock()
            .map_err(|_| Error::in_file(&folder, "this sweep is running already"))?;
        let folder = std::path::absolute(&folder).map_err(failed)?;
        Ok(Self {
            folder,
            _lock: lock,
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
        write(&trial.join(MEASUREMENT), measurement)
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
        fs::write(self.folder.join("results.txt"), study.to_string())?;
        fs::write(self.folder.join("results.csv"), formats::csv(study)?)?;
        fs::write(self.folder.join("results.html"), formats::html(study))?;
        write(&self.folder.join(RESULTS), &formats::json(study))
    }
}

fn read<T: for<'a> Deserialize<'a>>(path: &Path) -> Option<T> {
    serde_json::from_str(&read_text(path).ok()?).ok()
}

/// Whole or not at all.
fn write(path: &Path, value: &impl Serialize) -> Result<(), Error> {
    let whole = || -> io::Result<()> {
        let partial = path.with_extension("partial");
        File::create(&partial)?.write_all(&serde_json::to_vec_pretty(value)?)?;
        fs::rename(partial, path)
    };
    whole().map_err(|error| Error::in_file(path, error))
}
