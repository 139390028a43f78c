//! The table of the layers' norms.

use std::collections::BTreeSet;

use candle_meter_record::sort;

use crate::{Column, LayerSummary, Page, Table};

/// With more layers than this, only those at the extremes are shown.
const MAX_ROWS: usize = 8;

pub(super) fn write(page: &mut Page, layers: &[LayerSummary]) {
    let measured = || layers.iter().filter(|layer| layer.weight_norm.is_some());
    let parents: BTreeSet<_> = measured()
        .filter_map(|layer| layer.parent.as_ref())
        .collect();
    let mut rows: Vec<_> = measured()
        .filter(|layer| !parents.contains(&layer.path))
        .collect();
    let all = rows.len();
    if all > MAX_ROWS {
        let mut extremes = BTreeSet::new();
        for figure in [
            |row: &LayerSummary| row.gradient_norm,
            |row: &LayerSummary| row.update_ratio,
        ] {
            let mut order: Vec<_> = rows
                .iter()
                .filter_map(|row| Some((figure(row)?, &row.path)))
                .collect();
            sort::by(&mut order, |a, b| a.0.total_cmp(&b.0));
            let ends = order
                .iter()
                .take(MAX_ROWS / 4)
                .chain(order.iter().rev().take(MAX_ROWS / 4));
            extremes.extend(ends.map(|&(_, path)| path));
        }
        rows.retain(|row| extremes.contains(&row.path));
    }
    if rows.is_empty() {
        return;
    }
    let columns = [
        ("gradient norm", 14),
        ("weight norm", 12),
        ("update ratio", 13),
    ];
    let mut table = Table::new(Column::names("Health, mean of samples", 52), columns);
    for row in &rows {
        let figures =
            [row.gradient_norm, row.weight_norm, row.update_ratio].map(|figure| match figure {
                Some(0.0) => "0".to_owned(),
                Some(figure) => format!("{figure:.2e}"),
                None => "-".to_owned(),
            });
        table.row(std::iter::once(row.path.clone()).chain(figures));
    }
    page.section("Health").table(table);
    if all > rows.len() {
        page.paragraph(format!(
            "These have the lowest and highest gradients and updates of {all} layers."
        ));
    }
}
