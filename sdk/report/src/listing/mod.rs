//! A table of many runs, with a row for each. `row` reads one, `columns` says what is shown, and `query` sorts
//! and filters.

mod columns;
mod query;
mod row;
mod text;

use std::collections::BTreeSet;
use std::num::NonZero;
use std::path::PathBuf;
use std::sync::atomic::{AtomicUsize, Ordering};

use candle_meter_analysis::Page;
use candle_meter_record::{ReadError, find_runs};

pub(crate) use self::columns::{Cell, Column};
pub use self::query::{Filter, QueryError};
pub use self::row::Row;
use crate::stored_run::StoredRun;

/// More threads would wait for the disk.
const MAX_THREADS: usize = 8;

/// The rows of some runs.
pub struct Listing {
    /// The oldest comes first, until they are sorted.
    pub rows: Vec<Row>,
    /// The column that they are sorted by, as the user typed it.
    sorted_by: Option<String>,
}

impl Listing {
    /// All runs at or below these paths. One that cannot be read is a row too.
    pub fn read(paths: &[PathBuf]) -> Result<Self, ReadError> {
        let (mut runs, mut seen) = (Vec::new(), BTreeSet::new());
        for path in paths {
            let is_new =
                |run: &PathBuf| seen.insert(run.canonicalize().unwrap_or_else(|_| run.clone()));
            runs.extend(find_runs(path)?.into_iter().filter(is_new));
        }
        let next = AtomicUsize::new(0);
        let read_some = || {
            let paths = std::iter::from_fn(|| runs.get(next.fetch_add(1, Ordering::Relaxed)));
            paths.map(|path| Row::read(path)).collect::<Vec<_>>()
        };
        let threads = std::thread::available_parallelism()
            .map_or(1, NonZero::get)
            .min(MAX_THREADS);
        let mut rows: Vec<_> = std::thread::scope(|scope| {
            let readers: Vec<_> = (0..threads).map(|_| scope.spawn(read_some)).collect();
            let rows = readers.into_iter().map(|reader| reader.join());
            rows.flat_map(|rows| rows.unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
                .collect()
        });
        rows.sort_by(|a, b| {
            (a.started.is_none(), a.started, &a.path).cmp(&(
                b.started.is_none(),
                b.started,
                &b.path,
            ))
        });
        Ok(Self {
            rows,
            sorted_by: None,
        })
    }

    /// The rows of runs that have been read, in their order.
    pub fn of(runs: &[StoredRun]) -> Self {
        Self {
            rows: runs.iter().map(Row::of).collect(),
            sorted_by: None,
        }
    }

    /// Keeps the rows that pass all `filters`, in order of the column `sort`, or else of their start.
    pub fn select(
        &mut self,
        filters: &[Filter],
        sort: Option<&str>,
        is_reversed: bool,
    ) -> Result<(), QueryError> {
        let order = query::order(&self.rows, sort.unwrap_or("started"), is_reversed)?;
        let passes = filters
            .iter()
            .map(|filter| filter.apply(&self.rows))
            .collect::<Result<Vec<_>, _>>()?;
        let mut rows: Vec<_> = self.rows.drain(..).map(Some).collect();
        let kept = order
            .into_iter()
            .filter(|&index| passes.iter().all(|passes| passes[index]));
        self.rows = kept.filter_map(|index| rows[index].take()).collect();
        self.sorted_by = sort.map(String::from);
        Ok(())
    }

    /// The columns to show, with at most so many settings and values, and the one that the rows are sorted by.
    pub(crate) fn columns(&self, limits: [usize; 2]) -> Vec<Column<'_>> {
        let mut columns = Column::shown(&self.rows, limits);
        let sorted = self
            .sorted_by
            .as_ref()
            .and_then(|name| query::find(&self.rows, name).ok());
        let sorted =
            sorted.filter(|sorted| columns.iter().all(|column| column.name() != sorted.name()));
        columns.extend(sorted);
        columns
    }

    /// The table for a terminal or for Markdown.
    pub fn page(&self) -> Page {
        text::page(
            &self.rows,
            &self.columns(text::LIMITS),
            self.columns([usize::MAX; 2]).len(),
        )
    }

    /// A header and a line for each run, with every column, for a spreadsheet.
    pub fn cells(&self) -> Vec<Vec<String>> {
        text::cells(&self.rows)
    }
}
