//! The one way to open a user's file and the one way to replace one, so that an output can neither
//! take the place of an input nor be left half written.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, BufWriter, ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};

use tempfile::NamedTempFile;

/// How the name of a new file ends, until it is whole. A kill may leave one behind.
pub const DRAFT_ENDING: &str = ".partial";
/// As many as Linux follows.
const MAX_LINKS: usize = 40;
/// Names for what the process has open already, which may be a file that it must only add to.
const STREAMS: [&str; 4] = ["/dev/stdout", "/dev/stderr", "/dev/fd", "/proc"];

/// Why a path cannot take an output.
#[derive(Debug, thiserror::Error)]
enum Refusal {
    #[error("it is needed for something else, and would be lost: give the output another name")]
    Input,
    #[error("its symbolic links form a loop")]
    Loop,
}

fn protected() -> MutexGuard<'static, BTreeSet<PathBuf>> {
    static PROTECTED: Mutex<BTreeSet<PathBuf>> = Mutex::new(BTreeSet::new());
    PROTECTED.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Opens a file to read, and [protects](protect) it.
pub fn open(path: &Path) -> io::Result<File> {
    protect(path);
    File::open(path)
}

/// Keeps this process from writing an output to `path`, which need not exist yet.
pub fn protect(path: &Path) {
    protected().extend(resolve(path));
}

/// Whether two paths name one file, which need not exist yet.
pub fn is_same(a: &Path, b: &Path) -> bool {
    resolve(a).is_ok_and(|a| resolve(b).is_ok_and(|b| a == b))
}

/// Fails as [`write`] would, but changes nothing. It is for a command that takes long.
pub fn check_output(path: &Path) -> io::Result<()> {
    refuse_input(path)?;
    match is_stream(path) {
        true => Ok(()),
        false => draft_for(&resolve(path)?).map(drop),
    }
}

/// [Replaces](replace) a file with an output, unless this process has read it.
pub fn write<E: From<io::Error>>(
    path: &Path,
    content: impl FnOnce(&mut dyn Write) -> Result<(), E>,
) -> Result<(), E> {
    refuse_input(path)?;
    replace(path, content)
}

/// A reader finds all of the old file or all of the new, even after a kill, a full disk or a power
/// loss. Links and permissions stay. A pipe or a device is simply written to.
pub fn replace<E: From<io::Error>>(
    path: &Path,
    content: impl FnOnce(&mut dyn Write) -> Result<(), E>,
) -> Result<(), E> {
    let fill = |file: &File| {
        let mut writer = BufWriter::new(file);
        content(&mut writer)?;
        Ok::<_, E>(writer.flush()?)
    };
    if is_stream(path) {
        return fill(&File::options().append(true).open(path)?);
    }
    let path = resolve(path)?;
    let draft = draft_for(&path)?;
    fill(draft.as_file())?;
    sync(draft.as_file())?;
    draft.persist(&path).map_err(|error| error.error)?;
    // Not every system can sync a folder.
    let _ = File::open(folder_of(&path)).and_then(|folder| folder.sync_all());
    Ok(())
}

/// Puts a file's data on the disk, where its file system can.
pub fn sync(file: &File) -> io::Result<()> {
    let cannot_sync = [ErrorKind::InvalidInput, ErrorKind::Unsupported];
    match file.sync_data() {
        Err(error) if !cannot_sync.contains(&error.kind()) => Err(error),
        _ => Ok(()),
    }
}

/// Unlike `canonicalize`, this also takes a file that does not exist yet, and a link to one.
pub fn resolve(path: &Path) -> io::Result<PathBuf> {
    let mut path = std::path::absolute(path)?;
    for _ in 0..MAX_LINKS {
        let Ok(target) = path.read_link() else {
            let in_real_folder =
                || Some(path.parent()?.canonicalize().ok()?.join(path.file_name()?));
            let real = path.canonicalize().ok().or_else(in_real_folder);
            return Ok(real.unwrap_or(path));
        };
        path = folder_of(&path).join(target);
    }
    Err(io::Error::other(Refusal::Loop))
}

fn refuse_input(path: &Path) -> io::Result<()> {
    match !is_stream(path) && protected().contains(&resolve(path)?) {
        true => Err(io::Error::other(Refusal::Input)),
        false => Ok(()),
    }
}

fn is_stream(path: &Path) -> bool {
    STREAMS.iter().any(|stream| path.starts_with(stream))
        || (path.metadata()).is_ok_and(|there| !there.is_file() && !there.is_dir())
}

fn draft_for(path: &Path) -> io::Result<NamedTempFile> {
    let old = fs::metadata(path).ok();
    if old.is_some() {
        // A rename alone would replace a file that is read-only.
        File::options().append(true).open(path)?;
    }
    let mut builder = tempfile::Builder::new();
    // Opened as any file is, so that it gets the usual permissions.
    let draft =
        (builder.suffix(DRAFT_ENDING)).make_in(folder_of(path), |path| File::create_new(path))?;
    if let Some(old) = old {
        // Some file systems have no permissions to set.
        let _ = draft.as_file().set_permissions(old.permissions());
    }
    Ok(draft)
}

fn folder_of(path: &Path) -> &Path {
    path.parent().unwrap_or(path)
}

#[cfg(all(test, unix))]
mod tests {
    use std::os::unix::fs::{PermissionsExt, symlink};

    use super::*;

    #[test]
    fn a_link_is_followed_and_a_private_file_stays_private() {
        let folder = tempfile::tempdir().unwrap();
        let [link, file] = ["link", "file"].map(|name| folder.path().join(name));
        symlink("file", &link).unwrap();
        write(&link, |output| output.write_all(b"1")).unwrap();
        fs::set_permissions(&file, fs::Permissions::from_mode(0o600)).unwrap();
        write(&link, |output| output.write_all(b"2")).unwrap();
        assert!(link.is_symlink());
        assert_eq!(fs::read_to_string(&file).unwrap(), "2");
        assert_eq!(file.metadata().unwrap().permissions().mode() & 0o777, 0o600);
    }

    #[test]
    fn neither_a_failed_write_nor_another_name_for_an_input_changes_a_file() {
        let folder = tempfile::tempdir().unwrap();
        let [alias, file] = ["alias", "file"].map(|name| folder.path().join(name));
        fs::write(&file, "old").unwrap();
        let fails = |output: &mut dyn Write| {
            output.write_all(&[0; 100_000])?;
            Err(io::Error::from(ErrorKind::StorageFull))
        };
        assert!(write(&file, fails).is_err());
        assert_eq!(folder.path().read_dir().unwrap().count(), 1);

        symlink(".", &alias).unwrap();
        open(&file).unwrap();
        let refusal = write(&alias.join("file"), |output| output.write_all(b"new"));
        assert!(refusal.unwrap_err().to_string().contains("would be lost"));
        assert_eq!(fs::read_to_string(&file).unwrap(), "old");
    }
}
