//! The part of a summary that describes an inference benchmark.

use std::collections::BTreeMap;

use candle_meter_record::{Basis, MemoryPeaks};
use serde::{Deserialize, Serialize};

use super::non_finite;

/// The results of an inference benchmark.
///
/// ```
/// # let summary = candle_meter_analysis::Summary::default();
/// if let Some(inference) = &summary.inference {
///     let median_ms = 1000.0 * inference.forward.latency_s.p50;
///     println!("a batch of {} takes {median_ms:.1} ms", inference.batch);
/// }
/// ```
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct InferenceSummary {
    /// How many requests were measured, after the warm-up.
    pub requests: usize,
    /// The number of samples in each request.
    pub batch: u64,
    /// The tokens generated for each sample. `None` if a request is one forward pass.
    pub new_tokens: Option<u64>,
    /// The arrival pattern of the requests, in words. `None` if they ran back to back.
    pub arrivals: Option<String>,
    /// The forward pass, with a sample as its unit. In text generation this is the prefill, and its
    /// latency is the time to the first token.
    pub forward: InferencePart,
    /// The generation of the tokens after the first, with a token as its unit.
    pub decode: Option<InferencePart>,
    /// Prefill and decode together, with a token as the unit.
    pub generate: Option<InferencePart>,
    /// The time from a request's arrival to its end, including its wait in the queue.
    pub response_s: Option<Latency>,
    /// The energy used while serving requests.
    pub active_energy_j: Option<f64>,
    /// The energy used while waiting for requests. No other figure here includes it.
    pub idle_energy_j: Option<f64>,
}

/// The figures of one part of a request. Its unit is a sample or a token.
///
/// ```
/// # let summary = candle_meter_analysis::Summary::default();
/// if let Some(decode) = summary.inference.and_then(|inference| inference.decode) {
///     println!("{:.0} tokens/s after the first", decode.throughput);
/// }
/// ```
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct InferencePart {
    /// Its time in one request.
    pub latency_s: Latency,
    /// Units per second.
    #[serde(deserialize_with = "non_finite::float")]
    pub throughput: f64,
    /// Joules per unit. Idle power is not subtracted.
    pub energy_j: Option<f64>,
    /// `energy_j` for each component, by name.
    #[serde(deserialize_with = "non_finite::map")]
    pub component_energy_j: BTreeMap<String, f64>,
    /// How the energy is known.
    pub energy_basis: Option<Basis>,
    /// Emissions per unit.
    pub kg_co2e: Option<f64>,
    /// The peak memory from the end of the warm-up to the end of this part.
    pub memory: MemoryPeaks,
}

/// A distribution of times in seconds. Percentiles are interpolated linearly between the two
/// nearest values.
///
/// ```
/// # let summary = candle_meter_analysis::Summary::default();
/// if let Some(response) = summary.inference.and_then(|inference| inference.response_s) {
///     assert!(response.p99 < 0.2, "over 1% of the requests take 200 ms or more");
/// }
/// ```
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Latency {
    /// The mean.
    #[serde(deserialize_with = "non_finite::float")]
    pub mean: f64,
    /// The median.
    #[serde(deserialize_with = "non_finite::float")]
    pub p50: f64,
    /// The 90th percentile.
    #[serde(deserialize_with = "non_finite::float")]
    pub p90: f64,
    /// The 95th percentile.
    #[serde(deserialize_with = "non_finite::float")]
    pub p95: f64,
    /// The 99th percentile.
    #[serde(deserialize_with = "non_finite::float")]
    pub p99: f64,
    /// The population standard deviation.
    #[serde(deserialize_with = "non_finite::float")]
    pub stdev: f64,
    /// The time of each request, in order. It is not serialized, so it is empty in a summary that
    /// was read from JSON.
    #[serde(skip)]
    pub values: Vec<f64>,
}
