//! Where one signal goes, and how.

use std::io::read_to_string;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use candle_meter_analysis::cell;
use candle_meter_record::{Secrets, files};
use percent_encoding::percent_decode_str;
use reqwest::Url;
use reqwest::header::{HeaderMap, HeaderName, HeaderValue};

use super::variables::{Mistake, Variables, pairs};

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

/// It is not `Debug`, as its address, headers and key are secrets.
#[derive(Clone)]
pub(crate) struct Destination {
    pub(crate) url: Url,
    pub(crate) protocol: Protocol,
    pub(crate) headers: HeaderMap,
    pub(crate) gzip: bool,
    pub(crate) timeout: Option<Duration>,
    /// In PEM, the authorities to trust in place of the system's.
    pub(crate) authorities: Option<Vec<u8>>,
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

/// The variables of one signal, whose own win over those for all signals.
struct Options<'a, 'v> {
    variables: &'a mut Variables<'v>,
    signal: Signal,
}

impl Destination {
    /// `None` if neither a variable nor the `program` names an endpoint, or if it cannot be used.
    pub(super) fn read(
        variables: &mut Variables<'_>,
        signal: Signal,
        program: Option<&str>,
    ) -> Option<Self> {
        let mut options = Options { variables, signal };
        let endpoint = options.text("ENDPOINT").or(program.map(String::from))?;
        let destination = options.destination(&endpoint);
        destination
            .map_err(|mistake| options.variables.report(mistake))
            .ok()
    }

    /// Whether a variable names an endpoint for the signal.
    pub(super) fn is_named(variables: &mut Variables<'_>, signal: Signal) -> bool {
        Options { variables, signal }.text("ENDPOINT").is_some()
    }

    /// Without the password, path or query, any of which may be a token.
    pub(crate) fn origin(&self) -> String {
        self.url.origin().ascii_serialization()
    }

    /// A server's words on one line, without anything that it may have had from us as a credential.
    pub(crate) fn quotable(&self, text: &str) -> String {
        let url = &self.url;
        let in_url = (url.path_segments().into_iter().flatten())
            .filter(|segment| !["v1", "traces", "metrics", "otlp", "api"].contains(segment))
            .chain([url.username()].into_iter().chain(url.password()))
            .chain(
                url.query()
                    .into_iter()
                    .flat_map(|query| query.split('&'))
                    .filter_map(|pair| pair.splitn(2, '=').last()),
            );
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

impl Options<'_, '_> {
    fn own_name(&self, option: &str) -> String {
        format!(
            "OTEL_EXPORTER_OTLP_{}_{option}",
            self.signal.name().to_uppercase()
        )
    }

    fn name(&self, option: &str) -> String {
        let own = Some(self.own_name(option)).filter(|own| self.variables.text(own).is_some());
        own.unwrap_or_else(|| format!("OTEL_EXPORTER_OTLP_{option}"))
    }

    fn text(&self, option: &str) -> Option<String> {
        self.variables.text(&self.name(option))
    }

    /// To go on without such an option would send the data elsewhere, or less safely, than asked.
    fn fatal(&self, option: &str, problem: &str) -> Mistake {
        Mistake {
            variable: self.name(option),
            problem: problem.to_owned(),
            is_fatal: true,
        }
    }

    fn destination(&mut self, endpoint: &str) -> Result<Destination, Mistake> {
        let protocol = self.protocol()?;
        let compressions = [("gzip", true), ("none", false)];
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
            gzip: self
                .variables
                .one_of(&self.name("COMPRESSION"), &compressions)
                == Some(true),
            timeout: Some(timeout.unwrap_or(DEFAULT_TIMEOUT)).filter(|timeout| !timeout.is_zero()),
            authorities: self.pem("CERTIFICATE")?,
            identity,
        })
    }

    fn protocol(&mut self) -> Result<Protocol, Mistake> {
        let options = [("http/protobuf", false), ("grpc", true)];
        match self.variables.one_of(&self.name("PROTOCOL"), &options) {
            #[cfg(feature = "grpc")]
            Some(true) => Ok(Protocol::Grpc),
            #[cfg(not(feature = "grpc"))]
            Some(true) => Err(self.fatal("PROTOCOL", "needs candle-meter's feature `otlp-grpc`")),
            _ => Ok(Protocol::Http),
        }
    }

    fn url(&mut self, endpoint: &str, protocol: Protocol) -> Result<Url, Mistake> {
        let is_http = protocol == Protocol::Http;
        let scheme = match self.variables.is_true(&self.name("INSECURE")) {
            _ if is_http || endpoint.contains("://") => "",
            true => "http://",
            false => "https://",
        };
        let mut url = url(&format!("{scheme}{endpoint}"))
            .ok_or_else(|| self.fatal("ENDPOINT", "must be a URL such as http://localhost:4318"))?;
        if is_http && self.name("ENDPOINT") != self.own_name("ENDPOINT") {
            let base = url.path().trim_end_matches('/');
            url.set_path(&format!("{base}/v1/{}", self.signal.name()));
        }
        Ok(url)
    }

    fn headers(&self) -> Result<HeaderMap, Mistake> {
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

    fn pem(&self, option: &str) -> Result<Option<Vec<u8>>, Mistake> {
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
