//! The table of the numbers that the program recorded.

use candle_meter_record::LOSS;

use super::cell;
use crate::values::recorded_values;
use crate::{Column, Page, Summary, Table};

const MAX_ROWS: usize = 20;

/// Adds the table, unless there is only the loss, which the introduction has.
pub fn values(page: &mut Page, summary: &Summary) {
    let values = recorded_values(summary);
    if values.iter().all(|(name, _)| name == LOSS) {
        return;
    }
    let columns = ["first", "last"].map(|title| (title, 10));
    let mut table = Table::new(Column::names("Recorded values", 32), columns);
    for (name, series) in values.iter().take(MAX_ROWS) {
        let figures = [series.first, series.last].map(cell::value);
        table.row([name.clone()].into_iter().chain(figures));
    }
    page.section("Recorded values").table(table);
    if let Some(hidden @ 1..) = values.len().checked_sub(MAX_ROWS) {
        page.paragraph(format!("and {hidden} more, which are in the JSON report"));
    }
}
