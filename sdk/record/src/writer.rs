use std::io;
use std::path::Path;

use crate::backlog::Backlog;
use crate::destination::Destination;
use crate::thinning::Thinner;
use crate::{Record, Sink, file_name};

/// Appends records to a run file, and thins those of a long run.
pub struct RunWriter {
    thinner: Thinner,
    backlog: Backlog,
    destination: Destination,
}

impl RunWriter {
    /// A writer for a rank's file in `folder`. It touches the disk only in [`flush`](Self::flush).
    pub fn new(folder: &Path, rank: u32) -> Self {
        Self {
            thinner: Thinner::default(),
            backlog: Backlog::default(),
            destination: Destination::new(folder.join(file_name(rank))),
        }
    }

    /// Hands what is ready to the operating system, where it survives the process.
    pub fn flush(&mut self) -> io::Result<()> {
        self.destination.mend(|| self.backlog.fresh_start());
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

    /// Whether the file was ever found removed, replaced or emptied. It is then begun again.
    pub fn was_disturbed(&self) -> bool {
        self.destination.was_disturbed
    }
}

impl Sink for RunWriter {
    fn record(&mut self, record: &Record) {
        self.thinner.take(record, &mut self.backlog);
    }
}
