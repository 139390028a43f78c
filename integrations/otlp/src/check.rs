//! Checks that the configured collector accepts data, for `candle-meter doctor`.

use crate::config::{Config, Route, Signal};
use crate::problem::ExportError;
use crate::wire::{self, Body};

/// Sends an empty request for each signal, which OTLP requires a server to accept. Returns, for
/// each, a line that names the server or the reason for the failure.
pub fn check(config: &Config) -> Vec<Result<String, ExportError>> {
    let traces = match &config.traces {
        Some(Route::Otlp(to)) => Some((to, Signal::Traces, Body::Traces(Default::default()))),
        _ => None,
    };
    let metrics = match &config.metrics {
        Some(Route::Otlp(to)) => Some((to, Signal::Metrics, Body::Metrics(Default::default()))),
        _ => None,
    };
    let requests = traces.into_iter().chain(metrics);
    requests
        .map(|(to, signal, body)| {
            let response = wire::connect(to).and_then(|mut transport| transport.send(&body));
            response.map_err(|failure| to.refusal(signal, &failure.cause))?;
            Ok(format!("{} takes {}", to.origin(), signal.name()))
        })
        .collect()
}
