//! Writes the steps, layers or operators of stored runs as CSV, with one observation in each row.
//! An unknown value is an empty cell.

use std::collections::BTreeSet;
use std::io::Write;

use candle_meter_analysis::{LayerSummary, OperatorSummary, ShapeSummary, Traced, cell};
use candle_meter_record::{Basis, Nanos, Parts, Run};
use candle_meter_report::{StoredRank, StoredRun, Visit};

use crate::WriteError;

/// A row's cells, each with its column's name.
type Cells<const N: usize> = [(&'static str, String); N];

/// Writes a row for every step, with a column for each number that the program recorded.
pub fn steps(runs: &[StoredRun], output: &mut dyn Write) -> Result<(), WriteError> {
    let mut values = BTreeSet::new();
    for StoredRank { summary, .. } in ranks(runs) {
        values.extend(summary.training.values.keys());
        for phase in &summary.phases {
            values.extend(phase.steps.values.keys());
        }
    }

    let mut table = csv::Writer::from_writer(output);
    let columns = names(key(&Run::default(), None)).chain(names(step_cells(None)));
    table.write_record(columns.chain(values.iter().map(|name| format!("value.{name}"))))?;
    for_each_step(runs, |run, traced| {
        let named = &traced.step.values.named;
        let values = values
            .iter()
            .map(|&name| number(named.get(name).map(|value| value.0)));
        let fixed = cells(key(run, Some(traced))).chain(cells(step_cells(Some(traced))));
        table.write_record(fixed.chain(values))
    })?;
    Ok(table.flush()?)
}

/// Writes a row for every layer of every detailed step, and for the time outside all layers.
pub fn layers(runs: &[StoredRun], output: &mut dyn Write) -> Result<(), WriteError> {
    let header = layer_cells(&LayerSummary::default());
    details(runs, output, header, |traced| {
        traced.rows().iter().map(layer_cells).collect()
    })
}

/// Writes a row for every operator in every layer of every detailed step.
pub fn operators(runs: &[StoredRun], output: &mut dyn Write) -> Result<(), WriteError> {
    let header = operator_cells("", &OperatorSummary::default());
    details(runs, output, header, |traced| {
        let mut rows = Vec::new();
        for layer in traced.rows() {
            let own = layer.operators.iter();
            rows.extend(own.map(|operator| operator_cells(&layer.path, operator)));
        }
        rows
    })
}

/// Writes a row for every shape of every operator of every detailed step.
pub fn shapes(runs: &[StoredRun], output: &mut dyn Write) -> Result<(), WriteError> {
    let header = shape_cells("", &ShapeSummary::default());
    details(runs, output, header, |traced| {
        let mut rows = Vec::new();
        for operator in traced.operators() {
            let shapes = shapes_of(&operator);
            rows.extend(shapes.iter().map(|shape| shape_cells(&operator.op, shape)));
        }
        rows
    })
}

/// Writes the `rows` of each step after its key. `header` is any row, for the columns' names.
fn details<const N: usize>(
    runs: &[StoredRun],
    output: &mut dyn Write,
    header: Cells<N>,
    rows: impl Fn(&Traced<'_>) -> Vec<Cells<N>>,
) -> Result<(), WriteError> {
    let mut table = csv::Writer::from_writer(output);
    table.write_record(names(key(&Run::default(), None)).chain(names(header)))?;
    for_each_step(runs, |run, traced| {
        let key = key(run, Some(traced));
        let mut rows = rows(traced).into_iter();
        rows.try_for_each(|row| table.write_record(cells(key.clone()).chain(cells(row))))
    })?;
    Ok(table.flush()?)
}

fn ranks(runs: &[StoredRun]) -> impl Iterator<Item = &StoredRank> {
    runs.iter().flat_map(StoredRun::ranks)
}

fn for_each_step(
    runs: &[StoredRun],
    mut write: impl FnMut(&Run, &Traced<'_>) -> csv::Result<()>,
) -> Result<(), WriteError> {
    ranks(runs).try_for_each(|rank| {
        rank.visit(|visit| match visit {
            Visit::Step(traced) => Ok(write(&rank.run, &traced)?),
            Visit::Record(_) => Ok(()),
        })
    })
}

/// The columns that join the tables. Pass no step to get only the columns' names.
fn key(run: &Run, traced: Option<&Traced<'_>>) -> Cells<6> {
    let step = traced.map(|traced| &traced.step);
    let start_s = step.map(|step| step.extent().start_ns.as_secs());
    [
        ("run", text(Some(run.label()))),
        ("rank", run.job.rank.to_string()),
        ("phase", text(step.map(|step| &*step.phase))),
        ("step", number(step.map(|step| step.index))),
        ("step_kind", text(step.map(|step| step.group().kind()))),
        ("start_s", number(start_s)),
    ]
}

/// The columns of a step. Pass no step to get only their names.
fn step_cells(traced: Option<&Traced<'_>>) -> Cells<16> {
    let step = traced.map(|traced| &traced.step);
    let (parts, values) = (step.map(|step| step.parts), step.map(|step| &step.values));
    let energy = traced.and_then(Traced::energy);
    let host_ns = step.and_then(|step| Some(step.host?.total()));
    let loss = values.and_then(|values| Some(values.loss?.0));
    let millis = |time: Option<Nanos>| number(time.map(Nanos::as_millis));
    let part_ms = |time: fn(Parts) -> Option<Nanos>| millis(parts.and_then(time));
    [
        ("detailed", number(step.map(|step| !step.calls.is_empty()))),
        ("slow", number(step.map(|step| step.slow))),
        ("step_ms", millis(parts.map(|parts| parts.total()))),
        ("data_ms", millis(parts.map(|parts| parts.data_ns))),
        ("forward_ms", part_ms(|parts| parts.forward_ns)),
        ("backward_ms", part_ms(|parts| parts.backward_ns)),
        ("optimizer_ms", part_ms(|parts| parts.optimizer_ns)),
        ("meter_ms", millis(parts.map(|parts| parts.meter_ns))),
        ("other_ms", millis(parts.map(|parts| parts.other_ns))),
        ("data_basis", text(step.map(|step| step.data_basis.name()))),
        ("host_ms", millis(host_ns)),
        ("energy_j", number(energy.map(|(joules, _)| joules))),
        ("energy_basis", text(energy.map(|(_, basis)| basis.name()))),
        ("samples", number(values.and_then(|values| values.samples))),
        ("tokens", number(values.and_then(|values| values.tokens))),
        ("loss", number(loss)),
    ]
}

fn layer_cells(row: &LayerSummary) -> Cells<18> {
    [
        ("path", text(Some(&row.path))),
        ("parent", text(row.parent.as_deref())),
        ("kind", text(Some(&row.kind))),
        ("calls", row.calls.to_string()),
        ("total_ms", row.total_ms.to_string()),
        ("self_ms", row.self_ms.to_string()),
        ("forward_ms", row.forward_ms.to_string()),
        ("backward_ms", number(row.backward_ms)),
        ("self_forward_ms", row.self_forward_ms.to_string()),
        ("self_backward_ms", number(row.self_backward_ms)),
        ("host_forward_ms", number(row.host_forward_ms)),
        ("host_backward_ms", number(row.host_backward_ms)),
        ("parameters", number(row.parameters)),
        ("activation_bytes", number(row.activation_bytes)),
        ("energy_j", number(row.energy_j)),
        ("self_energy_j", number(row.self_energy_j)),
        ("energy_basis", text(row.energy_basis.map(Basis::name))),
        ("inferred", row.inferred.to_string()),
    ]
}

fn operator_cells(path: &str, row: &OperatorSummary) -> Cells<8> {
    [
        ("path", text(Some(path))),
        ("op", text(Some(&row.op))),
        ("calls", row.calls.to_string()),
        ("total_ms", row.total_ms().to_string()),
        ("forward_ms", row.forward_ms.to_string()),
        ("backward_ms", row.backward_ms.to_string()),
        ("flops", number(row.flops)),
        ("bytes", number(row.bytes)),
    ]
}

fn shape_cells(op: &str, row: &ShapeSummary) -> Cells<8> {
    [
        ("op", text(Some(op))),
        ("shape", text(row.shape.as_deref())),
        ("calls", row.calls.to_string()),
        ("total_ms", (row.forward_ms + row.backward_ms).to_string()),
        ("forward_ms", row.forward_ms.to_string()),
        ("backward_ms", row.backward_ms.to_string()),
        ("flops", number(row.flops)),
        ("bytes", number(row.bytes)),
    ]
}

/// An operator's shapes. Untracked work has none, and gets one row so that the table adds up.
fn shapes_of(operator: &OperatorSummary) -> Vec<ShapeSummary> {
    if !operator.shapes.is_empty() {
        return operator.shapes.clone();
    }
    let mut whole = ShapeSummary::default();
    (whole.calls, whole.flops, whole.bytes) = (operator.calls, operator.flops, operator.bytes);
    (whole.forward_ms, whole.backward_ms) = (operator.forward_ms, operator.backward_ms);
    vec![whole]
}

fn names<const N: usize>(row: Cells<N>) -> impl Iterator<Item = String> {
    row.into_iter().map(|(name, _)| name.to_owned())
}

fn cells<const N: usize>(row: Cells<N>) -> impl Iterator<Item = String> {
    row.into_iter().map(|(_, cell)| cell)
}

fn text(text: Option<&str>) -> String {
    text.map(cell::spreadsheet).unwrap_or_default()
}

fn number(number: Option<impl ToString>) -> String {
    number.map(|number| number.to_string()).unwrap_or_default()
}
