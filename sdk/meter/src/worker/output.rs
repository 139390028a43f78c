use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use candle_meter_energy::Event;
use candle_meter_formats::codecarbon::{self, Row};
use candle_meter_predict::News;
use candle_meter_record::{End, Nanos, Record, RunWriter, Sink};
use candle_meter_report::{Progress, Summarizer, Summary};

use super::Prediction;
use crate::export::Export;
use crate::settings::Settings;
use crate::warning::Warning;

/// The summary so far. It is shared so that it can be had even if the worker hangs on the disk.
#[derive(Clone, Default)]
pub(super) struct SharedSummary {
    whole: Arc<Mutex<Summarizer>>,
    /// A copy, so that the training thread never waits for the summarizer.
    progress: Arc<Mutex<Progress>>,
}

impl SharedSummary {
    pub(super) fn get(&self) -> Summary {
        self.lock().summary()
    }

    pub(super) fn progress(&self) -> Progress {
        *lock(&self.progress)
    }

    fn lock(&self) -> MutexGuard<'_, Summarizer> {
        lock(&self.whole)
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Everywhere that a live run's records and warnings go.
pub(crate) struct Output {
    summary: SharedSummary,
    file: RunWriter,
    export: Export,
    prediction: Prediction,
    folder: PathBuf,
    emissions_csv: Option<PathBuf>,
    quiet: bool,
    warned: Vec<&'static str>,
}

impl Output {
    pub(crate) fn new(
        folder: PathBuf,
        settings: &Settings,
        export: Export,
        prediction: Prediction,
    ) -> Self {
        let emissions_csv = settings
            .energy
            .emissions_csv
            .clone()
            .filter(|_| settings.energy.enabled);
        Self {
            summary: SharedSummary::default(),
            file: RunWriter::new(folder.clone(), settings.job.job.rank),
            export,
            prediction,
            folder,
            // The program may change its directory before the run ends.
            emissions_csv: emissions_csv.map(|path| std::path::absolute(&path).unwrap_or(path)),
            quiet: settings.quiet,
            warned: Vec::new(),
        }
    }

    pub(super) fn summary(&self) -> SharedSummary {
        self.summary.clone()
    }

    pub(super) fn record(&mut self, record: &Record) {
        self.summary.lock().record(record);
        self.file.record(record);
        self.export.record(record);
        self.predict_from(record);
    }

    fn predict_from(&mut self, record: &Record) {
        let News { forecast, slowdown } = self.prediction.take(record);
        forecast
            .into_iter()
            .for_each(|forecast| self.record(&Record::Forecast(forecast)));
        slowdown
            .into_iter()
            .for_each(|finding| self.warn(Warning::Slowdown(finding)));
    }

    pub(super) fn take(&mut self, event: Event) {
        match event {
            Event::Sensor(sensor) => self.record(&Record::Sensor(sensor)),
            Event::Window(window) => self.record(&Record::Window(window)),
            Event::Notice(notice) => self.warn(Warning::Sensor(notice)),
        }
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

    /// Passes on what has come, now that the run is this far.
    pub(super) fn advance(&mut self, elapsed: Nanos) {
        if let Some(warning) = self.export.advance(elapsed) {
            self.warn(warning);
        }
        self.flush();
    }

    fn flush(&mut self) {
        let progress = self.summary.lock().progress();
        *lock(&self.summary.progress) = progress;
        if let Err(error) = self.file.flush() {
            self.warn(Warning::RunFile(self.folder.clone(), error));
        }
    }

    /// A run that panicked has no `end`.
    pub(super) fn close(mut self, end: Option<End>) {
        // The row and the export need the run's length, but their warnings must come before the
        // file's last record.
        let end = end.map(Record::End);
        if let Some(end) = &end {
            self.predict_from(end);
            self.summary.lock().record(end);
            self.export.record(end);
        }
        self.flush();
        self.append_emissions();
        self.prediction
            .save()
            .into_iter()
            .for_each(|warning| self.warn(warning));
        if let Some((dropped, warning)) = self.export.finish() {
            self.warn(warning);
            self.record(&Record::Dropped(dropped));
        }
        end.iter().for_each(|end| self.file.record(end));
        self.flush();
        // The summary has seen every step, and says how many of them the file lacks.
        let steps = self.file.missing_steps();
        self.summary.lock().record(&Record::dropped_steps(steps));
    }

    fn append_emissions(&mut self) {
        let Some(path) = self.emissions_csv.take() else {
            return;
        };
        let summary = self.summary.get();
        let row = Row::new(self.summary.lock().run(), &summary);
        if let Err(error) = codecarbon::append(&path, &[row]) {
            self.warn(Warning::EmissionsFile(path, error));
        }
    }
}
