//! Replaces a file that other processes may be reading or replacing too.

use std::fs::{self, File, TryLockError};
use std::path::{Path, PathBuf};
use std::thread;
use std::time::Duration;

use candle_meter_input::{Error, invalid};
use candle_meter_record::files;
use serde::Serialize;

const RETRY: Duration = Duration::from_millis(5);

/// The exclusive right to replace a file, until this is dropped or the process ends.
pub(super) struct LockedFile {
    path: PathBuf,
    _lock: File,
}

impl LockedFile {
    /// Waits up to `timeout` for the lock. It is held on a separate `.lock` file, because the file
    /// itself gets replaced. The lock file is never removed: two processes could then lock
    /// different files of the same name.
    pub(super) fn acquire(path: &Path, timeout: Duration) -> Result<Self, Error> {
        let path = files::resolve(path)?;
        fs::create_dir_all(path.parent().unwrap_or(&path))?;
        let lock_path = path.with_added_extension("lock");
        let created = File::options().append(true).create(true).open(&lock_path);
        // Another user's lock file can be locked without write permission.
        let lock = created.or_else(|error| File::open(&lock_path).map_err(|_| error))?;
        let mut waited = Duration::ZERO;
        // Any other error comes from a file system without locks, where saving must still work.
        while let Err(TryLockError::WouldBlock) = lock.try_lock() {
            if waited >= timeout {
                return Err(invalid!(
                    "another process has held {} for over {timeout:?}",
                    lock_path.display()
                ));
            }
            thread::sleep(RETRY);
            waited += RETRY;
        }
        Ok(Self { path, _lock: lock })
    }

    pub(super) fn replace(self, content: &impl Serialize) -> Result<(), Error> {
        files::replace(&self.path, |output| {
            Ok(serde_json::to_writer(output, content)?)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_held_lock_is_given_up_on_by_name_and_is_free_once_dropped() {
        let folder = tempfile::tempdir().unwrap();
        let acquire = || LockedFile::acquire(&folder.path().join("saved.json"), RETRY);
        let held = acquire().unwrap();
        let message = acquire().err().unwrap().to_string();
        assert!(message.contains("saved.json.lock for over"), "{message}");
        drop(held);
        assert!(acquire().is_ok());
    }

    #[cfg(unix)]
    #[test]
    fn a_link_and_its_file_have_one_lock() {
        let folder = tempfile::tempdir().unwrap();
        let [link, file] = ["link.json", "shared/saved.json"].map(|name| folder.path().join(name));
        std::os::unix::fs::symlink("shared/saved.json", &link).unwrap();
        let _held = LockedFile::acquire(&link, RETRY).unwrap();
        assert!(LockedFile::acquire(&file, RETRY).is_err());
    }
}
