use std::io;
use std::path::Path;

use candle_meter_codecarbon as codecarbon;
use candle_meter_codecarbon::Row;
use candle_meter_report::StoredRun;

use crate::error::Error;
use crate::output::deliver;
use crate::tell::tell;

/// The findings that mean that a total is too low.
const GAPS: [&str; 3] = ["energy-gap", "no-gpu-energy", "missing-ranks"];

pub(super) fn export(runs: &[StoredRun], output: Option<&Path>) -> Result<(), Error> {
    let rows = runs.iter().map(row).collect::<Result<Vec<_>, _>>()?;
    let Some(path) = output else {
        return deliver(None, |output| {
            let table = codecarbon::table(&rows).map_err(io::Error::other)?;
            Ok(output.write_all(&table)?)
        });
    };
    let added =
        codecarbon::append(path, &rows).map_err(|error| Error::Append(path.into(), error))?;
    if added < rows.len() {
        let (path, known) = (path.display(), rows.len() - added);
        tell!("warning: runs that {path} has already are left as they are: {known}");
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
        tell!("warning: the run {name:?} is incomplete, and its row covers only what it recorded");
    }
    let codes = summary.findings.iter().map(|finding| &*finding.code);
    for gap in codes.filter(|code| GAPS.contains(code)) {
        tell!("warning: the row of the run {name:?} lacks some energy: see its report's {gap}");
    }
    Ok(Row::of_job(run, &summary))
}
