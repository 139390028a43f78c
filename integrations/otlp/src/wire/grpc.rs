//! Sends OTLP over gRPC, on a private tokio runtime.

use std::error::Error;
use std::time::Duration;

use opentelemetry_proto::tonic::collector::metrics::v1::metrics_service_client::MetricsServiceClient;
use opentelemetry_proto::tonic::collector::trace::v1::trace_service_client::TraceServiceClient;
use tokio::runtime::{self, Runtime};
use tonic::codec::CompressionEncoding;
use tonic::metadata::MetadataMap;
use tonic::transport::{Certificate, Channel, ClientTlsConfig, Endpoint, Identity};
use tonic::{Code, Extensions, Request, Status};
use tonic_types::StatusExt;

use super::transport::{Body, Failure, Rejected, Retry, Transport, USER_AGENT};
use crate::config::Destination;

pub(super) struct Grpc {
    runtime: Runtime,
    endpoint: Endpoint,
    channel: Option<Channel>,
    metadata: MetadataMap,
    gzip: bool,
    timeout: Duration,
}

impl Grpc {
    pub(super) fn new(destination: &Destination) -> Result<Self, Failure> {
        let fatal = |error: &dyn Error| Failure::from_error(error, Retry::Never);
        let runtime = runtime::Builder::new_current_thread().enable_all().build();
        Ok(Self {
            runtime: runtime.map_err(|error| fatal(&error))?,
            endpoint: endpoint(destination).map_err(|error| fatal(&error))?,
            channel: None,
            metadata: MetadataMap::from_headers(destination.headers.clone()),
            gzip: destination.gzip,
            timeout: destination.timeout.unwrap_or(Duration::MAX),
        })
    }

    fn request<T: Clone>(&self, message: &T) -> Request<T> {
        let metadata = self.metadata.clone();
        Request::from_parts(metadata, Extensions::default(), message.clone())
    }

    async fn export(&self, channel: Channel, body: &Body) -> Result<Rejected, Status> {
        Ok(match body {
            Body::Traces(traces) => {
                let mut client = TraceServiceClient::new(channel);
                if self.gzip {
                    client = client.send_compressed(CompressionEncoding::Gzip);
                }
                let response = client.export(self.request(traces)).await?;
                response.into_inner().into()
            }
            Body::Metrics(metrics) => {
                let mut client = MetricsServiceClient::new(channel);
                if self.gzip {
                    client = client.send_compressed(CompressionEncoding::Gzip);
                }
                let response = client.export(self.request(metrics)).await?;
                response.into_inner().into()
            }
        })
    }
}

fn endpoint(destination: &Destination) -> Result<Endpoint, tonic::transport::Error> {
    let endpoint = Endpoint::from_shared(destination.origin())?.user_agent(USER_AGENT)?;
    if destination.url.scheme() == "http" {
        return Ok(endpoint);
    }
    // tonic uses the process's default crypto provider if there is one, and ring otherwise.
    let mut tls = match &destination.root_certificates {
        Some(pem) => ClientTlsConfig::new().ca_certificate(Certificate::from_pem(pem)),
        None => ClientTlsConfig::new().with_native_roots(),
    };
    if let Some((certificate, key)) = &destination.identity {
        tls = tls.identity(Identity::from_pem(certificate, key));
    }
    endpoint.tls_config(tls)
}

impl Transport for Grpc {
    fn send(&mut self, body: &Body) -> Result<Rejected, Failure> {
        let _guard = self.runtime.enter();
        // A connection is reused only after a success, as one that has failed may hang.
        let channel = self
            .channel
            .take()
            .unwrap_or_else(|| self.endpoint.connect_lazy());
        let export = tokio::time::timeout(self.timeout, self.export(channel.clone(), body));
        let response = self.runtime.block_on(export);
        let response =
            response.map_err(|timeout| Failure::from_error(&timeout, Retry::Unreachable))?;
        let rejected = response.map_err(|status| failure(&status, body))?;
        self.channel = Some(channel);
        Ok(rejected)
    }
}

fn failure(status: &Status, body: &Body) -> Failure {
    // A status has a source only if the client made it, from a connection error.
    if let Some(error) = status.source() {
        return Failure::from_error(error, Retry::Unreachable);
    }
    let retry_after = status
        .get_details_retry_info()
        .and_then(|info| info.retry_delay);
    let turn_off = format!(". {}", body.how_to_turn_off());
    let (retry, advice) = match status.code() {
        Code::Cancelled
        | Code::DeadlineExceeded
        | Code::Aborted
        | Code::OutOfRange
        | Code::Unavailable
        | Code::DataLoss => (Retry::Busy(retry_after), ""),
        Code::ResourceExhausted if retry_after.is_some() => (Retry::Busy(retry_after), ""),
        Code::Unauthenticated | Code::PermissionDenied => (
            Retry::Never,
            " (check the token in OTEL_EXPORTER_OTLP_HEADERS)",
        ),
        Code::InvalidArgument | Code::FailedPrecondition => (Retry::SkipRequest, ""),
        Code::Unimplemented => (Retry::Never, &*turn_off),
        _ => (Retry::Never, ""),
    };
    Failure {
        cause: format!(
            "it answered with the gRPC status {:?}{advice}",
            status.code()
        ),
        reason: status.message().to_owned(),
        retry,
    }
}
