//! Changes a file that other processes may be reading, or changing too.

use std::fs::{self, File, TryLockError};
use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};
use std::thread;
use std::time::Duration;

use serde::Serialize;

use crate::Error;
use crate::error::invalid;

const RETRY: Duration = Duration::from_millis(5);
/// As many as Linux follows.
const MAX_LINKS: usize = 40;

/// The sole right to replace a file, until this is dropped or the process ends.
pub(super) struct LockedFile {
    path: PathBuf,
    _lock: File,
}

impl LockedFile {
    /// The lock is on a file beside it, since the file itself gets replaced. That one stays: to
    /// remove it would let two processes lock different files of one name.
    pub(super) fn acquire(path: &Path, patience: Duration) -> Result<Self, Error> {
        let path = follow_links(path)?;
        fs::create_dir_all(folder_of(&path))?;
        let lock_path = path.with_added_extension("lock");
        let created = File::options().append(true).create(true).open(&lock_path);
        // Another user's can be locked without the right to write to it.
        let lock = created.or_else(|error| File::open(&lock_path).map_err(|_| error))?;
        let mut waited = Duration::ZERO;
        // Any other error comes from a file system without locks, where saving must still work.
        while let Err(TryLockError::WouldBlock) = lock.try_lock() {
            if waited >= patience {
                return Err(invalid!(
                    "another process has held {} for over {patience:?}",
                    lock_path.display()
                ));
            }
            thread::sleep(RETRY);
            waited += RETRY;
        }
        Ok(Self { path, _lock: lock })
    }

    /// A reader sees all of the old content or all of the new, even after a power loss.
    pub(super) fn replace(self, content: &impl Serialize) -> Result<(), Error> {
        let folder = folder_of(&self.path);
        // Opened as any file is, so that it gets the usual permissions.
        let draft = tempfile::Builder::new().make_in(folder, |path| File::create_new(path))?;
        if let Ok(old) = self.path.metadata() {
            // Some file systems have no permissions to set.
            let _ = draft.as_file().set_permissions(old.permissions());
        }
        let mut writer = BufWriter::new(draft.as_file());
        serde_json::to_writer(&mut writer, content)?;
        writer.flush()?;
        drop(writer);
        draft.as_file().sync_all()?;
        draft.persist(&self.path).map_err(|error| error.error)?;
        // Not every system can sync a folder.
        let _ = File::open(folder).and_then(|folder| folder.sync_all());
        Ok(())
    }
}

/// Unlike `canonicalize`, this follows a link to a file that does not exist yet.
fn follow_links(path: &Path) -> Result<PathBuf, Error> {
    let mut path = std::path::absolute(path)?;
    for _ in 0..MAX_LINKS {
        match path.read_link() {
            Ok(target) => path = folder_of(&path).join(target),
            Err(_) => return Ok(path),
        }
    }
    Err(invalid!("its symbolic links form a loop"))
}

fn folder_of(path: &Path) -> &Path {
    path.parent().unwrap_or(path)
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
    fn a_link_is_followed_and_a_private_file_stays_private() {
        use std::os::unix::fs::{PermissionsExt, symlink};

        let folder = tempfile::tempdir().unwrap();
        let [link, file] = ["link.json", "shared/saved.json"].map(|name| folder.path().join(name));
        symlink("shared/saved.json", &link).unwrap();
        let acquire = |path| LockedFile::acquire(path, RETRY);
        acquire(&link).unwrap().replace(&1).unwrap();
        fs::set_permissions(&file, fs::Permissions::from_mode(0o600)).unwrap();

        let held = acquire(&link).unwrap();
        assert!(acquire(&file).is_err(), "both names have one lock");
        held.replace(&2).unwrap();
        assert!(link.is_symlink());
        assert_eq!(fs::read_to_string(&file).unwrap(), "2");
        assert_eq!(file.metadata().unwrap().permissions().mode() & 0o777, 0o600);
    }
}
