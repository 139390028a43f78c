//! Feeds a live run's records to the OpenTelemetry exporter, and turns its problems into warnings.

pub(crate) use candle_meter_otlp::ExportOptions;
use candle_meter_otlp::{Config, Exporter, Mode, VariableError};
use candle_meter_record::{Dropped, Nanos, Record, RecordSink};

use crate::config::ExportSettings;
use crate::warning::Warning;

#[derive(Default)]
pub(crate) struct Export {
    /// Kept until the run's header arrives, which starts the exporter.
    config: Option<Config>,
    exporter: Option<Exporter>,
    setting_errors: Vec<VariableError>,
}

impl Export {
    pub(crate) fn new(mut choice: ExportOptions, settings: &ExportSettings) -> Self {
        if !settings.enabled {
            return Self::default();
        }
        choice.spans_per_second = settings.spans_per_second;
        let (config, setting_errors) = Config::read(choice, &|name| std::env::var(name).ok());
        Self {
            config,
            exporter: None,
            setting_errors,
        }
    }

    pub(crate) fn sends_traces(&self) -> bool {
        self.config.as_ref().is_some_and(Config::sends_traces)
    }

    pub(crate) fn record(&mut self, record: &Record) {
        if let Record::Run(run) = record {
            let start = |config| Exporter::start(&config, run, Mode::Live);
            self.exporter = self.config.take().map(start);
        }
        if let Some(exporter) = &mut self.exporter {
            exporter.record(record);
        }
    }

    /// Tells the exporter how long the run has lasted, and returns a warning if anything is wrong.
    pub(crate) fn advance(&mut self, elapsed: Nanos) -> Option<Warning> {
        if !self.setting_errors.is_empty() {
            let errors: Vec<_> = self
                .setting_errors
                .drain(..)
                .map(|error| error.to_string())
                .collect();
            return Some(Warning::ExportSetting(errors.join(". ")));
        }
        let exporter = self.exporter.as_mut()?;
        exporter.advance(elapsed);
        exporter.problem().map(Warning::Export)
    }

    /// Sends what is left. If something went wrong, returns what was lost and why.
    pub(crate) fn finish(&mut self) -> Option<(Dropped, Warning)> {
        let outcome = self.exporter.take()?.finish();
        let dropped = Dropped {
            spans: outcome.dropped_spans,
            metric_points: outcome.dropped_points,
            ..Dropped::default()
        };
        Some((dropped, Warning::Export(outcome.problem?)))
    }
}
