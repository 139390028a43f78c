use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use candle_meter_analysis::forecast::ForecastUpdate;
use candle_meter_analysis::{Diagnostics, Progress, Summarizer, Summary};
use candle_meter_codecarbon as codecarbon;
use candle_meter_codecarbon::Row;
use candle_meter_energy::Event;
use candle_meter_record::{End, Finding, Nanos, Record, RunWriter, Sink};

use super::Prediction;
use crate::export::Export;
use crate::settings::Settings;
use crate::warning::{Announcer, Warning};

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
        lock(&self.progress).clone()
    }

    fn lock(&self) -> MutexGuard<'_, Summarizer> {
        lock(&self.whole)
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Does `work` on `part`. If that panics, as a program's own provider or subscriber may, `part` is
/// left blank and the rest of the run is recorded without it.
fn guarded<P: Default, T>(part: &mut P, work: impl FnOnce(&mut P) -> T) -> Option<T> {
    // What the panic may have left half changed is not used again.
    let outcome = catch_unwind(AssertUnwindSafe(|| work(part)));
    outcome.inspect_err(|_| *part = P::default()).ok()
}

/// Everywhere that a live run's records and warnings go.
pub(crate) struct Output {
    summary: SharedSummary,
    file: RunWriter,
    export: Export,
    prediction: Prediction,
    folder: PathBuf,
    emissions_csv: Option<PathBuf>,
    diagnostics: Diagnostics,
    announcer: Announcer,
    /// The keys of the findings so far.
    given: Vec<(String, &'static str)>,
    /// About the settings. It waits for the run's header, which must be the first record.
    early_warning: Option<Warning>,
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
        let skipped = &settings.energy.skipped;
        Self {
            summary: SharedSummary::default(),
            file: RunWriter::new(&folder, settings.job.job.rank),
            export,
            prediction,
            folder,
            // The program may change its directory before the run ends.
            emissions_csv: emissions_csv.map(|path| std::path::absolute(&path).unwrap_or(path)),
            diagnostics: Diagnostics::default(),
            announcer: Announcer::new(settings.quiet),
            given: Vec::new(),
            early_warning: (!skipped.is_empty())
                .then(|| Warning::CodecarbonSetting(skipped.join("; "))),
        }
    }

    pub(super) fn summary(&self) -> SharedSummary {
        self.summary.clone()
    }

    pub(super) fn record(&mut self, record: &Record) {
        self.summary.lock().record(record);
        self.file.record(record);
        self.with_export(|export| export.record(record));
        self.analyse(record);
        if let Some(warning) = self.early_warning.take() {
            self.warn(warning);
        }
    }

    fn with_export<T: Default>(&mut self, work: impl FnOnce(&mut Export) -> T) -> T {
        let outcome = guarded(&mut self.export, work);
        self.or_warn(outcome, "The export")
    }

    fn with_prediction<T: Default>(&mut self, work: impl FnOnce(&mut Prediction) -> T) -> T {
        let outcome = guarded(&mut self.prediction, work);
        self.or_warn(outcome, "The forecast")
    }

    fn or_warn<T: Default>(&mut self, outcome: Option<T>, part: &'static str) -> T {
        outcome.unwrap_or_else(|| {
            self.warn(Warning::Panicked(part));
            T::default()
        })
    }

    fn analyse(&mut self, record: &Record) {
        let ForecastUpdate { forecast, slowdown } = self.with_prediction(|it| it.take(record));
        if let Some(forecast) = forecast {
            self.record(&Record::Forecast(forecast));
        }
        for finding in self.diagnostics.take(record).into_iter().chain(slowdown) {
            self.report(finding);
        }
    }

    pub(super) fn take(&mut self, event: Event) {
        match event {
            Event::Sensor(sensor) => self.record(&Record::Sensor(sensor)),
            Event::Window(window) => self.record(&Record::Window(window)),
            Event::Notice(notice) => self.warn(Warning::Sensor(notice)),
        }
    }

    pub(super) fn warn(&mut self, warning: Warning) {
        self.give_once(warning.key().1, warning.finding());
    }

    pub(super) fn report(&mut self, finding: Finding) {
        self.give_once("", finding);
    }

    fn give_once(&mut self, cause: &'static str, finding: Finding) {
        let key = (finding.code.clone(), cause);
        if !self.given.contains(&key) {
            self.given.push(key);
            let announced = guarded(&mut self.announcer.log, |log| log.take(&finding));
            if announced != Some(true) {
                self.announcer.print(&finding);
            }
            self.record(&Record::Finding(finding));
            self.or_warn(announced, "The program's `tracing` subscriber");
        }
    }

    /// Passes on what has come, now that the run is this far.
    pub(super) fn advance(&mut self, elapsed: Nanos) {
        if let Some(warning) = self.with_export(|export| export.advance(elapsed)) {
            self.warn(warning);
        }
        let resident = memory_stats::memory_stats().map(|memory| memory.physical_mem as u64);
        if let Some(finding) = resident.and_then(|bytes| self.diagnostics.weigh(bytes)) {
            self.report(finding);
        }
        self.flush();
    }

    fn flush(&mut self) {
        let progress = self.summary.lock().progress();
        *lock(&self.summary.progress) = progress;
        if let Err(error) = self.file.flush() {
            self.warn(Warning::RunFile(self.folder.clone(), error));
        } else if self.file.was_disturbed() {
            self.warn(Warning::RunDisturbed(self.folder.clone()));
        }
    }

    /// A run that panicked has no `end`.
    pub(super) fn close(mut self, end: Option<End>) {
        // The row and the export need the run's length, but their warnings must come before the
        // file's last record.
        let end = end.map(Record::End);
        if let Some(end) = &end {
            self.analyse(end);
            self.summary.lock().record(end);
            self.with_export(|export| export.record(end));
        }
        self.file.release();
        self.flush();
        self.append_emissions();
        if let Some(warning) = self.with_prediction(Prediction::save) {
            self.warn(warning);
        }
        if let Some((dropped, warning)) = self.with_export(Export::finish) {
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
