//! The operator table of the report.

use candle_meter_record::{Basis, DeviceLimits};

use super::cell;
use crate::{Column, OperatorSummary, Page, Summary, Table};

/// Any further operators share one line.
const MAX_LINES: usize = 10;

pub(super) fn write(page: &mut Page, summary: &Summary) {
    let (operators, limits) = (&summary.training.operators, summary.device_limits);
    if operators.is_empty() {
        return;
    }
    let whole_ms = summary.training.breakdown_ms.total();
    let columns = [
        ("share", 6),
        ("forward", 8),
        ("backward", 8),
        ("calls", 8),
        ("achieved", 13),
        ("of limit", 8),
    ];
    let has_faults = operators.iter().any(|row| row.page_faults.is_some());
    let columns = columns
        .into_iter()
        .chain(has_faults.then_some(("faults", 8)));
    let mut table = Table::new(Column::names("Operators, ms per step", 32), columns);
    let times = |name: String, rows: &[OperatorSummary]| {
        let sum = |figure: fn(&OperatorSummary) -> f64| rows.iter().map(figure).sum::<f64>();
        [
            name,
            cell::share(sum(OperatorSummary::total_ms), whole_ms),
            cell::millis(Some(sum(|row| row.forward_ms))),
            cell::millis(Some(sum(|row| row.backward_ms))),
            cell::count(Some(sum(|row| row.calls))),
        ]
    };
    let (shown, rest) = operators.split_at(operators.len().min(MAX_LINES));
    for row in shown {
        let cells = times(row.op.clone(), std::slice::from_ref(row));
        table.row(
            cells
                .into_iter()
                .chain(rate(row, limits.unwrap_or_default()))
                .chain(has_faults.then(|| cell::count(row.page_faults.map(f64::round)))),
        );
    }
    if !rest.is_empty() {
        table.row(times(format!("{} more", rest.len()), rest));
    }
    let note = limits.and_then(describe).unwrap_or_default();
    (page.section("Operators").table(table))
        .paragraph(format!("Forward times are apportioned.{note}"));
}

/// The operator's rate, and its share of the limit. Of FLOP/s and bytes/s, it is the one that is
/// nearer to its limit.
fn rate(row: &OperatorSummary, limits: DeviceLimits) -> [String; 2] {
    let per_s =
        |work: Option<f64>| Some(1e3 * work? / row.total_ms()).filter(|rate| rate.is_finite());
    let (flops, bytes) = (per_s(row.flops), per_s(row.bytes));
    let flops_per_byte = limits.flops_per_s.zip(limits.bytes_per_s);
    let flops_per_byte = flops_per_byte.map_or(1.0, |(flops, bytes)| (flops / bytes).max(1.0));
    let (rate, unit, limit) = match flops > bytes.map(|bytes| bytes * flops_per_byte) {
        true => (flops, "FLOP/s", limits.flops_per_s),
        false => (bytes, "B/s", limits.bytes_per_s),
    };
    let share = cell::share(rate.unwrap_or(f64::NAN), limit.unwrap_or(f64::NAN));
    [cell::metric(rate, unit), share]
}

fn describe(limits: DeviceLimits) -> Option<String> {
    let rates = [(limits.flops_per_s, "FLOP/s"), (limits.bytes_per_s, "B/s")];
    let known = rates.into_iter().filter(|(rate, _)| rate.is_some());
    let rates: Vec<_> = known.map(|(rate, unit)| cell::metric(rate, unit)).collect();
    let source = match limits.basis {
        Basis::Measured => "measured",
        _ => "specified",
    };
    (!rates.is_empty()).then(|| format!(" This device reaches {} ({source}).", rates.join(" and ")))
}
