//! Run folders: what they are called, and which files are in them.

use std::fs::{self, File};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash, RandomState};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use jiff::Timestamp;

use crate::{Job, ReadError, RunReader};

/// The name of a process's file within its run folder.
pub fn file_name(rank: u32) -> String {
    format!("rank-{rank}.jsonl")
}

/// A folder name for a run of one process: safe on any file system, and unique without looking at
/// the disk.
pub fn run_folder_name(name: &str, started: Timestamp) -> String {
    let time = started.strftime("%Y%m%d-%H%M%S").to_string();
    folder_name(name, &time, RandomState::new().hash_one(started))
}

/// Creates this rank's file, in a folder of `dir` on which all ranks agree without talking.
///
/// The name comes from what they share: `name`, the job, and the `launch`. A job that is run again
/// may repeat all three, so each rank passes over the folders that have its file already, and those
/// whose other ranks last wrote before `launched`.
pub fn join_run_folder(
    dir: &Path,
    name: &str,
    job: &Job,
    launch: impl Hash,
    launched: SystemTime,
) -> PathBuf {
    let salt =
        BuildHasherDefault::<DefaultHasher>::new().hash_one((name, &job.id, job.ranks, launch));
    let first = folder_name(name, job.id.as_deref().unwrap_or("job"), salt);
    let is_over = |folder: &Path| {
        let files = rank_files(folder).into_iter();
        let written = files.filter_map(|file| file.metadata().ok()?.modified().ok());
        written.max().is_some_and(|last| last < launched)
    };
    // Any other failure is for the writer to report, which keeps trying.
    let is_taken = |folder: &Path| {
        let _ = fs::create_dir_all(folder);
        let created = File::create_new(folder.join(file_name(job.rank)));
        created.is_err_and(|error| error.kind() == ErrorKind::AlreadyExists)
    };
    let (mut folder, mut repeat) = (dir.join(&first), 1);
    while is_over(&folder) || is_taken(&folder) {
        repeat += 1;
        folder = dir.join(format!("{first}-{repeat}"));
    }
    folder
}

fn folder_name(name: &str, detail: &str, salt: u64) -> String {
    let plain = |text: &str, length| -> String {
        let plain = |c: char| if c.is_alphanumeric() { c } else { '-' };
        text.chars().map(plain).take(length).collect()
    };
    let (name, detail, salt) = (plain(name, 40), plain(detail, 16), salt & 0xff_ffff);
    // A leading dash would make the folder look like an option on a command line.
    format!("{name}-{detail}-{salt:06x}")
        .trim_start_matches('-')
        .to_owned()
}

/// The run files that `path` stands for, by rank: itself, those in a run folder, or those of the
/// newest in a folder of runs. There is at least one.
pub fn find_run_files(path: &Path) -> Result<Vec<PathBuf>, ReadError> {
    if !path.is_dir() {
        return Ok(vec![path.to_owned()]);
    }
    let inside = rank_files(path);
    if !inside.is_empty() {
        return Ok(inside);
    }
    let entries = path.read_dir().map_err(ReadError::io(path))?;
    let runs = entries.flatten().map(|entry| rank_files(&entry.path()));
    runs.filter_map(|files| Some((started(files.first()?)?, files)))
        .max()
        .map(|(_, files)| files)
        .ok_or_else(|| ReadError::NoRuns {
            path: path.to_owned(),
        })
}

fn rank_files(folder: &Path) -> Vec<PathBuf> {
    let rank = |name: &str| {
        name.strip_prefix("rank-")?
            .strip_suffix(".jsonl")?
            .parse::<u32>()
            .ok()
    };
    let entries = folder.read_dir().into_iter().flatten().flatten();
    let ranked =
        entries.filter_map(|entry| Some((rank(entry.file_name().to_str()?)?, entry.path())));
    let mut ranked = Vec::from_iter(ranked);
    ranked.sort();
    ranked.into_iter().map(|(_, file)| file).collect()
}

/// Copying a folder changes its files' times, so the header decides. A file with no readable header
/// still counts: if it is the newest, its error is better than a silent report on an older run.
fn started(file: &Path) -> Option<Timestamp> {
    match RunReader::open(file) {
        Ok(reader) => Some(reader.run().started),
        Err(_) => file.metadata().ok()?.modified().ok()?.try_into().ok(),
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    fn join(dir: &Path, rank: u32, launch: &str, launched: SystemTime) -> PathBuf {
        let job = Job {
            id: Some("../none".into()),
            rank,
            ranks: 2,
            ..Job::default()
        };
        join_run_folder(dir, "bert", &job, launch, launched)
    }

    #[test]
    fn ranks_meet_in_one_folder_for_each_launch_and_each_repeat() {
        let dir = tempfile::tempdir().unwrap();
        let order = [(1, "a"), (1, "a"), (0, "b"), (0, "a"), (1, "b"), (0, "a")];
        let folders =
            order.map(|(rank, launch)| join(dir.path(), rank, launch, SystemTime::UNIX_EPOCH));
        assert_eq!(folders[..3], [3, 5, 4].map(|index| folders[index].clone()));
        assert_eq!(dir.path().read_dir().unwrap().count(), 3);
        assert_eq!(find_run_files(&folders[0]).unwrap().len(), 2);
    }

    #[test]
    fn a_rank_does_not_join_an_old_launch_in_which_it_never_started() {
        let dir = tempfile::tempdir().unwrap();
        let launched = SystemTime::now() - Duration::from_secs(60);
        let old = join(dir.path(), 0, "a", launched);
        let file = File::options().append(true).open(old.join(file_name(0)));
        file.unwrap()
            .set_modified(launched - Duration::from_secs(5))
            .unwrap();

        let new = [1, 0].map(|rank| join(dir.path(), rank, "a", launched));
        assert_eq!(new[0], new[1]);
        assert_ne!(new[0], old);
    }
}
