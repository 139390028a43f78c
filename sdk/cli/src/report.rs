use std::path::PathBuf;

use candle_meter_analysis::{Page, page};
use candle_meter_report::{StoredRun, compare, html};
use clap::{Args, ValueEnum};

use crate::error::Error;
use crate::output::{by_ending, deliver_text, file, json};
use crate::runs::Runs;

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Format {
    /// Tables that fit 100 columns
    Text,
    /// For programs. Several runs are an array
    Json,
    /// For a pull request
    #[value(alias = "md")]
    Markdown,
    /// One file with charts, which needs no network
    Html,
}

#[derive(Args)]
pub(crate) struct Report {
    /// How to print it. All but JSON compare two runs layer by layer [default: by the ending of
    /// --output, else text]
    #[arg(long, value_enum, ignore_case = true)]
    format: Option<Format>,
    /// Write to this file instead of standard output
    #[arg(long, short, value_name = "FILE")]
    output: Option<PathBuf>,
    #[command(flatten)]
    runs: Runs,
}

impl Report {
    pub(crate) fn run(self) -> Result<(), Error> {
        let runs = self.runs.read()?;
        let summaries: Vec<_> = runs.iter().map(StoredRun::summary).collect();
        let pages = |show: fn(&Page) -> String| match &*summaries {
            [a, b] => show(&compare([a, b])),
            all => all
                .iter()
                .map(|it| show(&page(it)))
                .collect::<Vec<_>>()
                .join("\n"),
        };
        let text = match (self.format.or_else(|| by_ending(&self.output)), &*summaries) {
            (Some(Format::Text) | None, _) => pages(Page::to_string),
            (Some(Format::Markdown), _) => pages(Page::markdown),
            (Some(Format::Html), _) => html(&runs)?,
            (Some(Format::Json), [one]) => json(one)?,
            (Some(Format::Json), several) => json(&several)?,
        };
        deliver_text(file(&self.output), &text)
    }
}
