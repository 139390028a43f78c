//! The layout that the comparisons of layers and of operators share.

use candle_meter_analysis::{Column, Table};

/// A table of both runs' times, and of the change in each pass and in one `other` figure.
pub(super) fn time_table(title: &str, other: &'static str) -> Table {
    let columns = [
        ("A", 8),
        ("B", 8),
        ("change", 9),
        ("forward", 8),
        ("backward", 8),
        (other, 8),
    ];
    Table::new(Column::names(title, 44), columns)
}
