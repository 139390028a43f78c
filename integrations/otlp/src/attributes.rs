//! The attribute keys and constructors that traces and metrics share.

use std::sync::Arc;

use candle_meter_record::Run;
use opentelemetry::{InstrumentationScope, KeyValue};

pub(crate) const RUN: &str = "candle_meter.run";
pub(crate) const RANK: &str = "candle_meter.rank";
pub(crate) const PHASE: &str = "candle_meter.phase";
pub(crate) const STEP_KIND: &str = "candle_meter.step.kind";
pub(crate) const PART: &str = "candle_meter.part";
pub(crate) const LAYER: &str = "candle_meter.layer";
pub(crate) const OPERATOR: &str = "candle_meter.operator";
pub(crate) const BASIS: &str = "candle_meter.basis";

/// Stands for all names beyond a limit.
const OVERFLOW_NAME: &str = "(more)";

pub(crate) fn scope() -> InstrumentationScope {
    InstrumentationScope::builder("candle-meter")
        .with_version(env!("CARGO_PKG_VERSION"))
        .build()
}

/// A text attribute. The value is reference-counted, so cloning it copies no text.
pub(crate) fn text(key: &'static str, value: &str) -> KeyValue {
    KeyValue::new(key, Arc::<str>::from(value))
}

/// A name that the program chose, or `None` for one that gets no series of its own.
pub(crate) fn name(key: &'static str, name: Option<Arc<str>>) -> KeyValue {
    name.map_or(KeyValue::new(key, OVERFLOW_NAME), |name| {
        KeyValue::new(key, name)
    })
}

pub(crate) fn count(key: &'static str, value: impl TryInto<i64>) -> KeyValue {
    KeyValue::new(key, value.try_into().unwrap_or(i64::MAX))
}

/// The attributes that identify one process of one run. Every point and every step carries them,
/// because by default Prometheus does not turn resource attributes into labels.
pub(crate) fn identity(run: &Run) -> [KeyValue; 2] {
    [text(RUN, run.label()), count(RANK, run.job.rank)]
}

/// The resource attributes: our defaults, and the user's `overrides`.
pub(crate) fn resource(run: &Run, overrides: &[(String, String)]) -> Vec<KeyValue> {
    let defaults = [
        ("service.name", Some(&run.name)),
        ("service.instance.id", Some(&run.id)),
        ("host.name", run.host.name.as_ref()),
    ];
    let defaults = defaults
        .into_iter()
        .filter_map(|(key, value)| Some(text(key, value?)));
    let is_kept = |default: &KeyValue| overrides.iter().all(|(key, _)| key != default.key.as_str());
    let overrides = overrides
        .iter()
        .cloned()
        .map(|(key, value)| KeyValue::new(key, value));
    defaults.filter(is_kept).chain(overrides).collect()
}
