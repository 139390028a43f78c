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

use super::{Body, Failure, Rejected, Retry, Transport, USER_AGENT};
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
                let packed = gzip(&bytes).map_err(|error| Failure::of(&error, Retry::Never))?;
                request.header(CONTENT_ENCODING, "gzip").body(packed)
            }
            false => request.body(bytes),
        };
        let mut response = request.send().map_err(|error| self.unreachable(error))?;
        // The status says whether the data was taken, so an answer that cannot be read is no loss.
        let mut answer = Vec::new();
        let _ = (&mut response)
            .take(MAX_ANSWER_BYTES)
            .read_to_end(&mut answer);
        check(&response, &answer, body)?;
        let rejected = match body {
            Body::Traces(_) => ExportTraceServiceResponse::decode(&*answer).map(Rejected::from),
            Body::Metrics(_) => ExportMetricsServiceResponse::decode(&*answer).map(Rejected::from),
        };
        Ok(rejected.unwrap_or_default())
    }
}

/// `google.rpc.Status`, in which OTLP explains a failure. Many servers send plain text.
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

fn check(response: &Response, answer: &[u8], body: &Body) -> Result<(), Failure> {
    let header = |name| response.headers().get(name)?.to_str().ok();
    let is_a_page = header(CONTENT_TYPE).is_some_and(|kind| kind.starts_with("text/html"));
    let (retry, advice) = match response.status().as_u16() {
        200..300 if is_a_page => (
            Retry::Never,
            " with a web page, so it is no collector".into(),
        ),
        200..300 => return Ok(()),
        429 | 502..=504 => (
            Retry::Busy(header(RETRY_AFTER).and_then(wait)),
            String::new(),
        ),
        400 | 409 | 413 | 422 | 500 => (Retry::OtherData, String::new()),
        401 | 403 => (
            Retry::Never,
            " (check the token in OTEL_EXPORTER_OTLP_HEADERS)".into(),
        ),
        404 | 405 | 501 => {
            let paths = "an endpoint for both signals gets /v1/traces and /v1/metrics added";
            (
                Retry::Never,
                format!(" ({paths}). {}", body.how_to_turn_off()),
            )
        }
        _ => (Retry::Never, String::new()),
    };
    let status = Status::decode(answer)
        .ok()
        .filter(|status| !status.message.is_empty());
    let text = || {
        str::from_utf8(answer)
            .ok()
            .filter(|_| !is_a_page)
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

/// `Retry-After` is seconds or a date.
fn wait(text: &str) -> Option<Duration> {
    text.parse().ok().map(Duration::from_secs).or_else(|| {
        let date = jiff::fmt::rfc2822::parse(text).ok()?.timestamp();
        date.duration_since(Timestamp::now()).try_into().ok()
    })
}
