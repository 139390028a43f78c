//! Sends OTLP over HTTP, as protobuf.

use std::error::Error;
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
use reqwest::{Url, redirect};

use super::tls;
use super::transport::{Body, Failure, Rejected, Retry, Transport, USER_AGENT};
use crate::config::Destination;

const GRPC_PORT: u16 = 4317;
const MAX_RESPONSE_BYTES: u64 = 1 << 16;

pub(super) struct Http {
    client: Client,
    url: Url,
    gzip: bool,
}

impl Http {
    pub(super) fn new(destination: &Destination) -> Result<Self, Failure> {
        Ok(Self {
            client: client(destination)
                .map_err(|error| Failure::from_error(&*error, Retry::Never))?,
            url: destination.url.clone(),
            gzip: destination.gzip,
        })
    }

    fn unreachable(&self, error: reqwest::Error) -> Failure {
        let mut failure = Failure::from_error(&error.without_url(), Retry::Unreachable);
        if self.url.port() == Some(GRPC_PORT) {
            failure.cause +=
                " (that is the gRPC port: set OTEL_EXPORTER_OTLP_PROTOCOL=grpc, or use 4318)";
        }
        failure
    }
}

fn client(destination: &Destination) -> Result<Client, Box<dyn Error>> {
    let mut builder = Client::builder()
        .user_agent(USER_AGENT)
        .default_headers(destination.headers.clone())
        .timeout(destination.timeout)
        .tls_backend_preconfigured(tls::client_config(destination)?)
        // A redirect could send the token to another host, or turn the POST into a GET.
        .redirect(redirect::Policy::none());
    // Clusters often set a proxy for all traffic, but a proxy cannot reach a collector on this
    // machine.
    if matches!(
        destination.url.host_str(),
        Some("localhost" | "127.0.0.1" | "[::1]")
    ) {
        builder = builder.no_proxy();
    }
    Ok(builder.build()?)
}

impl Transport for Http {
    fn send(&mut self, body: &Body) -> Result<Rejected, Failure> {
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
                let compressed =
                    gzip(&bytes).map_err(|error| Failure::from_error(&error, Retry::Never))?;
                request.header(CONTENT_ENCODING, "gzip").body(compressed)
            }
            false => request.body(bytes),
        };
        let mut response = request.send().map_err(|error| self.unreachable(error))?;
        // The status says whether the data was accepted, so an unreadable body is not an error.
        let mut response_body = Vec::new();
        let _ = (&mut response)
            .take(MAX_RESPONSE_BYTES)
            .read_to_end(&mut response_body);
        check_status(&response, &response_body, body)?;
        let rejected = match body {
            Body::Traces(_) => {
                ExportTraceServiceResponse::decode(&*response_body).map(Rejected::from)
            }
            Body::Metrics(_) => {
                ExportMetricsServiceResponse::decode(&*response_body).map(Rejected::from)
            }
        };
        Ok(rejected.unwrap_or_default())
    }
}

/// `google.rpc.Status`, the body of an OTLP error. Many servers send plain text instead.
#[derive(Message)]
struct Status {
    #[prost(string, tag = "2")]
    message: String,
}

fn gzip(bytes: &[u8]) -> std::io::Result<Vec<u8>> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(bytes)?;
    encoder.finish()
}

fn check_status(response: &Response, response_body: &[u8], body: &Body) -> Result<(), Failure> {
    let header = |name| response.headers().get(name)?.to_str().ok();
    let is_html = header(CONTENT_TYPE).is_some_and(|kind| kind.starts_with("text/html"));
    let (retry, advice) = match response.status().as_u16() {
        200..300 if is_html => (
            Retry::Never,
            " with a web page, so it is not an OTLP collector".into(),
        ),
        200..300 => return Ok(()),
        429 | 502..=504 => (
            Retry::Busy(header(RETRY_AFTER).and_then(parse_retry_after)),
            String::new(),
        ),
        400 | 409 | 413 | 422 | 500 => (Retry::SkipRequest, String::new()),
        401 | 403 => (
            Retry::Never,
            " (check the token in OTEL_EXPORTER_OTLP_HEADERS)".into(),
        ),
        404 | 405 | 501 => {
            let paths = "/v1/traces and /v1/metrics are appended to an endpoint that is set for both signals";
            (
                Retry::Never,
                format!(" ({paths}). {}", body.how_to_turn_off()),
            )
        }
        _ => (Retry::Never, String::new()),
    };
    let status = Status::decode(response_body)
        .ok()
        .filter(|status| !status.message.is_empty());
    let text = || {
        str::from_utf8(response_body)
            .ok()
            .filter(|_| !is_html)
            .map(String::from)
    };
    Err(Failure {
        cause: format!("it answered {}{advice}", response.status()),
        reason: status
            .map(|status| status.message)
            .or_else(text)
            .unwrap_or_default(),
        retry,
    })
}

/// `Retry-After` is either a number of seconds or a date.
fn parse_retry_after(text: &str) -> Option<Duration> {
    text.parse().ok().map(Duration::from_secs).or_else(|| {
        let date = jiff::fmt::rfc2822::parse(text).ok()?.timestamp();
        date.duration_since(Timestamp::now()).try_into().ok()
    })
}
