pub(crate) use candle_meter_otlp::{Choice, current_traceparent};
use candle_meter_otlp::{Config, Exporter, Mistake, Mode};
use candle_meter_record::{Dropped, Nanos, Record, Sink};

use crate::settings::export::ExportSettings;
use crate::warning::Warning;

#[derive(Default)]
pub(crate) struct Export {
    /// Until the run's header comes, which starts the exporter.
    config: Option<Config>,
    exporter: Option<Exporter>,
    mistakes: Vec<Mistake>,
}

impl Export {
    pub(crate) fn new(mut choice: Choice, settings: &ExportSettings) -> Self {
        if !settings.enabled {
            return Self::default();
        }
        choice.spans_per_second = settings.spans_per_second;
        let (config, mistakes) = Config::read(choice, &|name| std::env::var(name).ok());
        Self {
            config,
            exporter: None,
            mistakes,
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

    /// Says that the run is this far, and returns what is wrong, if anything is.
    pub(crate) fn advance(&mut self, elapsed: Nanos) -> Option<Warning> {
        if !self.mistakes.is_empty() {
            let mistakes = self.mistakes.drain(..).map(|mistake| mistake.to_string());
            return Some(Warning::ExportSetting(
                mistakes.collect::<Vec<_>>().join(". "),
            ));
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
