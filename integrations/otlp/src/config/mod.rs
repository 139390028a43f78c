//! The export's configuration: which signals are sent, where to and how often. It comes from the
//! program's choices and the standard `OTEL_*` variables.

mod destination;
mod variables;

use std::collections::BTreeMap;
use std::fmt::{self, Debug};
use std::sync::Arc;
use std::time::Duration;

use opentelemetry::global::BoxedTracer;
use opentelemetry::metrics::{Meter, MeterProvider};
use opentelemetry::trace::{SpanContext, Tracer, TracerProvider};

pub use self::destination::is_endpoint;
pub(crate) use self::destination::{Destination, Protocol, Signal};
pub use self::variables::VariableError;
use self::variables::{Variables, pairs};
use crate::metrics::Schedule;
use crate::{attributes, links};

const DEFAULT_SPANS_PER_SECOND: u32 = 500;
// These three differ from the specification's defaults, which suit a web server's few spans.
const DEFAULT_QUEUE_SPANS: usize = 1 << 16;
const DEFAULT_BATCH_SPANS: usize = 2048;
const DEFAULT_SPAN_DELAY: Duration = Duration::from_secs(1);

/// The export options that a program or a command line gives, in addition to the `OTEL_*`
/// variables.
#[derive(Default)]
pub struct ExportOptions {
    /// The collector, if no variable names one.
    pub endpoint: Option<String>,
    /// The most spans to send per second, on average.
    pub spans_per_second: Option<u32>,
    /// The program's own providers, which are used instead of a collector.
    pub providers: Providers,
}

/// A program's own OpenTelemetry providers.
#[derive(Clone, Default)]
pub struct Providers {
    tracer: Option<Arc<BoxedTracer>>,
    meter: Option<Meter>,
}

impl Providers {
    /// Sends the spans to `provider`.
    pub fn set_tracer<P>(&mut self, provider: &P)
    where
        P: TracerProvider<Tracer: Tracer<Span: Send + Sync + 'static> + Send + Sync + 'static>,
    {
        let tracer = provider.tracer_with_scope(attributes::scope());
        self.tracer = Some(Arc::new(BoxedTracer::new(Box::new(tracer))));
    }

    /// Sends the metrics to `provider`.
    pub fn set_meter(&mut self, provider: &impl MeterProvider) {
        self.meter = Some(provider.meter_with_scope(attributes::scope()));
    }
}

/// Where a signal goes: to a collector, or to the program's own provider.
#[derive(Clone)]
pub(crate) enum Route<P> {
    Otlp(Box<Destination>),
    Provider(P),
}

/// Everything that an [`Exporter`](crate::Exporter) needs to know.
#[derive(Clone)]
pub struct Config {
    pub(crate) traces: Option<Route<Arc<BoxedTracer>>>,
    pub(crate) metrics: Option<Route<Meter>>,
    pub(crate) resource: Vec<(String, String)>,
    /// The span of the program that started this process, from `TRACEPARENT`.
    pub(crate) link: Option<SpanContext>,
    /// The share of the steps that may have a trace.
    pub(crate) sampling: f64,
    pub(crate) spans_per_second: u32,
    pub(crate) queue_spans: usize,
    pub(crate) batch_spans: usize,
    pub(crate) span_delay: Duration,
    pub(crate) schedule: Schedule,
    /// Whether counters and histograms have only what is new since the last export.
    pub(crate) sends_deltas: bool,
}

impl Config {
    /// Reads the configuration, which is `None` if nothing is to be exported. Also returns the
    /// invalid variables, among those that were needed.
    pub fn read(
        choice: ExportOptions,
        lookup: &dyn Fn(&str) -> Option<String>,
    ) -> (Option<Self>, Vec<VariableError>) {
        let mistakes = Vec::new();
        let mut variables = Variables { lookup, mistakes };
        let config = Self::from_variables(choice, &mut variables);
        (config, variables.mistakes)
    }

    /// Whether traces have a destination.
    pub fn sends_traces(&self) -> bool {
        self.traces.is_some()
    }

    fn from_variables(choice: ExportOptions, variables: &mut Variables<'_>) -> Option<Self> {
        let is_disabled = variables.text("OTEL_SDK_DISABLED");
        if is_disabled.is_some_and(|text| text.eq_ignore_ascii_case("true")) {
            return None;
        }
        let Providers { tracer, meter } = choice.providers;
        let endpoint = choice.endpoint.as_deref();
        let traces = route(variables, Signal::Traces, tracer, endpoint);
        let metrics = route(variables, Signal::Metrics, meter, endpoint);
        if traces.is_none() && metrics.is_none() {
            return None;
        }
        // Read again only to warn of a value such as `1`, which the specification treats as false.
        variables.is_true("OTEL_SDK_DISABLED");

        let sampling = match traces {
            Some(Route::Otlp(_)) => sampling(variables),
            _ => 1.0,
        };
        let has_provider = matches!(metrics, Some(Route::Provider(_)));
        // `lowmemory` differs from `delta` only for asynchronous counters, and there are none.
        let temporalities = [("cumulative", false), ("delta", true), ("lowmemory", true)];
        let sends_deltas = matches!(metrics, Some(Route::Otlp(_)))
            && variables.one_of(
                "OTEL_EXPORTER_OTLP_METRICS_TEMPORALITY_PREFERENCE",
                &temporalities,
            ) == Some(true);
        let interval = variables.millis("OTEL_METRIC_EXPORT_INTERVAL");
        Some(Self {
            traces: traces.filter(|_| sampling > 0.0),
            metrics,
            resource: resource(variables),
            link: link(variables),
            sampling,
            spans_per_second: choice.spans_per_second.unwrap_or(DEFAULT_SPANS_PER_SECOND),
            queue_spans: variables
                .count("OTEL_BSP_MAX_QUEUE_SIZE")
                .unwrap_or(DEFAULT_QUEUE_SPANS),
            batch_spans: variables
                .count("OTEL_BSP_MAX_EXPORT_BATCH_SIZE")
                .unwrap_or(DEFAULT_BATCH_SPANS),
            span_delay: variables
                .millis("OTEL_BSP_SCHEDULE_DELAY")
                .unwrap_or(DEFAULT_SPAN_DELAY),
            schedule: Schedule::new(interval, has_provider),
            sends_deltas,
        })
    }
}

/// Shows no fields, as they can hold secrets.
impl Debug for Config {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Config").finish_non_exhaustive()
    }
}

fn route<P>(
    variables: &mut Variables<'_>,
    signal: Signal,
    provider: Option<P>,
    endpoint: Option<&str>,
) -> Option<Route<P>> {
    const OTHERS: [&str; 5] = ["console", "logging", "zipkin", "jaeger", "prometheus"];
    let parse_exporters = |list: &str| {
        let names: Vec<_> = list
            .split(',')
            .map(|name| name.trim().to_lowercase())
            .collect();
        let is_known =
            |name: &String| name == "otlp" || name == "none" || OTHERS.contains(&&**name);
        Some(names).filter(|names| names.iter().all(is_known))
    };
    if provider.is_none()
        && endpoint.is_none()
        && !Destination::has_endpoint_variable(variables, signal)
    {
        return None;
    }
    let name = format!("OTEL_{}_EXPORTER", signal.name().to_uppercase());
    let exporters = variables.read(&name, "`otlp` or `none`", parse_exporters);
    let has = |wanted: &str| {
        exporters
            .as_ref()
            .map(|names| names.iter().any(|name| name == wanted))
    };
    match provider {
        Some(_) if has("none") == Some(true) => None,
        Some(provider) => Some(Route::Provider(provider)),
        None if has("otlp") == Some(false) => None,
        None => Some(Route::Otlp(
            Destination::read(variables, signal, endpoint)?.into(),
        )),
    }
}

/// The share of steps to trace. A step has no parent, so `parentbased_X` is the same as `X`.
fn sampling(variables: &mut Variables<'_>) -> f64 {
    let sampler = |text: &str| match text.to_lowercase().trim_start_matches("parentbased_") {
        "always_on" => Some(Some(1.0)),
        "always_off" => Some(Some(0.0)),
        "traceidratio" => Some(None),
        _ => None,
    };
    let ratio = |text: &str| {
        text.parse()
            .ok()
            .filter(|ratio| (0.0..=1.0).contains(ratio))
    };
    let expected = "`always_on`, `always_off` or `traceidratio`";
    let fixed = variables
        .read("OTEL_TRACES_SAMPLER", expected, sampler)
        .unwrap_or(Some(1.0));
    fixed
        .or_else(|| variables.read("OTEL_TRACES_SAMPLER_ARG", "from 0 to 1", ratio))
        .unwrap_or(1.0)
}

fn resource(variables: &mut Variables<'_>) -> Vec<(String, String)> {
    let attributes = variables.read(
        "OTEL_RESOURCE_ATTRIBUTES",
        "a list such as `a=1,b=2`",
        pairs,
    );
    let service = variables
        .text("OTEL_SERVICE_NAME")
        .map(|name| ("service.name".to_owned(), name));
    // A later value replaces an earlier one with the same key.
    let by_key: BTreeMap<_, _> = attributes.into_iter().flatten().chain(service).collect();
    by_key.into_iter().collect()
}

fn link(variables: &mut Variables<'_>) -> Option<SpanContext> {
    let state = variables.text("TRACESTATE").unwrap_or_default();
    variables.read("TRACEPARENT", "a W3C traceparent", |parent| {
        links::parse(parent, state)
    })
}

#[cfg(test)]
mod tests;
