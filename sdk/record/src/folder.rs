use std::hash::{BuildHasher, RandomState};
use std::path::{Path, PathBuf};

use jiff::Timestamp;

use crate::{ReadError, RunReader};

/// The run file's name within its run folder.
pub const FILE_NAME: &str = "rank-0.jsonl";

/// A folder name for a new run: safe on any file system, and unique without looking at the disk.
pub fn run_folder_name(name: &str, started: Timestamp) -> String {
    let plain = |c: char| if c.is_alphanumeric() { c } else { '-' };
    let name: String = name.chars().map(plain).take(48).collect();
    let time = started.strftime("%Y%m%d-%H%M%S");
    let salt = RandomState::new().hash_one(started) & 0xff_ffff;
    // A leading dash would make the folder look like an option on a command line.
    format!("{name}-{time}-{salt:06x}")
        .trim_start_matches('-')
        .to_owned()
}

/// The run file that `path` stands for: itself, the one in a run folder, or the newest in a folder
/// of runs.
pub fn find_run_file(path: &Path) -> Result<PathBuf, ReadError> {
    if !path.is_dir() {
        return Ok(path.to_owned());
    }
    let inside = path.join(FILE_NAME);
    if inside.exists() {
        return Ok(inside);
    }
    let entries = path.read_dir().map_err(ReadError::io(path))?;
    let files = entries.flatten().map(|entry| entry.path().join(FILE_NAME));
    files
        .filter_map(|file| Some((started(&file)?, file)))
        .max()
        .map(|(_, file)| file)
        .ok_or_else(|| ReadError::NoRuns {
            path: path.to_owned(),
        })
}

/// Copying a folder changes its files' times, so the header decides. A file with no readable header
/// still counts: if it is the newest, its error is better than a silent report on an older run.
fn started(file: &Path) -> Option<Timestamp> {
    match RunReader::open(file) {
        Ok(reader) => Some(reader.run().started),
        Err(_) => file.metadata().ok()?.modified().ok()?.try_into().ok(),
    }
}
