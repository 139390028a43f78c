//! The parts of a summary that say why a step takes as long as it does, and what to change.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// One change that would make training faster. It is no finding, and fails nothing.
///
/// ```
/// # let summary = candle_meter_analysis::Summary::default();
/// for advice in summary.advice.iter().filter(|advice| advice.saving_percent > Some(10.0)) {
///     println!("{}: {}", advice.code, advice.message);
/// }
/// ```
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Advice {
    /// The rule that gave it, such as `allocator`.
    pub code: String,
    /// The layer in which it saves the most, if it is about layers.
    pub layer: Option<String>,
    /// The evidence, and what to change.
    pub message: String,
    /// The predicted saving if this alone is changed, as a share of the step. Unknown for advice that
    /// no benchmark has measured on this kind of device.
    pub saving_percent: Option<f64>,
    /// The environment variables that the message says to set.
    pub environment: BTreeMap<String, String>,
    /// The Rust code that the message refers to.
    pub example: Option<String>,
}

/// The settings and the kernel's work that a step's time depends on.
///
/// ```
/// # let summary = candle_meter_analysis::Summary::default();
/// let runtime = &summary.runtime;
/// if runtime.allowed_cpus.is_some_and(|cpus| runtime.threads as f64 > cpus.ceil()) {
///     println!("candle has more threads than the process has cores");
/// }
/// ```
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct RuntimeSummary {
    /// The threads of candle's CPU kernels.
    pub threads: usize,
    /// How many CPUs the process may keep busy.
    pub allowed_cpus: Option<f64>,
    /// How many it kept busy after the warm-up, which includes threads that spin while they wait.
    pub busy_cpus: Option<f64>,
    /// What candle was compiled with: `avx`, `neon`, `mkl`, `accelerate`, `cuda`, `metal`.
    pub candle_features: Vec<String>,
    /// On x86-64, whether the compiler could use AVX2 everywhere, as with `-C target-cpu=native`.
    pub targets_avx2: Option<bool>,
    /// `glibc` or `custom`. Known only on Linux with glibc.
    pub allocator: Option<String>,
    /// The environment variables that set threads and the allocator.
    pub variables: BTreeMap<String, u64>,
    /// The training thread's page faults in a mean step. Known only on Linux.
    pub page_faults: Option<f64>,
    /// Its time in the kernel in such a step.
    pub system_ms: Option<f64>,
}
