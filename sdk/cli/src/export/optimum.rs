use std::path::Path;

use candle_meter_formats::optimum;
use candle_meter_report::StoredRun;
use clap::ValueEnum;

use crate::error::Error;
use crate::output::{deliver, deliver_text, json};

#[derive(Clone, Copy, ValueEnum)]
pub(super) enum Format {
    Csv,
    Json,
}

pub(super) fn export(
    runs: &[StoredRun],
    format: Option<Format>,
    output: Option<&Path>,
) -> Result<(), Error> {
    let summaries = || runs.iter().map(|run| &run.first().summary);
    let benchmarks = summaries().map(|it| {
        it.inference
            .as_ref()
            .ok_or_else(|| Error::NoBenchmark(it.name.clone()))
    });
    let benchmarks = benchmarks.collect::<Result<Vec<_>, _>>()?;
    let Some(Format::Json) = format else {
        return deliver(output, |output| optimum::table(&benchmarks, output));
    };
    let reports = benchmarks
        .iter()
        .zip(summaries())
        .map(|(it, run)| optimum::report(it, run.device == "cpu"));
    match &*reports.collect::<Vec<_>>() {
        [one] => deliver_text(output, &json(one)?),
        several => deliver_text(output, &json(&several)?),
    }
}
