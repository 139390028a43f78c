//! The table of own time by kind of layer.

use super::cell;
use crate::{Column, Page, Steps, Table};

const MAX_LINES: usize = 5;

pub(super) fn write(page: &mut Page, steps: &Steps) {
    let (kinds, whole_ms) = (steps.kinds(), steps.breakdown_ms.total());
    if kinds.is_empty() {
        return;
    }
    let mut table = Table::new(
        Column::names("Kinds of layer, own ms per step", 32),
        [("share", 6), ("ms", 8)],
    );
    let rows = kinds
        .iter()
        .take(MAX_LINES)
        .filter(|kind| kind.self_ms > 0.0)
        .map(|kind| (kind.name, kind.self_ms));
    for (name, ms) in rows.chain([("whole step", whole_ms)]) {
        table.row([
            name.to_owned(),
            cell::share(ms, whole_ms),
            cell::millis(Some(ms)),
        ]);
    }
    page.section("Kinds of layer").table(table);
}
