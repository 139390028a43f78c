//! Sends each record of a live run to all its destinations: the summary, the run file, the export,
//! the forecast, the diagnostics and the program's [sinks](super::sinks).

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard};

use candle_meter_analysis::forecast::ForecastUpdate;
use candle_meter_analysis::{Diagnostics, Progress, Summarizer, Summary};
use candle_meter_codecarbon as codecarbon;
use candle_meter_codecarbon::Row;
use candle_meter_energy::SamplerEvent;
use candle_meter_record::clock::{self, Instant};
use candle_meter_record::{
    End, Finding, Nanos, OutOfMemory, Record, RecordSink as _, Run, RunWriter,
};

use super::export::Export;
use super::forecast::LiveForecast;
use super::sinks::UserSinks;
use crate::config::Settings;
use crate::memory::gauge;
use crate::sink::Sink;
use crate::sync::lock;
use crate::warning::{Logger, Warning};

/// The summary so far. It is shared so that `finish` can read it even if the worker hangs on the disk.
#[derive(Clone, Default)]
pub(super) struct SharedSummary {
    summarizer: Arc<Mutex<Summarizer>>,
    /// A copy, so that the training thread never waits for the summarizer, and when it was made.
    progress: Arc<Mutex<Option<(Progress, Instant)>>>,
}

impl SharedSummary {
    pub(super) fn get(&self) -> Summary {
        self.lock().summary()
    }

    /// With a backlog, the run has advanced since the copy, so less time is left. Without one, it
    /// may be pausing.
    pub(super) fn progress(&self, has_backlog: bool) -> Progress {
        let Some((mut progress, copied_at)) = lock(&self.progress).clone() else {
            return Progress::default();
        };
        if has_backlog {
            let age_s = clock::since(copied_at).as_secs_f64();
            let count_down = |left_s: f64| (left_s - age_s).max(0.0);
            progress.remaining_s = progress.remaining_s.map(|left| left.map(count_down));
        }
        progress
    }

    fn lock(&self) -> MutexGuard<'_, Summarizer> {
        lock(&self.summarizer)
    }
}

/// Does `work` on `part`. If that panics, as a program's own provider or subscriber may, `part` is
/// reset to its default and the rest of the run is recorded without it.
fn catch_panic<P: Default, T>(part: &mut P, work: impl FnOnce(&mut P) -> T) -> Option<T> {
    // What the panic may have left half changed is not used again.
    let outcome = catch_unwind(AssertUnwindSafe(|| work(part)));
    outcome.inspect_err(|_| *part = P::default()).ok()
}

/// The destinations that the builder sets up.
pub(crate) struct Destinations {
    pub(crate) export: Export,
    pub(crate) forecast: LiveForecast,
    pub(crate) sinks: Vec<Box<dyn Sink>>,
}

/// Everywhere that a live run's records and warnings go.
pub(crate) struct Output {
    summary: SharedSummary,
    file: RunWriter,
    export: Export,
    forecast: LiveForecast,
    sinks: UserSinks,
    folder: PathBuf,
    emissions_csv: Option<PathBuf>,
    diagnostics: Diagnostics,
    logger: Logger,
    /// The keys of the findings so far.
    reported: Vec<(String, &'static str)>,
    /// A warning about the settings. It waits for the run's header, which must be the first record.
    early_warning: Option<Warning>,
}

impl Output {
    pub(crate) fn new(folder: PathBuf, settings: &Settings, destinations: Destinations) -> Self {
        let energy = &settings.energy;
        let emissions_csv = energy.emissions_csv.clone().filter(|_| energy.enabled);
        let skipped = &energy.skipped;
        Self {
            summary: SharedSummary::default(),
            file: RunWriter::new(&folder, settings.job.job.rank),
            export: destinations.export,
            forecast: destinations.forecast,
            sinks: UserSinks::start(destinations.sinks),
            folder,
            // The program may change its directory before the run ends.
            emissions_csv: emissions_csv.map(|path| std::path::absolute(&path).unwrap_or(path)),
            diagnostics: Diagnostics::default(),
            logger: Logger::new(settings.quiet),
            reported: Vec::new(),
            early_warning: (!skipped.is_empty())
                .then(|| Warning::CodecarbonSetting(skipped.join("; "))),
        }
    }

    pub(super) fn summary(&self) -> SharedSummary {
        self.summary.clone()
    }

    /// The run's header.
    pub(super) fn run(&self) -> Run {
        self.summary.lock().run().clone()
    }

    pub(super) fn record(&mut self, record: &Record) {
        self.file.record(record);
        self.broadcast(record);
        self.analyse(record);
        if let Some(warning) = self.early_warning.take() {
            self.warn(warning);
        }
    }

    /// Gives a record to every destination except the run file, which gets `End` later than they
    /// do. Every record passes through here, so this is the place to call a new destination.
    fn broadcast(&mut self, record: &Record) {
        self.summary.lock().record(record);
        self.with_export(|export| export.record(record));
        self.sinks.record(record);
    }

    fn with_export<T: Default>(&mut self, work: impl FnOnce(&mut Export) -> T) -> T {
        let outcome = catch_panic(&mut self.export, work);
        self.or_warn(outcome, "The export")
    }

    fn with_forecast<T: Default>(&mut self, work: impl FnOnce(&mut LiveForecast) -> T) -> T {
        let outcome = catch_panic(&mut self.forecast, work);
        self.or_warn(outcome, "The forecast")
    }

    fn or_warn<T: Default>(&mut self, outcome: Option<T>, part: &'static str) -> T {
        outcome.unwrap_or_else(|| {
            self.warn(Warning::Panicked(part));
            T::default()
        })
    }

    fn analyse(&mut self, record: &Record) {
        let ForecastUpdate { forecast, slowdown } = self.with_forecast(|live| live.update(record));
        if let Some(forecast) = forecast {
            self.record(&Record::Forecast(forecast));
        }
        for finding in self.diagnostics.add(record).into_iter().chain(slowdown) {
            self.report(finding);
        }
    }

    pub(super) fn add_sensor_event(&mut self, event: SamplerEvent) {
        match event {
            SamplerEvent::Sensor(sensor) => self.record(&Record::Sensor(sensor)),
            SamplerEvent::Window(window) => self.record(&Record::Window(window)),
            SamplerEvent::SensorWarning(warning) => self.warn(Warning::Sensor(warning)),
        }
    }

    pub(super) fn warn(&mut self, warning: Warning) {
        self.report_once(warning.key().1, warning.finding());
    }

    pub(super) fn report(&mut self, finding: Finding) {
        self.report_once("", finding);
    }

    pub(super) fn report_shortage(&mut self, note: &OutOfMemory) {
        let finding = self.summary.lock().out_of_memory(note, false);
        self.report(finding);
    }

    /// Reports it unless a finding has had the same code and `cause`.
    pub(super) fn report_once(&mut self, cause: &'static str, finding: Finding) {
        let key = (finding.code.clone(), cause);
        if !self.reported.contains(&key) {
            self.reported.push(key);
            let emitted = catch_panic(&mut self.logger.subscriber, |subscriber| {
                subscriber.emit(&finding)
            });
            if emitted != Some(true) {
                self.logger.print(&finding);
            }
            self.record(&Record::Finding(finding));
            self.or_warn(emitted, "The program's `tracing` subscriber");
        }
    }

    /// The periodic work: checks on the destinations and on memory growth, and writes the run file.
    pub(super) fn tick(&mut self, elapsed: Nanos) {
        if let Some(warning) = self.with_export(|export| export.advance(elapsed)) {
            self.warn(warning);
        }
        if let Some(warning) = self.sinks.check() {
            self.warn(warning);
        }
        // Pages of code and of mapped data are resident too, but are no leak.
        let resident = gauge::anonymous_bytes().or_else(gauge::resident_bytes);
        if let Some(finding) =
            resident.and_then(|bytes| self.diagnostics.add_resident_memory(bytes))
        {
            self.report(finding);
        }
        self.flush();
    }

    fn flush(&mut self) {
        let progress = self.summary.lock().progress();
        *lock(&self.summary.progress) = Some((progress, clock::now()));
        if let Err(error) = self.file.flush() {
            self.warn(Warning::RunFile(self.folder.clone(), error));
        } else if self.file.was_disturbed() {
            self.warn(Warning::RunDisturbed(self.folder.clone()));
        }
    }

    /// Finishes every destination. `end` is `None` if the program panicked.
    pub(super) fn close(mut self, end: Option<End>) {
        // The emissions.csv row and the export need the run's length, but their warnings must come
        // before `End` in the file.
        let end = end.map(Record::End);
        if let Some(end) = &end {
            self.analyse(end);
            self.broadcast(end);
        }
        self.file.flush_downsampler();
        self.flush();
        self.append_emissions();
        if let Some(warning) = self.with_forecast(LiveForecast::save) {
            self.warn(warning);
        }
        if let Some((dropped, warning)) = self.with_export(Export::finish) {
            self.warn(warning);
            self.record(&Record::Dropped(dropped));
        }
        end.iter().for_each(|end| self.file.record(end));
        self.flush();
        // Only now, so that the file is complete if a sink reads it, or if the process is killed
        // during the wait.
        self.finish_sinks();
        // The summary has seen every step, and says how many of them the file lacks.
        let steps = self.file.missing_steps();
        self.summary.lock().record(&Record::dropped_steps(steps));
    }

    /// Findings about how the sinks ended follow `End` in the file. Readers accept them there.
    fn finish_sinks(&mut self) {
        if self.sinks.is_empty() {
            return;
        }
        let mut summary = self.summary.get();
        summary.dropped += self.file.missing_steps();
        for warning in self.sinks.finish(summary) {
            self.warn(warning);
            self.flush();
        }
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
