//! The table of runs as text, and as the cells of a spreadsheet.

use candle_meter_analysis::{self as analysis, Page, Table, cell};
use candle_meter_record::Basis;

use super::columns::Column;
use super::row::Row;

/// The most settings and values that get a column in a terminal.
pub(super) const LIMITS: [usize; 2] = [6, 4];
/// An id is not cut, as it is what a user passes to `report`.
const ID_WIDTH: usize = 100;
const TEXT_WIDTH: usize = 24;

/// `all_columns` is how many there would be without the limits.
pub(super) fn page(rows: &[Row], columns: &[Column<'_>], all_columns: usize) -> Page {
    let mut page = Page::default();
    if rows.is_empty() {
        page.paragraph("No run passes the filter. Without it, the table shows what there is.");
        return page;
    }
    let mut table =
        Table::of(
            columns
                .iter()
                .enumerate()
                .map(|(index, column)| match column.is_text() {
                    true => analysis::Column::names(
                        column.title(),
                        if index == 0 { ID_WIDTH } else { TEXT_WIDTH },
                    ),
                    false => analysis::Column::figures(column.title(), 0),
                }),
        );
    for row in rows {
        let text = |column: &Column<'_>| match column.cell(row) {
            Some(cell) if column.is_status() && row.trouble.is_some() => cell.text.to_uppercase(),
            Some(cell) => cell.text,
            None => "-".to_owned(),
        };
        table.row(columns.iter().map(text)).note = row.trouble.clone().unwrap_or_default();
    }
    table.fit_columns();
    page.table(table);
    if let hidden @ 1.. = all_columns - columns.len() {
        page.paragraph(format!(
            "{hidden} more columns are in the HTML, CSV and JSON formats."
        ));
    }
    if rows
        .iter()
        .any(|row| row.energy_basis == Some(Basis::Modelled))
    {
        page.paragraph("Energy is modelled in whole or in part, where no sensor could be read.");
    }
    page
}

pub(super) fn cells(rows: &[Row]) -> Vec<Vec<String>> {
    let columns = Column::all(rows);
    let text = |column: &Column<'_>, row: &Row| match (column, column.cell(row)) {
        (Column::Started, _) => row.started.map(|time| time.to_string()),
        (_, Some(own)) if own.text.parse::<f64>().is_ok() && column.is_text() => Some(own.text),
        (_, Some(own)) if column.is_text() => Some(cell::spreadsheet(&own.text)),
        (_, own) => Some(own?.number?.to_string()),
    };
    let line = |row| {
        columns
            .iter()
            .map(|column| text(column, row).unwrap_or_default())
            .collect()
    };
    let header = columns
        .iter()
        .map(|column| cell::spreadsheet(column.name()))
        .collect();
    [header].into_iter().chain(rows.iter().map(line)).collect()
}
