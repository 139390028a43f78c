//! The trait that the HTTP and gRPC clients implement, with its requests and errors.

use std::error::Error;
use std::time::Duration;

use opentelemetry_proto::tonic::collector::metrics::v1::{
    ExportMetricsServiceRequest, ExportMetricsServiceResponse,
};
use opentelemetry_proto::tonic::collector::trace::v1::{
    ExportTraceServiceRequest, ExportTraceServiceResponse,
};

pub(super) const USER_AGENT: &str = concat!("candle-meter/", env!("CARGO_PKG_VERSION"));

pub(crate) struct Request {
    pub(crate) body: Body,
    /// The number of spans or data points in it.
    pub(crate) count: u64,
}

pub(crate) enum Body {
    Traces(ExportTraceServiceRequest),
    Metrics(ExportMetricsServiceRequest),
}

pub(crate) trait Transport {
    fn send(&mut self, body: &Body) -> Result<Rejected, Failure>;
}

/// A partial success: the server accepted the request, but rejected some of its spans or points.
#[derive(Default)]
pub(crate) struct Rejected {
    pub(crate) count: u64,
    /// The server's own message. It may echo a token, so it is redacted before it is shown.
    pub(crate) reason: String,
}

impl From<ExportTraceServiceResponse> for Rejected {
    fn from(response: ExportTraceServiceResponse) -> Self {
        let partial = response.partial_success.unwrap_or_default();
        Self {
            count: partial.rejected_spans.unsigned_abs(),
            reason: partial.error_message,
        }
    }
}

impl From<ExportMetricsServiceResponse> for Rejected {
    fn from(response: ExportMetricsServiceResponse) -> Self {
        let partial = response.partial_success.unwrap_or_default();
        Self {
            count: partial.rejected_data_points.unsigned_abs(),
            reason: partial.error_message,
        }
    }
}

impl Body {
    /// Advice for the user when the server does not support this signal.
    pub(super) fn how_to_turn_off(&self) -> &'static str {
        match self {
            Self::Traces(_) => "If it takes only metrics, set OTEL_TRACES_EXPORTER=none",
            Self::Metrics(_) => "If it takes only traces, set OTEL_METRICS_EXPORTER=none",
        }
    }
}

/// Why a request failed.
pub(crate) struct Failure {
    pub(crate) cause: String,
    /// The server's own message. It may echo a token, so it is redacted before it is shown.
    pub(crate) reason: String,
    pub(crate) retry: Retry,
}

/// Whether a failed request is worth sending again.
pub(crate) enum Retry {
    Never,
    /// Only this request is at fault, as with points that are too old. The next may be accepted.
    SkipRequest,
    Unreachable,
    /// The server is overloaded, and may have said how long to wait.
    Busy(Option<Duration>),
}

impl Failure {
    /// Uses the innermost error. The outer ones only say that a request failed, and show its full
    /// URL.
    pub(super) fn from_error(error: &dyn Error, retry: Retry) -> Self {
        let chain = std::iter::successors(Some(error), |&error| error.source());
        let cause = chain.last().unwrap_or(error).to_string();
        Self {
            cause,
            reason: String::new(),
            retry,
        }
    }
}
