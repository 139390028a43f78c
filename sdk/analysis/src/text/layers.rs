//! The layer table of the report.

use candle_meter_record::{RESERVED_KIND, UNOWNED_PATH, sort};

use super::cell;
use super::layer_tree::{self, Line};
use crate::{Column, LayerSummary, Page, Table};

/// If a table has more lines than this, only the slowest are shown.
const MAX_LINES: usize = 40;

pub(super) fn write(page: &mut Page, title: &str, layers: &[LayerSummary]) {
    let whole_ms = layers.iter().map(|layer| layer.self_ms).sum();
    let lines = layer_tree::lines(layers, whole_ms);
    let mut totals: Vec<f64> = lines.iter().map(Line::total_ms).collect();
    sort::by(&mut totals, |a, b| b.total_cmp(a));
    // A parent costs at least as much as its child, so this never leaves an orphan.
    let min_ms = totals.get(MAX_LINES - 1).copied().unwrap_or(0.0);
    let shown = lines.iter().filter(|line| line.total_ms() >= min_ms);

    // The recompute column replaces the calls column, because there is no room for both.
    let recomputes = layers.iter().any(|layer| layer.recompute_ms.is_some());
    let columns = [
        ("share", 6),
        ("forward", 8),
        ("backward", 8),
        ("self", 8),
        if recomputes {
            ("recompute", 9)
        } else {
            ("calls", 6)
        },
        ("params", 7),
        ("retained", 10),
        ("energy", 7),
    ];
    let mut table = Table::new(
        Column::names(title, if recomputes { 29 } else { 32 }),
        columns,
    );
    for line in shown.take(MAX_LINES) {
        let name = match line.repeats {
            1 => line.label.clone(),
            repeats => format!("{} ×{repeats}", line.label),
        };
        let cells = std::iter::once(name).chain(figures(line, whole_ms, recomputes));
        table.row(cells).depth = line.depth;
    }
    page.table(table);
    if lines.len() > MAX_LINES {
        let hidden = lines.len() - MAX_LINES;
        page.paragraph(format!(
            "and {hidden} faster rows, which are in the JSON report"
        ));
    }
    if layers.iter().any(|layer| layer.inferred) {
        page.paragraph(
            "Some layers are inferred from the graph. Their forward times are apportioned.",
        );
    }
}

fn figures(line: &Line<'_>, whole_ms: f64, recomputes: bool) -> [String; 8] {
    let share = cell::share(line.total_ms(), whole_ms);
    let own = cell::millis(line.sum(|layer| Some(layer.self_ms)));
    let energy = cell::metric(line.sum(|layer| layer.energy_j), "J");
    let is_step_part =
        |layer: &&LayerSummary| layer.kind == RESERVED_KIND && layer.path != UNOWNED_PATH;
    if line.layers.iter().all(is_step_part) {
        let mut cells = <[String; 8]>::default();
        (cells[0], cells[3], cells[7]) = (share, own, energy);
        return cells;
    }
    let retained = line.sum(|layer| Some(layer.activation_bytes? as f64));
    [
        share,
        cell::millis(line.sum(|layer| Some(layer.forward_ms))),
        cell::millis(line.sum(|layer| layer.backward_ms)),
        own,
        match recomputes {
            true => cell::millis(line.sum(|layer| layer.recompute_ms)),
            false => cell::count(line.sum(|layer| Some(layer.calls))),
        },
        cell::count(line.sum(|layer| Some(layer.parameters? as f64))),
        cell::bytes(retained.map(|bytes| bytes as u64)),
        energy,
    ]
}
