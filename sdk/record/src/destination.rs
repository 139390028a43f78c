//! The run file on the disk, which others may remove, replace or empty while it is written.

use std::fs::{self, File};
use std::io::{self, Cursor, ErrorKind, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

trait Source: Read + Seek + Send {}

impl<T: Read + Seek + Send> Source for T {}

pub(crate) struct Destination {
    path: PathBuf,
    file: Option<Counted>,
    /// What a new file must begin with, until that has been copied.
    lead_in: Option<Box<dyn Source>>,
    pub(crate) was_disturbed: bool,
}

/// A file, and how much has been written to it.
pub(crate) struct Counted {
    file: File,
    length: u64,
}

impl Destination {
    pub(crate) fn new(path: PathBuf) -> Self {
        Self {
            path,
            file: None,
            lead_in: None,
            was_disturbed: false,
        }
    }

    /// Lets go of a file that has been emptied, or is no longer the one at the path. The next begins
    /// with a `fresh_start`, or with a copy of it.
    pub(crate) fn mend(&mut self, fresh_start: impl FnOnce() -> Vec<u8>) {
        let is_emptied = self.file.as_mut().is_some_and(Counted::is_emptied);
        let is_lost = |open: &mut Counted| is_emptied || !open.is_at(&self.path);
        let Some(Counted { file, .. }) = self.file.take_if(is_lost) else {
            return;
        };
        self.was_disturbed = true;
        // If it was only a part of a copy, the original still has everything.
        self.lead_in.get_or_insert_with(|| match is_emptied {
            true => Box::new(Cursor::new(fresh_start())),
            false => Box::new(file),
        });
    }

    pub(crate) fn open(&mut self) -> io::Result<&mut Counted> {
        let open = match self.file.take() {
            Some(open) => open,
            None => self.create()?,
        };
        let open = self.file.insert(open);
        if let Some(lead_in) = &mut self.lead_in {
            lead_in.seek(SeekFrom::Start(open.length))?;
            io::copy(lead_in, open)?;
            self.lead_in = None;
        }
        Ok(open)
    }

    /// A job for any thread, which puts what has been written on the disk.
    pub(crate) fn prepare_sync(&self) -> io::Result<impl FnOnce() -> io::Result<()> + use<>> {
        let file = self.file.as_ref().map(|open| open.file.try_clone());
        let (file, path) = (file.transpose()?, self.path.clone());
        Ok(move || {
            // The run's folder and the folder of runs may be new too. Not every system can sync one.
            for folder in path.ancestors().skip(1).take(3) {
                let _ = File::open(folder).and_then(|folder| folder.sync_all());
            }
            file.iter().try_for_each(crate::files::sync)
        })
    }

    /// What is in the way is kept beside it. An empty file is how a rank has claimed its place.
    fn create(&self) -> io::Result<Counted> {
        fs::create_dir_all(self.path.parent().unwrap_or(&self.path))?;
        if self.path.metadata().is_ok_and(|there| there.len() > 0) {
            let mut names = (1..).map(|number| self.path.with_extension(format!("other-{number}")));
            fs::rename(
                &self.path,
                names.find(|it| !it.exists()).unwrap_or_default(),
            )?;
        }
        let mut options = File::options();
        let file = options
            .read(true)
            .append(true)
            .create(true)
            .open(&self.path)?;
        Ok(Counted { file, length: 0 })
    }
}

impl Counted {
    /// A mounted bucket may give a length that is out of date, so a read has the last word.
    fn is_emptied(&mut self) -> bool {
        self.length > 0
            && self.file.metadata().is_ok_and(|own| own.len() == 0)
            && self.file.rewind().is_ok()
            && matches!(self.file.read(&mut [0]), Ok(0))
    }

    /// Even an exact copy in its place shows by its length, from the next write on.
    fn is_at(&self, path: &Path) -> bool {
        match (path.metadata(), self.file.metadata()) {
            (Ok(there), Ok(own)) => there.len() == own.len(),
            (Err(error), _) => error.kind() != ErrorKind::NotFound,
            (Ok(_), Err(_)) => true,
        }
    }
}

impl Write for Counted {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let written = self.file.write(bytes)?;
        self.length += written as u64;
        Ok(written)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.file.flush()
    }
}
