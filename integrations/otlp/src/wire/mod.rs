//! Encodes OTLP requests, and sends them over HTTP or gRPC.

pub(crate) mod encode;
#[cfg(feature = "grpc")]
mod grpc;
mod http;
mod tls;
mod transport;

pub(crate) use self::transport::{Body, Failure, Rejected, Request, Retry, Transport};
use crate::config::{Destination, Protocol};

/// Creates the client for a destination. It does not use the network until the first request.
pub(crate) fn connect(destination: &Destination) -> Result<Box<dyn Transport>, Failure> {
    Ok(match destination.protocol {
        Protocol::Http => Box::new(http::Http::new(destination)?),
        #[cfg(feature = "grpc")]
        Protocol::Grpc => Box::new(grpc::Grpc::new(destination)?),
    })
}
