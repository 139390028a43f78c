//! `export --to optimum`: writes inference benchmarks in optimum-benchmark's CSV or JSON format.

use std::path::Path;

use candle_meter_formats::optimum;
use candle_meter_report::StoredRun;
use clap::ValueEnum;

use crate::error::Error;
use crate::output;

#[derive(Clone, Copy, ValueEnum)]
pub(super) enum Format {
    Csv,
    Json,
}

pub(super) fn export(
    runs: &[StoredRun],
    format: Option<Format>,
    file: Option<&Path>,
) -> Result<(), Error> {
    let summaries = runs.iter().map(|run| &run.first().summary);
    let mut benchmarks = Vec::new();
    for run in summaries.clone() {
        let missing = || Error::NoBenchmark(run.name.clone());
        benchmarks.push(run.inference.as_ref().ok_or_else(missing)?);
    }
    let Some(Format::Json) = format else {
        return output::write(file, |writer| optimum::table(&benchmarks, writer));
    };
    let reports: Vec<_> = (benchmarks.iter().zip(summaries))
        .map(|(benchmark, run)| optimum::report(benchmark, run.device == "cpu"))
        .collect();
    match &*reports {
        [one] => output::write_text(file, &output::json(one)?),
        several => output::write_text(file, &output::json(&several)?),
    }
}
