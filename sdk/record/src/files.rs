//! Opens users' files and replaces them atomically. All such I/O goes through here, so that an
//! output never overwrites an input and is never left half written.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, BufWriter, ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};

use tempfile::{NamedTempFile, TempPath};

/// The suffix of the temporary file that an output is written to. A kill may leave one behind.
pub const TEMP_SUFFIX: &str = ".partial";
/// The most symbolic links to follow, as in Linux.
const MAX_LINKS: usize = 40;
/// Paths that name the process's open streams. Those may be redirected to a file, which must then
/// only be appended to.
const STREAMS: [&str; 4] = ["/dev/stdout", "/dev/stderr", "/dev/fd", "/proc"];

/// Why a path cannot take an output.
#[derive(Debug, thiserror::Error)]
enum OutputError {
    #[error(
        "it is an input or holds other data, which would be lost: give the output another name"
    )]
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
    let path = resolve(path);
    protected().extend(path);
}

/// Whether two paths name one file, which need not exist yet.
pub fn is_same(a: &Path, b: &Path) -> bool {
    resolve(a).is_ok_and(|a| resolve(b).is_ok_and(|b| a == b))
}

/// Fails if [`write()`] would, but changes nothing. A long command calls this before it starts.
pub fn check_output(path: &Path) -> io::Result<()> {
    refuse_input(path)?;
    match is_stream(path) {
        true => Ok(()),
        false => temp_file_for(&resolve(path)?).map(drop),
    }
}

/// Like [`replace`], but fails if the file is [protected](protect), as every file is that this
/// process has read.
pub fn write<E: From<io::Error>>(
    path: &Path,
    content: impl FnOnce(&mut dyn Write) -> Result<(), E>,
) -> Result<(), E> {
    refuse_input(path)?;
    replace(path, content)
}

/// Replaces a file atomically: a reader sees all of the old file or all of the new, even after a
/// kill, a full disk or a power loss. Links and permissions are kept. A pipe or a device is simply
/// written to.
pub fn replace<E: From<io::Error>>(
    path: &Path,
    content: impl FnOnce(&mut dyn Write) -> Result<(), E>,
) -> Result<(), E> {
    let mut output = Output::create(path)?;
    content(&mut output.writer)?;
    Ok(output.commit()?)
}

/// An output that is being written. If it is dropped, the old file stays as it was.
struct Output {
    writer: BufWriter<File>,
    /// The temporary file and the path that it will replace. A stream has neither.
    rename: Option<(TempPath, PathBuf)>,
}

impl Output {
    fn create(path: &Path) -> io::Result<Self> {
        let (file, rename) = if is_stream(path) {
            (File::options().append(true).open(path)?, None)
        } else {
            let path = resolve(path)?;
            let (file, temp) = temp_file_for(&path)?.into_parts();
            (file, Some((temp, path)))
        };
        let writer = BufWriter::new(file);
        Ok(Self { writer, rename })
    }

    fn commit(mut self) -> io::Result<()> {
        self.writer.flush()?;
        if let Some((temp, path)) = self.rename {
            sync(self.writer.get_ref())?;
            temp.persist(&path).map_err(|error| error.error)?;
            // Not every system can sync a folder.
            let _ = File::open(folder_of(&path)).and_then(|folder| folder.sync_all());
        }
        Ok(())
    }
}

/// Syncs a file's data to the disk, if its file system supports that.
pub fn sync(file: &File) -> io::Result<()> {
    let cannot_sync = [ErrorKind::InvalidInput, ErrorKind::Unsupported];
    match file.sync_data() {
        Err(error) if !cannot_sync.contains(&error.kind()) => Err(error),
        _ => Ok(()),
    }
}

/// Like `canonicalize`, but also accepts a file that does not exist yet, or a link to one.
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
    Err(io::Error::other(OutputError::Loop))
}

fn refuse_input(path: &Path) -> io::Result<()> {
    match !is_stream(path) && protected().contains(&resolve(path)?) {
        true => Err(io::Error::other(OutputError::Input)),
        false => Ok(()),
    }
}

fn is_stream(path: &Path) -> bool {
    STREAMS.iter().any(|stream| path.starts_with(stream))
        || (path.metadata()).is_ok_and(|existing| !existing.is_file() && !existing.is_dir())
}

fn temp_file_for(path: &Path) -> io::Result<NamedTempFile> {
    let old = fs::metadata(path).ok();
    if old.is_some() {
        // A rename alone would replace a file that is read-only.
        File::options().append(true).open(path)?;
    }
    let mut builder = tempfile::Builder::new();
    // Opened as any file is, so that it gets the usual permissions.
    let temp =
        (builder.suffix(TEMP_SUFFIX)).make_in(folder_of(path), |path| File::create_new(path))?;
    if let Some(old) = old {
        // Some file systems have no permissions to set.
        let _ = temp.as_file().set_permissions(old.permissions());
    }
    Ok(temp)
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
        let outcome = write(&alias.join("file"), |output| output.write_all(b"new"));
        assert!(outcome.unwrap_err().to_string().contains("would be lost"));
        assert_eq!(fs::read_to_string(&file).unwrap(), "old");
    }
}
