//! The collector that one signal is sent to, read from the `OTEL_EXPORTER_OTLP_*` variables.

use std::io::read_to_string;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use candle_meter_analysis::cell;
use candle_meter_record::{Secrets, files};
use percent_encoding::percent_decode_str;
use reqwest::Url;
use reqwest::header::{HeaderMap, HeaderName, HeaderValue};

use super::variables::{VariableError, Variables, pairs};
use crate::problem::ExportError;

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_QUOTED_CHARS: usize = 400;
const MAX_HEADERS: usize = 100;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Signal {
    Traces,
    Metrics,
}

impl Signal {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Traces => "traces",
            Self::Metrics => "metrics",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Protocol {
    Http,
    #[cfg(feature = "grpc")]
    Grpc,
}

/// A collector, and how to talk to it. It has no `Debug`, as its URL, headers and key can be
/// secret.
#[derive(Clone)]
pub(crate) struct Destination {
    pub(crate) url: Url,
    pub(crate) protocol: Protocol,
    pub(crate) headers: HeaderMap,
    pub(crate) gzip: bool,
    pub(crate) timeout: Option<Duration>,
    /// In PEM, the certificate authorities to trust instead of the system's.
    pub(crate) root_certificates: Option<Vec<u8>>,
    /// In PEM, the client's certificate and its key.
    pub(crate) identity: Option<(Vec<u8>, Vec<u8>)>,
}

/// Whether `text` can be the address of a collector.
pub fn is_endpoint(text: &str) -> bool {
    url(text).is_some()
}

fn url(text: &str) -> Option<Url> {
    Url::parse(text)
        .ok()
        .filter(|url| matches!(url.scheme(), "http" | "https"))
}

/// Reads one signal's options. `OTEL_EXPORTER_OTLP_TRACES_X` overrides `OTEL_EXPORTER_OTLP_X`.
struct SignalVariables<'a, 'v> {
    variables: &'a mut Variables<'v>,
    signal: Signal,
}

impl Destination {
    /// Returns `None` if there is no endpoint, or if an option makes it unusable.
    pub(super) fn read(
        variables: &mut Variables<'_>,
        signal: Signal,
        default_endpoint: Option<&str>,
    ) -> Option<Self> {
        let mut options = SignalVariables { variables, signal };
        let endpoint = options
            .text("ENDPOINT")
            .or(default_endpoint.map(String::from))?;
        let destination = options.destination(&endpoint);
        destination
            .map_err(|mistake| options.variables.report(mistake))
            .ok()
    }

    /// Whether a variable names an endpoint for the signal.
    pub(super) fn has_endpoint_variable(variables: &mut Variables<'_>, signal: Signal) -> bool {
        SignalVariables { variables, signal }
            .text("ENDPOINT")
            .is_some()
    }

    /// The scheme, host and port. The password, path and query are left out, as each can hold a
    /// token.
    pub(crate) fn origin(&self) -> String {
        self.url.origin().ascii_serialization()
    }

    /// The problem to report when this destination does not accept a signal.
    pub(crate) fn refusal(&self, signal: Signal, cause: &str) -> ExportError {
        ExportError::Refused {
            origin: self.origin(),
            signal: signal.name(),
            cause: cause.to_owned(),
        }
    }

    /// Makes a server's message safe to show: one line, without any credential that we sent to it.
    pub(crate) fn redact(&self, text: &str) -> String {
        let url = &self.url;
        let query = url.query().into_iter().flat_map(|query| query.split('&'));
        let in_url = (url.path_segments().into_iter().flatten())
            .filter(|segment| !["v1", "traces", "metrics", "otlp", "api"].contains(segment))
            .chain([url.username()].into_iter().chain(url.password()))
            .chain(query.filter_map(|pair| pair.splitn(2, '=').last()));
        let in_headers = self
            .headers
            .values()
            .map(|value| String::from_utf8_lossy(value.as_bytes()));
        let mut secrets = Secrets::default();
        for sent in in_url.map(Into::into).chain(in_headers) {
            let token = sent.rsplit(' ').next().unwrap_or_default();
            let pair = BASE64_STANDARD
                .decode(token)
                .ok()
                .and_then(|pair| String::from_utf8(pair).ok());
            let decoded = percent_decode_str(token).decode_utf8_lossy();
            let forms = pair
                .iter()
                .flat_map(|pair| pair.splitn(2, ':'))
                .chain([token, &decoded]);
            forms.for_each(|form| secrets.add_sent(form));
        }
        let hidden = secrets.hide(text);
        let line = hidden.split_whitespace().collect::<Vec<_>>().join(" ");
        cell::printable(&line.chars().take(MAX_QUOTED_CHARS).collect::<String>())
    }
}

impl SignalVariables<'_, '_> {
    fn signal_specific_name(&self, option: &str) -> String {
        let signal = self.signal.name().to_uppercase();
        format!("OTEL_EXPORTER_OTLP_{signal}_{option}")
    }

    /// The name of the variable that sets `option` for this signal.
    fn name(&self, option: &str) -> String {
        let specific = Some(self.signal_specific_name(option))
            .filter(|specific| self.variables.text(specific).is_some());
        specific.unwrap_or_else(|| format!("OTEL_EXPORTER_OTLP_{option}"))
    }

    fn text(&self, option: &str) -> Option<String> {
        self.variables.text(&self.name(option))
    }

    /// An error that stops the signal, because ignoring the option would send the data to another
    /// place, or less securely, than the user asked.
    fn fatal(&self, option: &str, problem: &str) -> VariableError {
        VariableError {
            variable: self.name(option),
            problem: problem.to_owned(),
            is_fatal: true,
        }
    }

    fn destination(&mut self, endpoint: &str) -> Result<Destination, VariableError> {
        let protocol = self.protocol()?;
        let timeout = self.variables.millis(&self.name("TIMEOUT"));
        let identity = match (self.pem("CLIENT_CERTIFICATE")?, self.pem("CLIENT_KEY")?) {
            (Some(_), None) => return Err(self.fatal("CLIENT_KEY", "is missing")),
            (None, Some(_)) => return Err(self.fatal("CLIENT_CERTIFICATE", "is missing")),
            (certificate, key) => certificate.zip(key),
        };
        Ok(Destination {
            url: self.url(endpoint, protocol)?,
            protocol,
            headers: self.headers()?,
            gzip: self.gzip(),
            timeout: Some(timeout.unwrap_or(DEFAULT_TIMEOUT)).filter(|timeout| !timeout.is_zero()),
            root_certificates: self.pem("CERTIFICATE")?,
            identity,
        })
    }

    fn gzip(&mut self) -> bool {
        let options = [("gzip", true), ("none", false)];
        self.variables.one_of(&self.name("COMPRESSION"), &options) == Some(true)
    }

    fn protocol(&mut self) -> Result<Protocol, VariableError> {
        let options = [("http/protobuf", false), ("grpc", true)];
        match self.variables.one_of(&self.name("PROTOCOL"), &options) {
            #[cfg(feature = "grpc")]
            Some(true) => Ok(Protocol::Grpc),
            #[cfg(not(feature = "grpc"))]
            Some(true) => Err(self.fatal("PROTOCOL", "needs candle-meter's feature `otlp-grpc`")),
            _ => Ok(Protocol::Http),
        }
    }

    fn url(&mut self, endpoint: &str, protocol: Protocol) -> Result<Url, VariableError> {
        let is_http = protocol == Protocol::Http;
        let scheme = match self.variables.is_true(&self.name("INSECURE")) {
            _ if is_http || endpoint.contains("://") => "",
            true => "http://",
            false => "https://",
        };
        let mut url = url(&format!("{scheme}{endpoint}"))
            .ok_or_else(|| self.fatal("ENDPOINT", "must be a URL such as http://localhost:4318"))?;
        if is_http && self.name("ENDPOINT") != self.signal_specific_name("ENDPOINT") {
            let base = url.path().trim_end_matches('/');
            url.set_path(&format!("{base}/v1/{}", self.signal.name()));
        }
        Ok(url)
    }

    fn headers(&self) -> Result<HeaderMap, VariableError> {
        let header = |(name, value): (String, String)| {
            let mut value = HeaderValue::try_from(value).ok()?;
            value.set_sensitive(true);
            Some((HeaderName::try_from(name).ok()?, value))
        };
        let headers = pairs(&self.text("HEADERS").unwrap_or_default());
        let expected = "must be a list such as `Authorization=Basic%20TOKEN,X-Scope-OrgID=1`";
        let headers = headers.filter(|headers| headers.len() <= MAX_HEADERS);
        (headers.and_then(|headers| headers.into_iter().map(header).collect()))
            .ok_or_else(|| self.fatal("HEADERS", expected))
    }

    fn pem(&self, option: &str) -> Result<Option<Vec<u8>>, VariableError> {
        let read = |path: String| match files::open(path.as_ref()).and_then(read_to_string) {
            Ok(text) if text.contains("-----BEGIN ") => Ok(text.into_bytes()),
            Ok(_) => Err(self.fatal(option, "must name a file in PEM format")),
            Err(error) => Err(self.fatal(
                option,
                &format!("names a file that cannot be read ({error})"),
            )),
        };
        self.text(option).map(read).transpose()
    }
}
