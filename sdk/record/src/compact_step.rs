//! The compact form of a step that has no layer detail: a JSON array under the key `totals`. Most
//! lines of a long run are such steps, and field names would double their size.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::{Basis, DEFAULT_PHASE, Interval, Nanos, Number, Parts, Step, Values};

/// A step's index, start, parts, samples, tokens and loss, in that order.
#[derive(Serialize, Deserialize)]
pub(crate) struct CompactStep<'a>(
    u64,
    Nanos,
    Columns,
    Option<u64>,
    Option<u64>,
    Option<Number>,
    #[serde(default, skip_serializing_if = "Option::is_none")] Option<Extras<'a>>,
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

/// How the step differs from the common case: a training step on a CPU, in the default phase, with
/// its data loading marked. These fields have names, so that more can be added.
#[derive(Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
struct Extras<'a> {
    #[serde(skip_serializing_if = "Option::is_none")]
    phase: Option<Arc<str>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    training: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    data_basis: Option<Basis>,
    #[serde(skip_serializing_if = "Option::is_none")]
    host: Option<Columns>,
    /// The delay from the step's start on the host to its start on the device.
    #[serde(skip_serializing_if = "Option::is_none")]
    lag_ns: Option<Nanos>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    named: Cow<'a, BTreeMap<String, Number>>,
}

impl<'a> CompactStep<'a> {
    /// Returns `None` if the step has anything that the compact form cannot store.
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
            operators: None,
            detail_cost_ns: None,
            detail_weight: None,
            traceparent: None,
        } = step
        else {
            return None;
        };
        let lag_ns = ran.first().map(|first| first.start_ns - *start_ns);
        if !calls.is_empty()
            || !timeline.is_empty()
            || *ran != lagged_interval(*start_ns, lag_ns, parts)
        {
            return None;
        }
        let extras = Extras {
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
            Some(extras).filter(|extras| *extras != Extras::default()),
        ))
    }
}

impl From<CompactStep<'_>> for Step {
    fn from(
        CompactStep(index, start_ns, own, samples, tokens, loss, extras): CompactStep<'_>,
    ) -> Self {
        let (extras, own) = (extras.unwrap_or_default(), parts(own));
        Self {
            index,
            phase: extras.phase.unwrap_or_else(|| DEFAULT_PHASE.into()),
            start_ns,
            ran: lagged_interval(start_ns, extras.lag_ns, &own),
            training: extras.training.unwrap_or(true),
            parts: own,
            host: extras.host.map(parts),
            data_basis: extras.data_basis.unwrap_or(Basis::Measured),
            values: Values {
                samples,
                tokens,
                loss,
                named: extras.named.into_owned(),
            },
            ..Self::default()
        }
    }
}

fn lagged_interval(start_ns: Nanos, lag_ns: Option<Nanos>, parts: &Parts) -> Vec<Interval> {
    let interval = lag_ns.map(|lag_ns| Interval::lasting(start_ns + lag_ns, parts.total()));
    interval.into_iter().collect()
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
