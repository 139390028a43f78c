use std::fs::{self, File};
use std::io::{self, Seek, SeekFrom};
use std::path::{Path, PathBuf};

use crate::backlog::Backlog;
use crate::thinning::Thinner;
use crate::{Record, Sink, file_name};

/// Appends records to a run file, and thins those of a long run.
pub struct RunWriter {
    thinner: Thinner,
    backlog: Backlog,
    destination: Destination,
}

struct Destination {
    path: PathBuf,
    file: Option<File>,
    /// A file that was removed while it was open, until it has been copied back.
    removed: Option<File>,
    was_removed: bool,
}

impl RunWriter {
    /// A writer for a rank's file in `folder`. It touches the disk only in [`flush`](Self::flush).
    pub fn new(folder: &Path, rank: u32) -> Self {
        Self {
            thinner: Thinner::default(),
            backlog: Backlog::default(),
            destination: Destination {
                path: folder.join(file_name(rank)),
                file: None,
                removed: None,
                was_removed: false,
            },
        }
    }

    /// Hands what is ready to the operating system, where it survives the process.
    pub fn flush(&mut self) -> io::Result<()> {
        self.backlog.write_to(self.destination.open())
    }

    /// Makes ready what thinning has held back, as the record of the run's end does.
    pub fn release(&mut self) {
        self.thinner.release(&mut self.backlog);
    }

    /// Steps that were recorded and are not in the file.
    pub fn missing_steps(&self) -> u64 {
        self.backlog.missing_steps()
    }

    /// Whether the file was ever found gone. It is then written again from its start.
    pub fn was_removed(&self) -> bool {
        self.destination.was_removed
    }
}

impl Sink for RunWriter {
    fn record(&mut self, record: &Record) {
        self.thinner.take(record, &mut self.backlog);
    }
}

impl Destination {
    fn open(&mut self) -> io::Result<&mut File> {
        let is_gone = |_: &mut File| matches!(self.path.try_exists(), Ok(false));
        if let Some(gone) = self.file.take_if(is_gone) {
            // If it was only a part of a copy, the original still has everything.
            self.removed.get_or_insert(gone);
            self.was_removed = true;
        }
        let file = match &mut self.file {
            Some(file) => file,
            closed => {
                fs::create_dir_all(self.path.parent().unwrap_or(&self.path))?;
                let mut options = File::options();
                options.read(true).append(true).create(true);
                closed.insert(options.open(&self.path)?)
            }
        };
        if let Some(removed) = &mut self.removed {
            removed.seek(SeekFrom::Start(file.metadata()?.len()))?;
            io::copy(removed, file)?;
            self.removed = None;
        }
        Ok(file)
    }
}
