//! `report`: prints the summary of a run, a comparison of two, or a table of more.

use std::path::PathBuf;

use candle_meter_analysis::{Page, page};
use candle_meter_report::listing::Listing;
use candle_meter_report::{StoredRun, compare, compare_for_json, html};
use clap::{Args, ValueEnum};

use crate::args::runs::RunArgs;
use crate::error::Error;
use crate::output;

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Format {
    /// Plain text tables, at most 100 columns wide
    Text,
    /// JSON, for scripts. Several runs give an array
    Json,
    /// Markdown, for a pull request
    #[value(alias = "md")]
    Markdown,
    /// A self-contained HTML page with charts
    Html,
}

#[derive(Args)]
pub(crate) struct Report {
    /// The output format. Two runs are compared, and more are listed as in `runs`
    /// [default: from the extension of --output, else text]
    #[arg(long, value_enum, ignore_case = true)]
    format: Option<Format>,
    /// Write to this file instead of standard output
    #[arg(long, short, value_name = "FILE")]
    output: Option<PathBuf>,
    #[command(flatten)]
    runs: RunArgs,
}

impl Report {
    pub(crate) fn run(self) -> Result<(), Error> {
        let runs = self.runs.read()?;
        let summaries: Vec<_> = runs.iter().map(StoredRun::summary).collect();
        let pages = |show: fn(&Page) -> String| match &*summaries {
            [a, b] => show(&compare([a, b])),
            [one] => show(&page(one)),
            _ => show(
                Listing::of(&runs)
                    .page()
                    .paragraph("Give one run for its whole report, or two to compare them."),
            ),
        };
        let text = match (output::format(self.format, &self.output), &*summaries) {
            (Some(Format::Text) | None, _) => pages(Page::to_string),
            (Some(Format::Markdown), _) => pages(Page::markdown),
            (Some(Format::Html), _) => html(&runs),
            (Some(Format::Json), [one]) => output::json(one)?,
            (Some(Format::Json), [a, b]) => output::json(&compare_for_json([a, b]))?,
            (Some(Format::Json), several) => output::json(&several)?,
        };
        output::write_text(output::file(&self.output), &text)
    }
}
