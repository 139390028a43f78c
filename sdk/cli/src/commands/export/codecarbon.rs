//! `export --to codecarbon`: writes a row of codecarbon's `emissions.csv` for each run.

use std::io;
use std::path::Path;

use candle_meter_codecarbon as codecarbon;
use candle_meter_codecarbon::Row;
use candle_meter_record::FindingCode::{self, EnergyGap, MissingRanks, NoGpuEnergy};
use candle_meter_report::StoredRun;

use crate::error::Error;
use crate::output;
use crate::stderr::log;

/// The findings which mean that a run's total energy is too low.
const GAPS: [FindingCode; 3] = [EnergyGap, NoGpuEnergy, MissingRanks];

pub(super) fn export(runs: &[StoredRun], file: Option<&Path>) -> Result<(), Error> {
    let rows = runs.iter().map(row).collect::<Result<Vec<_>, _>>()?;
    let Some(path) = file else {
        return output::write(None, |writer| {
            let table = codecarbon::table(&rows).map_err(io::Error::other)?;
            Ok(writer.write_all(&table)?)
        });
    };
    let added =
        codecarbon::append(path, &rows).map_err(|error| Error::Append(path.into(), error))?;
    if added < rows.len() {
        let (path, known) = (path.display(), rows.len() - added);
        log!("warning: {path} already has {known} of these runs, whose rows were left unchanged");
    }
    Ok(())
}

fn row(run: &StoredRun) -> Result<Row, Error> {
    let summary = run.summary();
    let name = &summary.name;
    if summary.energy.total_j.is_none() {
        return Err(Error::NoEnergy(summary.name));
    }
    if !summary.complete {
        log!("warning: the run {name:?} is incomplete, and its row covers only what it recorded");
    }
    let codes = summary.findings.iter().map(|finding| &finding.code);
    for gap in codes.filter(|code| GAPS.iter().any(|gap| *code == gap)) {
        log!("warning: the energy of the run {name:?} is too low: see {gap} in its report");
    }
    Ok(Row::of_job(run, &summary))
}
