//! OTLP on the wire.

pub(crate) mod encode;
#[cfg(feature = "grpc")]
mod grpc;
mod http;

use std::error::Error;
use std::time::Duration;

use opentelemetry_proto::tonic::collector::metrics::v1::ExportMetricsServiceRequest;
use opentelemetry_proto::tonic::collector::trace::v1::ExportTraceServiceRequest;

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
    /// Returns how many spans or points the server says that it rejected.
    fn send(&mut self, body: &Body) -> Result<u64, Failure>;
}

pub(crate) struct Failure {
    /// It holds no text of the server's, which may repeat a token.
    pub(crate) cause: String,
    pub(crate) retry: Retry,
}

pub(crate) enum Retry {
    Never,
    Unreachable,
    /// With how long the server asks to be left alone.
    Busy(Option<Duration>),
}

impl Failure {
    /// The outer errors say only that a request failed, and name its whole address.
    fn of(error: &dyn Error, retry: Retry) -> Self {
        let chain = std::iter::successors(Some(error), |&error| error.source());
        let cause = chain.last().unwrap_or(error).to_string();
        Self { cause, retry }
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
