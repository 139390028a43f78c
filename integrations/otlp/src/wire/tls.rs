//! The TLS configuration of the HTTP client.
//!
//! reqwest's own needs aws-lc, which takes minutes to compile, or a process-wide default crypto
//! provider, which a library should not install. So the client is given a configuration that names
//! its provider, and that works whichever providers the rest of the program enables.

use std::error::Error;
use std::sync::Arc;

use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ClientConfig, RootCertStore};
use rustls_platform_verifier::BuilderVerifierExt;

use crate::config::Destination;

/// Trusts the destination's certificate authorities, or else the system's, and presents its client
/// certificate if it has one.
pub(super) fn client_config(destination: &Destination) -> Result<ClientConfig, Box<dyn Error>> {
    let builder =
        ClientConfig::builder_with_provider(provider()).with_safe_default_protocol_versions()?;
    let mut roots = RootCertStore::empty();
    let builder = match &destination.root_certificates {
        Some(pem) => {
            for certificate in certificates(pem)? {
                roots.add(certificate)?;
            }
            builder.with_root_certificates(roots)
        }
        // A minimal container has no system certificates, and plain HTTP must work without them.
        None if destination.url.scheme() == "http" => builder.with_root_certificates(roots),
        None => builder.with_platform_verifier()?,
    };
    let mut config = match &destination.identity {
        Some((chain, key)) => {
            // The parser's own error could quote a part of the key.
            let key = PrivateKeyDer::from_pem_slice(key)
                .map_err(|_| "the client key file has no unencrypted private key in PEM format")?;
            builder.with_client_auth_cert(certificates(chain)?, key)?
        }
        None => builder.with_no_client_auth(),
    };
    config.alpn_protocols = vec![b"http/1.1".to_vec()];
    Ok(config)
}

/// The provider that the program has installed as its default, or else ring. tonic does the same.
#[allow(
    deprecated,
    reason = "ring lacks post-quantum key exchange; a program that needs it installs aws-lc"
)]
fn provider() -> Arc<CryptoProvider> {
    let installed = CryptoProvider::get_default().cloned();
    installed.unwrap_or_else(|| Arc::new(rustls::crypto::ring::default_provider()))
}

fn certificates(pem: &[u8]) -> Result<Vec<CertificateDer<'static>>, &'static str> {
    let parsed: Result<_, _> = CertificateDer::pem_slice_iter(pem).collect();
    parsed.map_err(|_| "a certificate file is not valid PEM")
}
