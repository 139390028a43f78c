//! The attributes that traces and metrics share.

use std::sync::Arc;

use candle_meter_record::Run;
use opentelemetry::{InstrumentationScope, KeyValue};

pub(crate) const RUN: &str = "candle_meter.run";
pub(crate) const RANK: &str = "candle_meter.rank";
pub(crate) const PHASE: &str = "candle_meter.phase";
pub(crate) const STEP_KIND: &str = "candle_meter.step.kind";
pub(crate) const PART: &str = "candle_meter.part";
pub(crate) const LAYER: &str = "candle_meter.layer";
pub(crate) const BASIS: &str = "candle_meter.basis";

pub(crate) fn scope() -> InstrumentationScope {
    InstrumentationScope::builder("candle-meter")
        .with_version(env!("CARGO_PKG_VERSION"))
        .build()
}

/// Shared, so that each use of it copies no text.
pub(crate) fn text(key: &'static str, value: &str) -> KeyValue {
    KeyValue::new(key, Arc::<str>::from(value))
}

pub(crate) fn count(key: &'static str, value: impl TryInto<i64>) -> KeyValue {
    KeyValue::new(key, value.try_into().unwrap_or(i64::MAX))
}

/// What tells one process of one run from all others. Prometheus turns no attribute of a resource
/// into a label by default, so every point and every step carries these.
pub(crate) fn identity(run: &Run) -> [KeyValue; 2] {
    [text(RUN, run.label()), count(RANK, run.job.rank)]
}

/// Ours, unless the user has `chosen` another value.
pub(crate) fn resource(run: &Run, chosen: &[(String, String)]) -> Vec<KeyValue> {
    let ours = [
        ("service.name", Some(&run.name)),
        ("service.instance.id", Some(&run.id)),
        ("host.name", run.host.name.as_ref()),
    ];
    let ours = ours
        .into_iter()
        .filter_map(|(key, value)| Some(text(key, value?)));
    let is_free = |ours: &KeyValue| chosen.iter().all(|(key, _)| key != ours.key.as_str());
    let chosen = chosen
        .iter()
        .cloned()
        .map(|(key, value)| KeyValue::new(key, value));
    ours.filter(is_free).chain(chosen).collect()
}
