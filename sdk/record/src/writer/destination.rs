//! The run file on the disk. Other programs may remove, replace or empty it during the run, and
//! this module then starts a new one with whatever can be recovered.

use std::fs::{self, File};
use std::io::{self, Cursor, ErrorKind, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

/// On Windows a lock would keep readers out.
pub(super) const LOCKS_FILE: bool = cfg!(unix);

trait Source: Read + Seek + Send {}

impl<T: Read + Seek + Send> Source for T {}

pub(super) struct Destination {
    path: PathBuf,
    file: Option<OpenFile>,
    /// The content that a new file must start with, until it has been copied there.
    recovered: Option<Box<dyn Source>>,
    pub(super) was_disturbed: bool,
}

/// A file, and how much has been written to it.
pub(super) struct OpenFile {
    file: File,
    length: u64,
}

impl Destination {
    pub(super) fn new(path: PathBuf) -> Self {
        Self {
            path,
            file: None,
            recovered: None,
            was_disturbed: false,
        }
    }

    /// Closes the file if it has been emptied, or is no longer the one at the path. The next file
    /// starts with `restart_lines` in the first case, and with a copy of the old file in the
    /// second.
    pub(super) fn recover_if_lost(&mut self, restart_lines: impl FnOnce() -> Vec<u8>) {
        let is_emptied = self.file.as_mut().is_some_and(OpenFile::is_emptied);
        let is_lost = |open: &mut OpenFile| is_emptied || !open.is_at(&self.path);
        let Some(OpenFile { file, .. }) = self.file.take_if(is_lost) else {
            return;
        };
        self.was_disturbed = true;
        // If a copy was still in progress, keep its source, which has everything.
        self.recovered.get_or_insert_with(|| match is_emptied {
            true => Box::new(Cursor::new(restart_lines())),
            false => Box::new(file),
        });
    }

    pub(super) fn open(&mut self) -> io::Result<&mut OpenFile> {
        let open = match self.file.take() {
            Some(open) => open,
            None => self.create()?,
        };
        let open = self.file.insert(open);
        if let Some(recovered) = &mut self.recovered {
            recovered.seek(SeekFrom::Start(open.length))?;
            io::copy(recovered, open)?;
            self.recovered = None;
        }
        Ok(open)
    }

    /// Returns a job that syncs the written data to the disk. It can run on any thread.
    pub(super) fn prepare_sync(&self) -> io::Result<impl FnOnce() -> io::Result<()> + use<>> {
        let file = self.file.as_ref().map(|open| open.file.try_clone());
        let (file, path) = (file.transpose()?, self.path.clone());
        Ok(move || {
            // The run's folder and the folder of runs may be new too. Not every system can sync
            // one.
            for folder in path.ancestors().skip(1).take(3) {
                let _ = File::open(folder).and_then(|folder| folder.sync_all());
            }
            file.iter().try_for_each(crate::files::sync)
        })
    }

    /// Creates the file. An existing file is renamed and kept, unless it is empty: that is how this
    /// rank reserved the name.
    fn create(&self) -> io::Result<OpenFile> {
        fs::create_dir_all(self.path.parent().unwrap_or(&self.path))?;
        if self
            .path
            .metadata()
            .is_ok_and(|existing| existing.len() > 0)
        {
            let mut names = (1..).map(|number| self.path.with_extension(format!("other-{number}")));
            let unused = names.find(|name| !name.exists()).unwrap_or_default();
            fs::rename(&self.path, unused)?;
        }
        let mut options = File::options();
        options.read(true).append(true).create(true);
        let file = options.open(&self.path)?;
        if LOCKS_FILE {
            // A file system that has no locks refuses the reader's too.
            let _ = file.try_lock();
        }
        Ok(OpenFile { file, length: 0 })
    }
}

impl OpenFile {
    /// A mounted bucket may report a stale length, so this confirms it with a read.
    fn is_emptied(&mut self) -> bool {
        self.length > 0
            && self.file.metadata().is_ok_and(|own| own.len() == 0)
            && self.file.rewind().is_ok()
            && matches!(self.file.read(&mut [0]), Ok(0))
    }

    /// Whether this is still the file at `path`. Even an exact copy differs in length after the
    /// next write.
    fn is_at(&self, path: &Path) -> bool {
        match (path.metadata(), self.file.metadata()) {
            (Ok(existing), Ok(own)) => existing.len() == own.len(),
            (Err(error), _) => error.kind() != ErrorKind::NotFound,
            (Ok(_), Err(_)) => true,
        }
    }
}

impl Write for OpenFile {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let written = self.file.write(bytes)?;
        self.length += written as u64;
        Ok(written)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.file.flush()
    }
}
