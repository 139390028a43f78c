use std::path::PathBuf;

use candle_meter_report::{StoredRun, Summary};
use clap::{Args, ValueEnum};

use crate::error::Error;
use crate::output::{deliver, file};
use crate::runs::Runs;

#[derive(Args)]
pub(crate) struct Report {
    /// How to print it
    #[arg(long, value_enum, ignore_case = true, default_value_t = Format::Text)]
    format: Format,
    /// Write to this file instead of standard output
    #[arg(long, short, value_name = "FILE")]
    output: Option<PathBuf>,
    #[command(flatten)]
    runs: Runs,
}

#[derive(Clone, Copy, ValueEnum)]
enum Format {
    /// Tables that fit 100 columns
    Text,
    /// An object for one run, an array for several
    Json,
}

impl Report {
    pub(crate) fn run(self) -> Result<(), Error> {
        let summaries = Vec::from_iter(self.runs.read()?.iter().map(StoredRun::summary));
        let text = match (self.format, &*summaries) {
            (Format::Text, all) => Vec::from_iter(all.iter().map(Summary::to_string)).join("\n"),
            (Format::Json, [one]) => serde_json::to_string_pretty(one)? + "\n",
            (Format::Json, several) => serde_json::to_string_pretty(several)? + "\n",
        };
        deliver(file(&self.output), |output| {
            Ok(output.write_all(text.as_bytes())?)
        })
    }
}
