//! The builder's methods for the OpenTelemetry export, which need the feature `otlp`.

use std::fmt::Display;

use candle_meter_otlp::is_endpoint;
use candle_meter_otlp::opentelemetry::metrics::MeterProvider;
use candle_meter_otlp::opentelemetry::trace::{Tracer, TracerProvider};

use super::MeterBuilder;

/// The OpenTelemetry export.
impl MeterBuilder {
    /// Whether to send traces and metrics, if there is somewhere to send them
    /// (`CANDLE_METER_EXPORT`); on by default.
    ///
    /// ```
    /// # use candle_meter::Meter;
    /// let builder = Meter::builder("bert").export(false);
    /// ```
    pub fn export(mut self, export: bool) -> Self {
        self.settings.export.enabled = export;
        self
    }

    /// The collector, such as `http://localhost:4318` (`OTEL_EXPORTER_OTLP_ENDPOINT`). With none,
    /// the meter does not touch the network.
    ///
    /// ```
    /// # use candle_meter::Meter;
    /// let builder = Meter::builder("bert").otlp_endpoint("http://localhost:4318");
    /// ```
    pub fn otlp_endpoint(mut self, url: impl Into<String>) -> Self {
        let url = url.into();
        if !is_endpoint(&url) {
            // A mistyped address may still hold a password.
            self.refuse(
                "otlp_endpoint",
                "(not shown)",
                "a URL such as http://localhost:4318",
            );
        }
        self.export.endpoint = Some(url);
        self
    }

    /// How many spans to send in a second, on average (`CANDLE_METER_SPANS_PER_SECOND`); 500 by
    /// default. Unusually slow steps are sent regardless, so 0 sends only those.
    ///
    /// ```
    /// # use candle_meter::Meter;
    /// let builder = Meter::builder("bert").spans_per_second(100);
    /// ```
    pub fn spans_per_second(mut self, spans: impl TryInto<u64> + Display + Copy) -> Self {
        self.settings.export.spans_per_second = Some(self.count("spans_per_second", spans));
        self
    }

    /// Gives the traces to the program's own provider, in place of a collector. Shut it down after
    /// the meter has finished.
    ///
    /// ```
    /// # use candle_meter::{Meter, opentelemetry};
    /// let provider = opentelemetry::global::tracer_provider();
    /// let builder = Meter::builder("bert").tracer_provider(&provider);
    /// ```
    pub fn tracer_provider<P>(mut self, provider: &P) -> Self
    where
        P: TracerProvider<Tracer: Tracer<Span: Send + Sync + 'static> + Send + Sync + 'static>,
    {
        self.export.providers.set_tracer(provider);
        self
    }

    /// Gives the metrics to the program's own provider, in place of a collector. Shut it down after
    /// the meter has finished.
    ///
    /// ```
    /// # use candle_meter::{Meter, opentelemetry};
    /// # fn example(provider: impl opentelemetry::metrics::MeterProvider) {
    /// let builder = Meter::builder("bert").meter_provider(&provider);
    /// # }
    /// ```
    pub fn meter_provider(mut self, provider: &impl MeterProvider) -> Self {
        self.export.providers.set_meter(provider);
        self
    }
}
