//! The table of runs, as the page's script takes it.

use serde::Serialize;

use crate::history::History;
use crate::listing::{Cell, Column, Listing, Row};
use crate::stored_run::StoredRun;

/// The most settings and values that get a column.
const LIMITS: [usize; 2] = [32; 2];

#[derive(Serialize)]
pub(super) struct RunTable<'a> {
    columns: Vec<Header<'a>>,
    rows: Vec<RunRow<'a>>,
}

#[derive(Serialize)]
struct Header<'a> {
    title: &'a str,
    is_text: bool,
}

#[derive(Serialize)]
struct RunRow<'a> {
    id: &'a str,
    cells: Vec<Option<Cell>>,
    trouble: Option<&'a str>,
    history: &'a History,
    /// The index of its whole report.
    report: Option<usize>,
}

impl<'a> RunTable<'a> {
    pub(super) fn new(listing: &'a Listing, runs: &[StoredRun]) -> Self {
        let columns = listing.columns(LIMITS);
        let row = |row: &'a Row| RunRow {
            id: &row.run,
            cells: columns.iter().map(|column| column.cell(row)).collect(),
            trouble: row.trouble.as_deref(),
            history: &row.curves,
            report: runs.iter().position(|run| run.path() == row.path),
        };
        let header = |column: &Column<'a>| Header {
            title: column.title(),
            is_text: column.is_text(),
        };
        Self {
            rows: listing.rows.iter().map(row).collect(),
            columns: columns.iter().map(header).collect(),
        }
    }
}
