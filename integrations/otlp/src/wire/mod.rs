//! OTLP on the wire.

pub(crate) mod encode;
#[cfg(feature = "grpc")]
mod grpc;
mod http;

use std::error::Error;
use std::time::Duration;

use opentelemetry_proto::tonic::collector::metrics::v1::{
    ExportMetricsServiceRequest, ExportMetricsServiceResponse,
};
use opentelemetry_proto::tonic::collector::trace::v1::{
    ExportTraceServiceRequest, ExportTraceServiceResponse,
};

use crate::config::{Destination, Protocol};

const USER_AGENT: &str = concat!("candle-meter/", env!("CARGO_PKG_VERSION"));

pub(crate) struct Request {
    pub(crate) body: Body,
    /// Its spans or points.
    pub(crate) count: u64,
}

pub(crate) enum Body {
    Traces(ExportTraceServiceRequest),
    Metrics(ExportMetricsServiceRequest),
}

pub(crate) trait Transport {
    fn send(&mut self, body: &Body) -> Result<Rejected, Failure>;
}

/// The spans or points of a request that a server has not taken, though it took the request.
#[derive(Default)]
pub(crate) struct Rejected {
    pub(crate) count: u64,
    /// In the server's words, which may repeat a token.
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
    /// For a server that has no use for this signal.
    fn how_to_turn_off(&self) -> &'static str {
        match self {
            Self::Traces(_) => "If it takes only metrics, set OTEL_TRACES_EXPORTER=none",
            Self::Metrics(_) => "If it takes only traces, set OTEL_METRICS_EXPORTER=none",
        }
    }
}

pub(crate) struct Failure {
    pub(crate) cause: String,
    /// In the server's words, which may repeat a token.
    pub(crate) reason: String,
    pub(crate) retry: Retry,
}

pub(crate) enum Retry {
    Never,
    /// The fault is in this request, as with points that are too old. The next may be taken.
    OtherData,
    Unreachable,
    /// With how long the server asks to be left alone.
    Busy(Option<Duration>),
}

impl Failure {
    /// The outer errors say only that a request failed, and name its whole address.
    fn of(error: &dyn Error, retry: Retry) -> Self {
        let chain = std::iter::successors(Some(error), |&error| error.source());
        let cause = chain.last().unwrap_or(error).to_string();
        Self {
            cause,
            reason: String::new(),
            retry,
        }
    }
}

/// Only the first request touches the network.
pub(crate) fn connect(destination: &Destination) -> Result<Box<dyn Transport>, Failure> {
    Ok(match destination.protocol {
        Protocol::Http => Box::new(http::Http::new(destination)?),
        #[cfg(feature = "grpc")]
        Protocol::Grpc => Box::new(grpc::Grpc::new(destination)?),
    })
}
