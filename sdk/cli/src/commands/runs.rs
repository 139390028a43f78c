//! `runs`: lists the runs in some folders, one in each row.

use std::path::PathBuf;

use candle_meter_report::listing::{Filter, Listing};
use candle_meter_report::{StoredRun, listing_html};
use clap::{Args, ValueEnum};

use crate::error::Error;
use crate::output;

/// A page with more rows has no report of each, which would make it too large to open.
const MAX_REPORTS: usize = 20;

#[derive(Clone, Copy, ValueEnum)]
enum Format {
    /// A plain text table
    Text,
    /// A JSON array with an object for each run
    Json,
    /// Markdown, for a pull request
    #[value(alias = "md")]
    Markdown,
    /// A self-contained HTML page with the runs' curves
    Html,
    /// A CSV table with every column
    Csv,
}

#[derive(Args)]
pub(crate) struct Runs {
    /// Folders that hold runs, or run folders
    #[arg(value_name = "FOLDER", default_value = "meter-runs")]
    folders: Vec<PathBuf>,
    /// Sort by this column, tag or recorded value, the lowest first [default: started]
    #[arg(long, value_name = "COLUMN")]
    sort: Option<String>,
    /// Put the highest first
    #[arg(long)]
    reverse: bool,
    /// Keep only the runs that meet a condition, such as batch=32, 'loss<2' or 'status!=ok'. Can be repeated
    #[arg(long, value_name = "CONDITION")]
    filter: Vec<Filter>,
    /// The output format [default: from the extension of --output, else text]
    #[arg(long, value_enum, ignore_case = true)]
    format: Option<Format>,
    /// Write to this file instead of standard output
    #[arg(long, short, value_name = "FILE")]
    output: Option<PathBuf>,
}

impl Runs {
    pub(crate) fn run(self) -> Result<(), Error> {
        let mut listing = Listing::read(&self.folders)?;
        listing.select(&self.filter, self.sort.as_deref(), self.reverse)?;
        let file = output::file(&self.output);
        let text = match output::format(self.format, &self.output) {
            Some(Format::Text) | None => listing.page().to_string(),
            Some(Format::Markdown) => listing.page().markdown(),
            Some(Format::Json) => output::json(&listing.rows)?,
            Some(Format::Html) => {
                let rows = listing
                    .rows
                    .iter()
                    .filter(|_| listing.rows.len() <= MAX_REPORTS);
                let runs: Vec<_> = rows
                    .filter_map(|row| StoredRun::open(&row.path).ok())
                    .collect();
                listing_html(&listing, &runs)
            }
            Some(Format::Csv) => candle_meter_input::csv_text(listing.cells()),
        };
        output::write_text(file, &text)
    }
}
