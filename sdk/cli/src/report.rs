use std::path::PathBuf;

use candle_meter_report::Summary;
use clap::{Args, ValueEnum};

use crate::error::Error;
use crate::output::deliver;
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
        let summaries = self.runs.read().map(|run| Ok(run?.summary()));
        let summaries = summaries.collect::<Result<Vec<_>, Error>>()?;
        let text = match (self.format, &*summaries) {
            (Format::Text, all) => Vec::from_iter(all.iter().map(Summary::to_string)).join("\n"),
            (Format::Json, [one]) => serde_json::to_string_pretty(one)? + "\n",
            (Format::Json, several) => serde_json::to_string_pretty(several)? + "\n",
        };
        deliver(text.as_bytes(), self.output)
    }
}
