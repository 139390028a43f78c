//! Prints a [`Ranking`] as text.

use std::collections::BTreeSet;
use std::fmt::{self, Display, Formatter};

use candle_meter_analysis::{Column, Page, Table, cell};
use candle_meter_record::PriceOrigin;

use super::ranking::{Candidate, Goal, Ranking, TimeBasis};

const MAX_LISTED: usize = 12;
const COLUMNS: [(&str, usize); 6] = [
    ("cost", 8),
    ("time", 9),
    ("±", 4),
    ("busy", 4),
    ("CO2e", 7),
    ("$/h", 10),
];

impl Display for Ranking {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let mut page = Page::default();
        let Self { steps, batch, .. } = self;
        let work = format!("{steps} steps of {batch} samples ({})", self.model);
        if let Some(best) = self.shapes.first() {
            self.add_verdict(best, &work, &mut page);
            self.add_tables(&mut page);
        } else {
            page.paragraph(format!("No machine can do {work} within those limits."));
        }
        page.section("");
        for group in &self.left_out {
            let mut gpus = group.gpus[..group.gpus.len().min(MAX_LISTED)].join(", ");
            if group.gpus.len() > MAX_LISTED {
                gpus += " and more";
            }
            let (count, reason) = (group.shapes, &group.reason);
            page.paragraph(format!("{count} left out, as {reason}: {gpus}."));
        }
        page.section("");
        for assumption in &self.assumptions {
            page.paragraph(assumption);
        }
        page.fmt(f)
    }
}

impl Ranking {
    fn add_verdict(&self, best: &Candidate, work: &str, page: &mut Page) {
        let superlative = match self.ranked_by {
            Goal::Cost => "cheapest",
            Goal::Time => "fastest",
            Goal::Emissions => "cleanest",
            Goal::Utilization => "busiest",
        };
        page.paragraph(format!(
            "`{}` is the {superlative} of {} shapes for {work}: {} in {}.",
            best.name,
            self.shapes.len(),
            cell::estimate(best.cost_usd, |usd| cell::usd(Some(usd))),
            cell::estimate(best.time_s, cell::duration),
        ));
        if let Some(name) = &self.measure_next {
            page.paragraph(format!(
                "To firm up this ranking, measure a short run on `{name}`."
            ));
        }
    }

    fn add_tables(&self, page: &mut Page) {
        let mut front: Vec<_> = self.shapes.iter().filter(|shape| shape.on_front).collect();
        front.sort_by(|a, b| a.cost_usd.value.total_cmp(&b.cost_usd.value));
        // The same GPUs are offered on many hosts and in many regions, so only the best is listed.
        let mut seen = BTreeSet::new();
        let best_per_gpu = self
            .shapes
            .iter()
            .filter(|candidate| seen.insert((&candidate.shape.gpu, candidate.shape.spot)))
            .take(MAX_LISTED);
        let mut origins = Vec::new();
        for (title, candidates) in [
            ("The best trade-offs of cost and time", front),
            ("The best with each GPU", best_per_gpu.collect()),
        ] {
            let mut table = Table::new(Column::names(title, 51), COLUMNS);
            for candidate in candidates {
                table.row(cells(
                    candidate,
                    footnote(&mut origins, &candidate.price_origin),
                ));
            }
            page.section("").table(table);
        }
        page.paragraph("± is the factor by which time and cost may be off. * marks a measured machine, and ! one that may miss a limit.");
        for (index, origin) in origins.iter().enumerate() {
            page.paragraph(format!("[{}] {origin}.", index + 1));
        }
    }
}

/// The number of the footnote for a price's origin, which is added if it is new.
fn footnote<'a>(origins: &mut Vec<&'a PriceOrigin>, origin: &'a PriceOrigin) -> usize {
    if let Some(index) = origins.iter().position(|known| *known == origin) {
        return index + 1;
    }
    origins.push(origin);
    origins.len()
}

fn cells(candidate: &Candidate, footnote: usize) -> [String; 7] {
    let mark = match candidate.basis {
        TimeBasis::Measured => "*",
        _ if candidate.at_risk => "!",
        _ => "",
    };
    [
        format!("{}{mark}", candidate.name),
        cell::usd(Some(candidate.cost_usd.value)),
        cell::duration(candidate.time_s.value),
        format!("×{:.1}", candidate.time_s.high / candidate.time_s.value),
        format!("{:.0}%", candidate.gpu_utilization_percent.value),
        cell::metric(candidate.kg_co2e.map(|kg| 1e3 * kg.value), "g"),
        format!("{:.2} [{footnote}]", candidate.usd_per_hour),
    ]
}
