//! Writes the run file. Each record is downsampled, buffered as a JSON line, and appended to the
//! file at the next flush.

mod buffer;
mod destination;
mod syncer;

use std::io;
use std::path::Path;

use self::buffer::WriteBuffer;
use self::destination::Destination;
use self::syncer::Syncer;
use crate::downsample::Downsampler;
use crate::{Record, RecordSink, clock, file_name};

/// Appends records to a run file, and downsamples those of a long run.
pub struct RunWriter {
    downsampler: Downsampler,
    buffer: WriteBuffer,
    destination: Destination,
    syncer: Syncer,
    has_ended: bool,
}

impl RunWriter {
    /// Whether it holds a lock on its file.
    pub const LOCKS_FILE: bool = destination::LOCKS_FILE;

    /// A writer for a rank's file in `folder`. It touches the disk only in [`flush`](Self::flush).
    pub fn new(folder: &Path, rank: u32) -> Self {
        Self {
            downsampler: Downsampler::default(),
            buffer: WriteBuffer::default(),
            destination: Destination::new(folder.join(file_name(rank))),
            syncer: Syncer::default(),
            has_ended: false,
        }
    }

    /// Writes the buffered lines to the file, where they survive a crash of the process. They are
    /// synced to the disk within half a minute or, once the run has ended, before this returns.
    pub fn flush(&mut self) -> io::Result<()> {
        self.destination
            .recover_if_lost(|| self.buffer.restart_lines());
        let written = self.buffer.write_to(self.destination.open());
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

    /// Buffers the records that the downsampler still holds. An `End` record does the same.
    pub fn flush_downsampler(&mut self) {
        self.downsampler.flush(&mut self.buffer);
    }

    /// Steps that were recorded and are not in the file.
    pub fn missing_steps(&self) -> u64 {
        self.buffer.missing_steps()
    }

    /// Whether the file was ever removed, replaced or emptied by something else. The writer then
    /// starts a new one.
    pub fn was_disturbed(&self) -> bool {
        self.destination.was_disturbed
    }
}

impl RecordSink for RunWriter {
    fn record(&mut self, record: &Record) {
        self.has_ended |= matches!(record, Record::End(_));
        self.downsampler.add(record, &mut self.buffer);
    }
}

impl Drop for RunWriter {
    /// Syncs the file of a run that panicked. Nobody is left to report an error to.
    fn drop(&mut self) {
        if !self.has_ended {
            let _ = self.sync();
        }
    }
}
