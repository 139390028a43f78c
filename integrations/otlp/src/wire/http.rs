//! OTLP over HTTP.

use std::io::{Read, Write};
use std::time::Duration;

use flate2::Compression;
use flate2::write::GzEncoder;
use jiff::Timestamp;
use opentelemetry_proto::tonic::collector::metrics::v1::ExportMetricsServiceResponse;
use opentelemetry_proto::tonic::collector::trace::v1::ExportTraceServiceResponse;
use prost::Message;
use reqwest::blocking::{Client, Response};
use reqwest::header::{CONTENT_ENCODING, CONTENT_TYPE, RETRY_AFTER};
use reqwest::{Certificate, Identity, Url, redirect};

use super::{Body, Failure, Retry, Transport, USER_AGENT};
use crate::config::Destination;

const GRPC_PORT: u16 = 4317;
const MAX_ANSWER_BYTES: u64 = 1 << 16;

pub(super) struct Http {
    client: Client,
    url: Url,
    gzip: bool,
}

impl Http {
    pub(super) fn new(destination: &Destination) -> Result<Self, Failure> {
        Ok(Self {
            client: client(destination).map_err(|error| Failure::of(&error, Retry::Never))?,
            url: destination.url.clone(),
            gzip: destination.gzip,
        })
    }

    fn unreachable(&self, error: reqwest::Error) -> Failure {
        let mut failure = Failure::of(&error.without_url(), Retry::Unreachable);
        if self.url.port() == Some(GRPC_PORT) {
            failure.cause +=
                " (that is gRPC's port: set OTEL_EXPORTER_OTLP_PROTOCOL=grpc, or use 4318)";
        }
        failure
    }
}

fn client(destination: &Destination) -> reqwest::Result<Client> {
    let mut builder = Client::builder()
        .user_agent(USER_AGENT)
        .default_headers(destination.headers.clone())
        .timeout(destination.timeout)
        // A redirect would take the token to another host, or turn the POST into a GET.
        .redirect(redirect::Policy::none());
    // Clusters often set a proxy for everything, and it cannot reach this machine's own collector.
    if matches!(
        destination.url.host_str(),
        Some("localhost" | "127.0.0.1" | "[::1]")
    ) {
        builder = builder.no_proxy();
    }
    match &destination.authorities {
        Some(pem) => builder = builder.tls_certs_only(Certificate::from_pem_bundle(pem)?),
        // A bare container has no authorities, which must not stop plain HTTP.
        None if destination.url.scheme() == "http" => builder = builder.tls_certs_only([]),
        None => {}
    }
    if let Some((certificate, key)) = &destination.identity {
        builder = builder.identity(Identity::from_pem(&[&**certificate, key].join(&b'\n'))?);
    }
    builder.build()
}

impl Transport for Http {
    fn send(&mut self, body: &Body) -> Result<u64, Failure> {
        let bytes = match body {
            Body::Traces(request) => request.encode_to_vec(),
            Body::Metrics(request) => request.encode_to_vec(),
        };
        let request = self
            .client
            .post(self.url.clone())
            .header(CONTENT_TYPE, "application/x-protobuf");
        let request = match self.gzip {
            true => {
                let packed = gzip(&bytes).map_err(|error| Failure::of(&error, Retry::Never))?;
                request.header(CONTENT_ENCODING, "gzip").body(packed)
            }
            false => request.body(bytes),
        };
        let response = request.send().map_err(|error| self.unreachable(error))?;
        check(&response)?;

        // The status has said that the data was taken, so an answer that cannot be read is no loss.
        let mut answer = Vec::new();
        let _ = response.take(MAX_ANSWER_BYTES).read_to_end(&mut answer);
        let rejected = || match body {
            Body::Traces(_) => Some(
                ExportTraceServiceResponse::decode(&*answer)
                    .ok()?
                    .partial_success?
                    .rejected_spans,
            ),
            Body::Metrics(_) => {
                let response = ExportMetricsServiceResponse::decode(&*answer).ok()?;
                Some(response.partial_success?.rejected_data_points)
            }
        };
        Ok(rejected().unwrap_or(0).unsigned_abs())
    }
}

fn gzip(bytes: &[u8]) -> std::io::Result<Vec<u8>> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(bytes)?;
    encoder.finish()
}

fn check(response: &Response) -> Result<(), Failure> {
    let header = |name| response.headers().get(name)?.to_str().ok();
    let is_a_page = header(CONTENT_TYPE).is_some_and(|kind| kind.starts_with("text/html"));
    let (retry, advice) = match response.status().as_u16() {
        200..300 if is_a_page => (Retry::Never, " with a web page, so it is no collector"),
        200..300 => return Ok(()),
        429 | 502..=504 => (Retry::Busy(header(RETRY_AFTER).and_then(wait)), ""),
        401 | 403 => (
            Retry::Never,
            " (check the token in OTEL_EXPORTER_OTLP_HEADERS)",
        ),
        404 => (
            Retry::Never,
            " (an endpoint for both signals gets /v1/traces and /v1/metrics added)",
        ),
        _ => (Retry::Never, ""),
    };
    let cause = format!("it answered {}{advice}", response.status());
    Err(Failure { cause, retry })
}

/// `Retry-After` is seconds or a date.
fn wait(text: &str) -> Option<Duration> {
    text.parse().ok().map(Duration::from_secs).or_else(|| {
        let date = jiff::fmt::rfc2822::parse(text).ok()?.timestamp();
        date.duration_since(Timestamp::now()).try_into().ok()
    })
}
