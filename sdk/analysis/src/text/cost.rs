//! The cost section of the report.

use candle_meter_record::{RESERVED_KIND, sort};

use super::cell;
use crate::{Column, Cost, CostPart, Page, Summary, Table};

const LISTED_LAYERS: usize = 5;

/// Adds the section on the `cost` of `run`.
pub fn write(page: &mut Page, cost: &Cost, run: &Summary) {
    page.section("Cost").paragraph(headline(cost, run.complete));
    let rates = [
        (cost.usd_per_million_tokens, "per million tokens"),
        (cost.usd_per_million_samples, "per million samples"),
    ];
    let rate = rates.into_iter().find(|(usd, _)| usd.is_some());
    let show = |usd| cell::usd(Some(usd));
    let final_usd = cost.final_usd.map(|usd| cell::estimate(usd, show));
    let figures = [
        final_usd.map(|usd| format!("{usd} by the end")),
        rate.map(|(usd, unit)| format!("{} {unit}", cell::usd(usd))),
        cost.idle_gpu_usd
            .map(|usd| format!("{} paid for an idle GPU", cell::usd(Some(usd)))),
    ];
    let figures: Vec<_> = figures.into_iter().flatten().collect();
    if !figures.is_empty() {
        page.paragraph(format!("{}.", figures.join(", ")));
    }
    let Some(total) = cost.total_usd else { return };

    let rows = run.training.layers.iter().zip(&cost.layers);
    let outermost = rows.filter(|(row, _)| {
        row.parent.is_none() && (row.kind != RESERVED_KIND || row.total_ms > 0.0)
    });
    let mut layers: Vec<_> = outermost.map(|(_, part)| part).collect();
    sort::by(&mut layers, |a, b| {
        b.usd.unwrap_or(0.0).total_cmp(&a.usd.unwrap_or(0.0))
    });
    layers.truncate(LISTED_LAYERS);
    for (title, parts) in [
        ("Cost of phases", cost.phases.iter().collect()),
        ("Costliest layers", layers),
    ] {
        let mut table = Table::new(Column::names(title, 32), [("amount", 10), ("share", 6)]);
        for CostPart { path, usd } in &parts {
            let share = usd.map_or(String::new(), |usd| cell::share(usd, total));
            table.row([path.clone(), cell::usd(*usd), share]);
        }
        if !parts.is_empty() {
            page.table(table);
        }
    }
}

fn headline(cost: &Cost, is_complete: bool) -> String {
    let tariff = &cost.tariff;
    if let Some(reason) = &tariff.unpriced {
        return format!("Cost: unknown, as {reason}.");
    }
    let rent = tariff.usd_per_hour.map(|usd| {
        let mut rent = format!("{} an hour", cell::usd(Some(usd)));
        if cost.machines > 1 {
            rent = format!("{} × {rent}", cost.machines);
        }
        rent.extend(tariff.machine.iter().map(|name| format!(" for `{name}`")));
        rent.extend(
            tariff
                .price_origin
                .iter()
                .map(|origin| format!(" ({origin})")),
        );
        rent
    });
    let power = tariff
        .usd_per_kwh
        .map(|usd| format!("{} a kWh", cell::usd(Some(usd))));
    let prices: Vec<_> = rent.into_iter().chain(power).collect();
    let prices = prices.join(" and ");
    match cost.total_usd {
        None => format!("Cost: unknown at {prices}, as the run has no energy readings."),
        total => format!(
            "Cost: {}{}, at {prices}.",
            cell::usd(total),
            if is_complete { "" } else { " so far" }
        ),
    }
}
