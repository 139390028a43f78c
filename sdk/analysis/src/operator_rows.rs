//! Builds the rows of the operator table from summed operators, so that they add up to the layers.

use std::collections::BTreeMap;

use candle_meter_record::{
    OperatorCost, OperatorSums, RESERVED_KIND, UNOWNED_PATH, UNTRACKED, sort,
};
use rustc_hash::FxHashMap;

use crate::layer_rows::{self, Layers};
use crate::{LayerSummary, OperatorSummary, ShapeSummary};

/// Divides the own time of each of the `rows` among its operators, and returns those of all rows.
pub(crate) fn add_to(
    rows: &mut [LayerSummary],
    layers: &Layers,
    sums: &OperatorSums,
) -> Vec<OperatorSummary> {
    if sums.steps == 0 {
        return Vec::new();
    }
    let mut by_path = FxHashMap::<String, Vec<OperatorSummary>>::default();
    for ((layer, name), cost) in &sums.by_layer {
        let path = layer_rows::declared(layers, *layer).path.clone();
        (by_path.entry(path).or_default()).push(mean(name, cost, sums.steps));
    }

    let mut all = BTreeMap::<String, OperatorSummary>::new();
    let has_operators =
        |row: &&mut LayerSummary| row.kind != RESERVED_KIND || row.path == UNOWNED_PATH;
    for row in rows.iter_mut().filter(has_operators) {
        let mut own = by_path.remove(&row.path).unwrap_or_default();
        let times = [row.self_forward_ms, row.self_backward_ms.unwrap_or(0.0)];
        scale(&mut own, times);
        for operator in &own {
            add(all.entry(operator.op.clone()).or_default(), operator);
        }
        row.operators = own;
    }

    let mut shapes = FxHashMap::<&str, Vec<OperatorSummary>>::default();
    for ((name, shape), cost) in &sums.by_shape {
        (shapes.entry(name).or_default()).push(mean(shape, cost, sums.steps));
    }
    let mut all: Vec<_> = all.into_values().collect();
    for operator in all.iter_mut().filter(|operator| operator.op != UNTRACKED) {
        let mut own = shapes.remove(&*operator.op).unwrap_or_default();
        scale(&mut own, [operator.forward_ms, operator.backward_ms]);
        operator.shapes = own.into_iter().map(as_shape).collect();
    }
    sort_by_time(&mut all);
    all
}

fn mean(name: &str, sum: &OperatorCost, steps: u64) -> OperatorSummary {
    let steps = steps as f64;
    let if_known = |work: f64| (sum.bytes > 0.0).then_some(work / steps);
    OperatorSummary {
        op: name.to_owned(),
        calls: sum.calls as f64 / steps,
        forward_ms: sum.forward_ns.as_millis() / steps,
        backward_ms: sum.backward_ns.as_millis() / steps,
        flops: if_known(sum.flops),
        bytes: if_known(sum.bytes),
        page_faults: Some(sum.page_faults as f64 / steps),
        ..OperatorSummary::default()
    }
}

/// Makes the forward and backward times of `rows` add up to `whole_ms`, and sorts them. A pass in
/// which they show no time is untracked.
fn scale(rows: &mut Vec<OperatorSummary>, whole_ms: [f64; 2]) {
    let passes: [fn(&mut OperatorSummary) -> &mut f64; 2] =
        [|row| &mut row.forward_ms, |row| &mut row.backward_ms];
    for (time, whole_ms) in passes.into_iter().zip(whole_ms) {
        let sum_ms: f64 = rows.iter_mut().map(|row| *time(row)).sum();
        if sum_ms > 0.0 {
            rows.iter_mut()
                .for_each(|row| *time(row) *= whole_ms / sum_ms);
        } else if whole_ms > 0.0 {
            let known = rows.iter().position(|row| row.op == UNTRACKED);
            let index = known.unwrap_or_else(|| {
                rows.push(mean(UNTRACKED, &OperatorCost::default(), 1));
                rows.len() - 1
            });
            *time(&mut rows[index]) = whole_ms;
        }
    }
    sort_by_time(rows);
}

fn add(sum: &mut OperatorSummary, more: &OperatorSummary) {
    let both = |a: Option<f64>, b: Option<f64>| a.into_iter().chain(b).reduce(|a, b| a + b);
    sum.op.clone_from(&more.op);
    sum.calls += more.calls;
    sum.forward_ms += more.forward_ms;
    sum.backward_ms += more.backward_ms;
    sum.flops = both(sum.flops, more.flops);
    sum.bytes = both(sum.bytes, more.bytes);
    sum.page_faults = both(sum.page_faults, more.page_faults);
}

/// For a row that is named after its shape.
fn as_shape(row: OperatorSummary) -> ShapeSummary {
    ShapeSummary {
        shape: Some(row.op).filter(|shape| !shape.is_empty() && shape != UNTRACKED),
        calls: row.calls,
        forward_ms: row.forward_ms,
        backward_ms: row.backward_ms,
        flops: row.flops,
        bytes: row.bytes,
    }
}

fn sort_by_time(rows: &mut [OperatorSummary]) {
    sort::by(rows, |a, b| b.total_ms().total_cmp(&a.total_ms()));
}
