use std::path::PathBuf;

use candle_meter_report::{StoredRun, Summary};
use clap::Args;

use crate::error::Error;
use crate::output::{Format, deliver_text, file, json};
use crate::runs::Runs;

#[derive(Args)]
pub(crate) struct Report {
    /// How to print it. In JSON, several runs are an array
    #[arg(long, value_enum, ignore_case = true, default_value_t = Format::Text)]
    format: Format,
    /// Write to this file instead of standard output
    #[arg(long, short, value_name = "FILE")]
    output: Option<PathBuf>,
    #[command(flatten)]
    runs: Runs,
}

impl Report {
    pub(crate) fn run(self) -> Result<(), Error> {
        let summaries = Vec::from_iter(self.runs.read()?.iter().map(StoredRun::summary));
        let text = match (self.format, &*summaries) {
            (Format::Text, all) => Vec::from_iter(all.iter().map(Summary::to_string)).join("\n"),
            (Format::Json, [one]) => json(one)?,
            (Format::Json, several) => json(&several)?,
        };
        deliver_text(file(&self.output), &text)
    }
}
