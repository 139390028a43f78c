//! Picks the operators that account for a regression. This comes after the verdict, and never
//! changes it.
//!
//! The metric's own rise is already known. Operators are compared by their *shares* of the metric,
//! which do not depend on how fast a process was.

use std::collections::BTreeMap;

use candle_meter_record::UNTRACKED;

use super::matching::{BASE, HEAD};
use super::outcome::{Change, OperatorChange, OperatorStatus};
use crate::statistics::{mean, standard_error, t_critical};

/// An operator is not named for less than this fraction of the rise.
const MINOR: f64 = 0.2;
/// The named operators must together have this fraction of the rise.
const EXPLAINED: f64 = 0.5;
/// They must have grown this many times as much as the rest, in proportion.
const LEAD: f64 = 2.0;
/// An operator with this share of a metric accounts for its rise, even if the rest has risen too.
const DOMINANT: f64 = 0.9;
/// The probability that noise passes for a rise in an operator's share.
const RISK: f64 = 0.01;
/// A rise in a share must also be more than rounding.
const MIN_SHARE_RISE: f64 = 1e-6;
const MAX_VANISHED: usize = 3;

/// One operator's part in a metric.
#[derive(Default)]
pub(super) struct Shares {
    /// Whether each side has the operator at all.
    pub(super) is_present: [bool; 2],
    /// Its `[base, head]` shares in each pair. A count has only one, with no noise.
    pub(super) pairs: Vec<[f64; 2]>,
}

impl Shares {
    fn mean(&self, side: usize) -> f64 {
        mean(self.pairs.iter().map(|pair| pair[side]))
    }

    fn has_risen(&self) -> bool {
        let rises: Vec<_> = self.pairs.iter().map(|[base, head]| head - base).collect();
        let noise = match rises.len() {
            0 | 1 => 0.0,
            pairs => t_critical(RISK, pairs as f64 - 1.0) * standard_error(&rises),
        };
        mean(rises.into_iter()) > noise + MIN_SHARE_RISE
    }
}

/// The operators that account for `change`, the largest rise first, followed by any that have
/// vanished. It is empty if none stands out.
pub(super) fn pick(change: &Change, operators: &BTreeMap<&str, Shares>) -> Vec<OperatorChange> {
    let (base, rise) = (change.base, change.increase());
    let describe = |(&name, shares): (&&str, &Shares)| OperatorChange {
        op: name.to_owned(),
        status: match shares.is_present {
            _ if name == UNTRACKED => OperatorStatus::Changed,
            [false, _] => OperatorStatus::New,
            [_, false] => OperatorStatus::Vanished,
            _ => OperatorStatus::Changed,
        },
        base: shares.mean(BASE) * base,
        head: shares.mean(HEAD) * (base + rise),
    };
    let mut all: Vec<_> = operators.iter().map(describe).collect();
    all.sort_by(|a, b| b.rise().total_cmp(&a.rise()));

    // Where one operator has replaced another, the rises add up to more than the metric's.
    let rises: f64 = all.iter().map(|operator| operator.rise().max(0.0)).sum();
    let is_dominant = |operator: &OperatorChange| operator.base >= DOMINANT * base;
    let stands_out = |operator: &OperatorChange| {
        operator.rise() >= (MINOR - MIN_SHARE_RISE) * rises.max(rise)
            && (is_dominant(operator) || operators[&*operator.op].has_risen())
    };
    let (mut named, rest): (Vec<_>, Vec<_>) = all.into_iter().partition(stands_out);

    let total_rise =
        |operators: &[OperatorChange]| -> f64 { operators.iter().map(OperatorChange::rise).sum() };
    let rest_base = (base - named.iter().map(|operator| operator.base).sum::<f64>()).max(0.0);
    let rest_rise = rise - total_rise(&named);
    named.retain(|operator| {
        is_dominant(operator) || operator.rise() * rest_base >= LEAD * rest_rise * operator.base
    });
    if named.is_empty() || total_rise(&named) < EXPLAINED * rise {
        return Vec::new();
    }
    let largest_fall_first = rest.into_iter().rev();
    let vanished = largest_fall_first.filter(|other| other.status == OperatorStatus::Vanished);
    named.extend(vanished.take(MAX_VANISHED));
    named
}

/// The same for a count, from each side's counts by operator.
pub(super) fn pick_by_counts(
    change: &Change,
    counts: [&BTreeMap<String, u64>; 2],
) -> Vec<OperatorChange> {
    let mut operators = BTreeMap::<_, Shares>::new();
    for (side, total) in [(BASE, change.base), (HEAD, change.head)] {
        for (name, &count) in counts[side] {
            let shares = operators.entry(&**name).or_default();
            shares.is_present[side] = true;
            shares.pairs.resize(1, [0.0; 2]);
            shares.pairs[0][side] = count as f64 / total.max(1.0);
        }
    }
    let mut named = pick(change, &operators);
    for operator in &mut named {
        (operator.base, operator.head) = (operator.base.round(), operator.head.round());
    }
    named
}

impl OperatorChange {
    fn rise(&self) -> f64 {
        self.head - self.base
    }
}
