//! The short line of a step that has only its totals. A long run is mostly these, and their keys
//! would double its size.

use std::borrow::Cow;
use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::{Basis, Interval, Nanos, Number, Parts, Step, Values};

/// The phase, index, start, whether it trains, the data's basis, parts, samples, tokens and loss.
#[derive(Serialize, Deserialize)]
pub(crate) struct Totals<'a>(
    #[serde(borrow)] Cow<'a, str>,
    u64,
    Nanos,
    bool,
    Basis,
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

/// What only some steps have. It has keys, so that more can be added.
#[derive(Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
struct Rest<'a> {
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
        } = step
        else {
            return None;
        };
        let lag_ns = ran.first().map(|first| first.start_ns - *start_ns);
        if !calls.is_empty() || !timeline.is_empty() || *ran != unbroken(*start_ns, lag_ns, parts) {
            return None;
        }
        let rest = Rest {
            host: host.map(columns),
            lag_ns,
            named: Cow::Borrowed(&values.named),
        };
        Some(Self(
            Cow::Borrowed(phase),
            *index,
            *start_ns,
            *training,
            *data_basis,
            columns(*parts),
            values.samples,
            values.tokens,
            values.loss,
            Some(rest).filter(|rest| *rest != Rest::default()),
        ))
    }
}

impl From<Totals<'_>> for Step {
    fn from(totals: Totals<'_>) -> Self {
        let Totals(phase, index, start_ns, training, data_basis, own, samples, tokens, loss, rest) =
            totals;
        let (rest, own) = (rest.unwrap_or_default(), parts(own));
        Self {
            index,
            phase: phase.into(),
            start_ns,
            ran: unbroken(start_ns, rest.lag_ns, &own),
            training,
            warmup: false,
            slow: false,
            parts: own,
            host: rest.host.map(parts),
            data_basis,
            values: Values {
                samples,
                tokens,
                loss,
                named: rest.named.into_owned(),
            },
            calls: Vec::new(),
            timeline: Vec::new(),
            detail_cost_ns: None,
        }
    }
}

fn unbroken(start_ns: Nanos, lag_ns: Option<Nanos>, parts: &Parts) -> Vec<Interval> {
    Vec::from_iter(lag_ns.map(|lag_ns| Interval::lasting(start_ns + lag_ns, parts.total())))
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
