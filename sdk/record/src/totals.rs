//! The short line of a step that has only its totals. A long run is mostly these, and their keys
//! would double its size.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::{Basis, DEFAULT_PHASE, Interval, Nanos, Number, Parts, Step, Values};

/// The index, start, parts, samples, tokens and loss.
#[derive(Serialize, Deserialize)]
pub(crate) struct Totals<'a>(
    u64,
    Nanos,
    Columns,
    Option<u64>,
    Option<u64>,
    Option<Number>,
    #[serde(default, skip_serializing_if = "Option::is_none")] Option<Rest<'a>>,
);

/// [`Parts`], in the order of its fields.
type Columns = (
    Nanos,
    Option<Nanos>,
    Option<Nanos>,
    Option<Nanos>,
    Nanos,
    Nanos,
);

/// Where it differs from a training step on a CPU, in the default phase and with its loading marked.
/// It has keys, so that more can be added.
#[derive(Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
struct Rest<'a> {
    #[serde(skip_serializing_if = "Option::is_none")]
    phase: Option<Arc<str>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    training: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    data_basis: Option<Basis>,
    #[serde(skip_serializing_if = "Option::is_none")]
    host: Option<Columns>,
    /// How long after its start the device began on it.
    #[serde(skip_serializing_if = "Option::is_none")]
    lag_ns: Option<Nanos>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    named: Cow<'a, BTreeMap<String, Number>>,
}

impl<'a> Totals<'a> {
    /// `None` if the step has more to say than fits.
    pub(crate) fn of(step: &'a Step) -> Option<Self> {
        // With no `..`, a new field cannot be forgotten here.
        let Step {
            index,
            phase,
            start_ns,
            ran,
            training,
            warmup: false,
            slow: false,
            parts,
            host,
            data_basis,
            values,
            calls,
            timeline,
            detail_cost_ns: None,
            detail_weight: None,
            traceparent: None,
        } = step
        else {
            return None;
        };
        let lag_ns = ran.first().map(|first| first.start_ns - *start_ns);
        if !calls.is_empty() || !timeline.is_empty() || *ran != unbroken(*start_ns, lag_ns, parts) {
            return None;
        }
        let rest = Rest {
            phase: (**phase != *DEFAULT_PHASE).then(|| phase.clone()),
            training: (!training).then_some(false),
            data_basis: Some(*data_basis).filter(|&basis| basis != Basis::Measured),
            host: host.map(columns),
            lag_ns,
            named: Cow::Borrowed(&values.named),
        };
        Some(Self(
            *index,
            *start_ns,
            columns(*parts),
            values.samples,
            values.tokens,
            values.loss,
            Some(rest).filter(|rest| *rest != Rest::default()),
        ))
    }
}

impl From<Totals<'_>> for Step {
    fn from(Totals(index, start_ns, own, samples, tokens, loss, rest): Totals<'_>) -> Self {
        let (rest, own) = (rest.unwrap_or_default(), parts(own));
        Self {
            index,
            phase: rest.phase.unwrap_or_else(|| DEFAULT_PHASE.into()),
            start_ns,
            ran: unbroken(start_ns, rest.lag_ns, &own),
            training: rest.training.unwrap_or(true),
            warmup: false,
            slow: false,
            parts: own,
            host: rest.host.map(parts),
            data_basis: rest.data_basis.unwrap_or(Basis::Measured),
            values: Values {
                samples,
                tokens,
                loss,
                named: rest.named.into_owned(),
            },
            calls: Vec::new(),
            timeline: Vec::new(),
            detail_cost_ns: None,
            detail_weight: None,
            traceparent: None,
        }
    }
}

fn unbroken(start_ns: Nanos, lag_ns: Option<Nanos>, parts: &Parts) -> Vec<Interval> {
    lag_ns
        .map(|lag_ns| Interval::lasting(start_ns + lag_ns, parts.total()))
        .into_iter()
        .collect()
}

fn columns(parts: Parts) -> Columns {
    (
        parts.data_ns,
        parts.forward_ns,
        parts.backward_ns,
        parts.optimizer_ns,
        parts.meter_ns,
        parts.other_ns,
    )
}

fn parts((data_ns, forward_ns, backward_ns, optimizer_ns, meter_ns, other_ns): Columns) -> Parts {
    Parts {
        data_ns,
        forward_ns,
        backward_ns,
        optimizer_ns,
        meter_ns,
        other_ns,
    }
}
