//! Whether the collector would take a run.

use crate::config::{Route, Signal};
use crate::courier::refusal;
use crate::wire::{self, Body};
use crate::{Config, Problem};

/// Sends one request with nothing in it for each signal, which OTLP has a server accept. Returns
/// where each was taken, or why not.
pub fn check(config: &Config) -> Vec<Result<String, Problem>> {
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
            let answer = wire::connect(to).and_then(|mut transport| transport.send(&body));
            answer.map_err(|failure| refusal(to, signal, &failure.cause))?;
            Ok(format!("{} takes {}", to.origin(), signal.name()))
        })
        .collect()
}
