use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use candle_meter_record::{Record, RunWriter, Sink};
use candle_meter_report::{Summarizer, Summary};

use crate::warning::Warning;

/// The summary so far. It is shared so that it can be had even if the worker hangs on the disk.
#[derive(Clone, Default)]
pub(super) struct SharedSummary(Arc<Mutex<Summarizer>>);

impl SharedSummary {
    pub(super) fn get(&self) -> Summary {
        self.lock().summary()
    }

    fn lock(&self) -> MutexGuard<'_, Summarizer> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Everywhere that a live run's records and warnings go.
pub(super) struct Output {
    summary: SharedSummary,
    file: RunWriter,
    folder: PathBuf,
    quiet: bool,
    warned: Vec<&'static str>,
}

impl Output {
    pub(super) fn new(folder: PathBuf, quiet: bool) -> Self {
        Self {
            summary: SharedSummary::default(),
            file: RunWriter::new(folder.clone()),
            folder,
            quiet,
            warned: Vec::new(),
        }
    }

    pub(super) fn summary(&self) -> SharedSummary {
        self.summary.clone()
    }

    pub(super) fn record(&mut self, record: &Record) {
        self.summary.lock().record(record);
        self.file.record(record);
    }

    pub(super) fn warn(&mut self, warning: Warning) {
        if self.warned.contains(&warning.key()) {
            return;
        }
        self.warned.push(warning.key());
        self.record(&Record::Finding(warning.finding()));
        if !self.quiet {
            warning.print();
        }
    }

    pub(super) fn flush(&mut self) {
        if let Err(error) = self.file.flush() {
            self.warn(Warning::RunFile(self.folder.clone(), error));
        }
    }

    /// The summary has seen every step, and says how many of them the file lacks.
    pub(super) fn close(mut self) {
        self.flush();
        let steps = self.file.missing_steps();
        self.summary.lock().record(&Record::dropped_steps(steps));
    }
}
