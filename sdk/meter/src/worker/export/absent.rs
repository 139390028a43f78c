//! The stand-in for builds without the feature `otlp`. It only warns if an endpoint is set.

use candle_meter_record::{Dropped, Nanos, Record};

use crate::config::ExportSettings;
use crate::warning::Warning;

const ENDPOINTS: [&str; 3] = [
    "OTEL_EXPORTER_OTLP_ENDPOINT",
    "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT",
    "OTEL_EXPORTER_OTLP_METRICS_ENDPOINT",
];

#[derive(Default)]
pub(crate) struct ExportOptions {}

#[derive(Default)]
pub(crate) struct Export {
    warning: Option<Warning>,
}

impl Export {
    pub(crate) fn new(_: ExportOptions, settings: &ExportSettings) -> Self {
        let text = |name| {
            std::env::var(name)
                .unwrap_or_default()
                .trim()
                .to_lowercase()
        };
        let is_wanted = settings.enabled && text("OTEL_SDK_DISABLED") != "true";
        let endpoint = ENDPOINTS
            .into_iter()
            .find(|name| is_wanted && !text(name).is_empty());
        Self {
            warning: endpoint.map(Warning::NoExport),
        }
    }

    pub(crate) fn sends_traces(&self) -> bool {
        false
    }

    pub(crate) fn record(&mut self, _: &Record) {}

    pub(crate) fn advance(&mut self, _: Nanos) -> Option<Warning> {
        self.warning.take()
    }

    pub(crate) fn finish(&mut self) -> Option<(Dropped, Warning)> {
        None
    }
}
