mod syncer;

use std::io;
use std::path::Path;

use self::syncer::Syncer;
use crate::backlog::Backlog;
use crate::destination::Destination;
use crate::thinning::Downsampler;
use crate::{Record, Sink, clock, file_name};

/// Appends records to a run file, and thins those of a long run.
pub struct RunWriter {
    downsampler: Downsampler,
    backlog: Backlog,
    destination: Destination,
    syncer: Syncer,
    has_ended: bool,
}

impl RunWriter {
    /// A writer for a rank's file in `folder`. It touches the disk only in [`flush`](Self::flush).
    pub fn new(folder: &Path, rank: u32) -> Self {
        Self {
            downsampler: Downsampler::default(),
            backlog: Backlog::default(),
            destination: Destination::new(folder.join(file_name(rank))),
            syncer: Syncer::default(),
            has_ended: false,
        }
    }

    /// Hands what is ready to the operating system, where it survives the process. It reaches
    /// the disk within half a minute, and after the run's end before this returns.
    pub fn flush(&mut self) -> io::Result<()> {
        self.destination.mend(|| self.backlog.fresh_start());
        let written = self.backlog.write_to(self.destination.open());
        let synced = match self.has_ended {
            true => self.sync(),
            false => self
                .syncer
                .poll(clock::now(), || self.destination.prepare_sync()),
        };
        written.and(synced)
    }

    fn sync(&mut self) -> io::Result<()> {
        let earlier = self.syncer.wait();
        self.destination.prepare_sync()?().and(earlier)
    }

    /// Makes ready what thinning has held back, as the record of the run's end does.
    pub fn release(&mut self) {
        self.downsampler.release(&mut self.backlog);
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
        self.has_ended |= matches!(record, Record::End(_));
        self.downsampler.take(record, &mut self.backlog);
    }
}

impl Drop for RunWriter {
    /// A run that panicked has no end, and nobody left to tell of an error.
    fn drop(&mut self) {
        if !self.has_ended {
            let _ = self.sync();
        }
    }
}
