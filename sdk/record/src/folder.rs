//! Names run folders, lets the ranks of a job agree on one, and finds the run files in them.

use std::fs::{self, File};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash, RandomState};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use jiff::Timestamp;

use crate::{Job, ReadError, reader, sort};

/// The machines of a restarted job start within this time of each other, by their own clocks.
const RESTART_TOLERANCE: Duration = Duration::from_millis(500);

/// A sweep's runs are so many folders below `meter-sweeps`.
const MAX_DEPTH: usize = 4;

/// A restart of this machine's ranks by their launcher, after a failure.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Restart {
    /// How many restarts there have been. Other machines have their own counts.
    pub count: u32,
    /// The time of the latest restart.
    pub at: SystemTime,
}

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

/// Creates this rank's file in a subfolder of `dir`, and returns that folder. All ranks choose the
/// same folder without communicating.
///
/// Its name is derived from what they share: `name`, the job and the `launch`. A job that is run
/// again may repeat all three, so a rank skips a folder that already has its file, or whose other
/// ranks last wrote before `launched`. A rank with fewer recent files than restarts may have died
/// before it created one, so it also skips folders that were started before its `restart`.
pub fn join_run_folder(
    dir: &Path,
    name: &str,
    job: &Job,
    launch: impl Hash,
    launched: SystemTime,
    restart: Option<Restart>,
) -> PathBuf {
    let salt =
        BuildHasherDefault::<DefaultHasher>::new().hash_one((name, &job.id, job.ranks, launch));
    let first = folder_name(name, job.id.as_deref().unwrap_or("job"), salt);
    let written = |file: &PathBuf| file.metadata().ok()?.modified().ok();
    let is_stale = |folder: &Path| {
        let last = rank_files(folder).iter().filter_map(written).max();
        last.is_some_and(|last| last < launched)
    };
    let was_missed = |folder: &Path, attempts: u32| {
        let Some(restart) = restart.filter(|restart| restart.count > attempts) else {
            return false;
        };
        let begun = rank_files(folder).first().and_then(|file| started(file));
        let begun = begun.and_then(|begun| SystemTime::try_from(begun).ok());
        begun.is_some_and(|begun| begun + RESTART_TOLERANCE < restart.at)
    };
    // Any other failure is for the writer to report, which keeps trying.
    let is_taken = |folder: &Path| {
        let _ = fs::create_dir_all(folder);
        let created = File::create_new(folder.join(file_name(job.rank)));
        created.is_err_and(|error| error.kind() == ErrorKind::AlreadyExists)
    };
    let (mut folder, mut repeat, mut attempts) = (dir.join(&first), 1, 0);
    while is_stale(&folder) || was_missed(&folder, attempts) || is_taken(&folder) {
        attempts += u32::from(written(&folder.join(file_name(job.rank))) >= Some(launched));
        repeat += 1;
        folder = dir.join(format!("{first}-{repeat}"));
    }
    folder
}

fn folder_name(name: &str, detail: &str, salt: u64) -> String {
    let sanitize = |text: &str, length| -> String {
        let sanitize = |c: char| if c.is_alphanumeric() { c } else { '-' };
        text.chars().map(sanitize).take(length).collect()
    };
    let (name, detail, salt) = (sanitize(name, 40), sanitize(detail, 16), salt & 0xff_ffff);
    // A leading dash would make the folder look like an option on a command line.
    format!("{name}-{detail}-{salt:06x}")
        .trim_start_matches('-')
        .to_owned()
}

/// The run files at `path`, in order of rank. `path` is a run file, a run folder, or a folder of
/// runs, of which the newest is taken. The result is never empty.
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

/// The run folders at or below `path`, in no order. A run file stands for itself. The result is never empty.
pub fn find_runs(path: &Path) -> Result<Vec<PathBuf>, ReadError> {
    fn add(folder: PathBuf, depth: usize, runs: &mut Vec<PathBuf>) {
        if !rank_files(&folder).is_empty() {
            runs.push(folder);
        } else if depth < MAX_DEPTH {
            let entries = folder.read_dir().into_iter().flatten().flatten();
            entries.for_each(|entry| add(entry.path(), depth + 1, runs));
        }
    }

    if !path.metadata().map_err(ReadError::io(path))?.is_dir() {
        return Ok(vec![path.to_owned()]);
    }
    let mut runs = Vec::new();
    add(path.to_owned(), 0, &mut runs);
    match runs.is_empty() {
        true => Err(ReadError::NoRuns {
            path: path.to_owned(),
        }),
        false => Ok(runs),
    }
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
    let mut ranked: Vec<_> = ranked.collect();
    sort::by(&mut ranked, Ord::cmp);
    ranked.into_iter().map(|(_, file)| file).collect()
}

/// When a run started. Copying a folder changes its files' times, so this prefers the header. A
/// file with no readable header still counts: if it is the newest, its error is better than a
/// silent report on an older run.
fn started(file: &Path) -> Option<Timestamp> {
    reader::start_time(file).or_else(|| file.metadata().ok()?.modified().ok()?.try_into().ok())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn join(dir: &Path, rank: u32, launch: &str, launched: SystemTime) -> PathBuf {
        join_run_folder(dir, "bert", &job(rank), launch, launched, None)
    }

    fn job(rank: u32) -> Job {
        Job {
            id: Some("../none".into()),
            rank,
            ranks: 2,
            ..Job::default()
        }
    }

    /// Rank 1 joins after its first restart, `seconds_later` than the others' last start.
    fn rejoin(dir: &Path, seconds_later: u64) -> PathBuf {
        let at = SystemTime::now() + Duration::from_secs(seconds_later);
        let restart = Some(Restart { count: 1, at });
        join_run_folder(dir, "bert", &job(1), "a", SystemTime::UNIX_EPOCH, restart)
    }

    #[test]
    fn a_rank_that_died_before_it_had_a_file_does_not_join_that_attempt() {
        let dir = tempfile::tempdir().unwrap();
        let failed = join(dir.path(), 0, "a", SystemTime::UNIX_EPOCH);
        let second = rejoin(dir.path(), 2);
        assert_ne!(second, failed);
        assert_eq!(second, join(dir.path(), 0, "a", SystemTime::UNIX_EPOCH));
    }

    #[test]
    fn a_restarted_rank_that_missed_no_attempt_needs_no_exact_clock() {
        let dir = tempfile::tempdir().unwrap();
        let [.., second] =
            [0, 1, 0].map(|rank| join(dir.path(), rank, "a", SystemTime::UNIX_EPOCH));
        assert_eq!(rejoin(dir.path(), 30), second);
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
    fn restarted_ranks_meet_in_a_new_folder_and_leave_their_earlier_files() {
        let dir = tempfile::tempdir().unwrap();
        let attempt = |ranks: [u32; 2], text: &str| {
            let [one, other] = ranks.map(|rank| {
                let folder = join(dir.path(), rank, "a", SystemTime::UNIX_EPOCH);
                fs::write(folder.join(file_name(rank)), text).unwrap();
                folder
            });
            assert_eq!(one, other);
            one
        };
        let folders = [attempt([0, 1], "before"), attempt([1, 0], "after")];
        let texts = folders.map(|folder| {
            [0, 1].map(|rank| fs::read_to_string(folder.join(file_name(rank))).unwrap())
        });
        assert_eq!(texts, [["before"; 2], ["after"; 2]]);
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
