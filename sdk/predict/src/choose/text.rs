//! A ranking as text.

use std::collections::BTreeSet;
use std::fmt::{self, Display, Formatter};

use candle_meter_analysis::{Column, Page, Table, cell};

use super::{Candidate, Goal, Knowledge, Ranking};

const LISTED: usize = 12;

impl Display for Ranking {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let mut page = Page::default();
        let work = format!(
            "{} steps of {} samples ({})",
            self.steps, self.batch, self.model
        );
        match self.shapes.first() {
            Some(best) => self.write(best, &work, &mut page),
            None => _ = page.say(format!("No machine can do {work} on those terms.")),
        }
        page.section("");
        for group in &self.left_out {
            let more = if group.gpus.len() > LISTED {
                " and more"
            } else {
                ""
            };
            let gpus = group.gpus[..group.gpus.len().min(LISTED)].join(", ");
            page.say(format!(
                "{} left out, as {}: {gpus}{more}.",
                group.shapes, group.reason
            ));
        }
        page.section("");
        self.assumptions
            .iter()
            .for_each(|assumption| _ = page.say(&**assumption));
        page.fmt(f)
    }
}

impl Ranking {
    fn write(&self, best: &Candidate, work: &str, page: &mut Page) {
        let virtue = match self.ranked_by {
            Goal::Cost => "cheapest",
            Goal::Time => "fastest",
            Goal::Emissions => "cleanest",
            Goal::Utilization => "busiest",
        };
        page.say(format!(
            "`{}` is the {virtue} of {} shapes for {work}: {} in {}.",
            best.name,
            self.shapes.len(),
            cell::estimate(best.cost_usd, |usd| cell::usd(Some(usd))),
            cell::estimate(best.time_s, cell::duration),
        ));
        if let Some(name) = &self.measure_next {
            page.say(format!("A short run on `{name}` would tell the most."));
        }

        let mut front: Vec<_> = self.shapes.iter().filter(|it| it.on_front).collect();
        front.sort_by(|a, b| a.cost_usd.value.total_cmp(&b.cost_usd.value));
        // The same GPUs are offered on many hosts and in many regions.
        let mut seen = BTreeSet::new();
        let kinds = self
            .shapes
            .iter()
            .filter(|it| seen.insert((&it.shape.gpu, it.shape.spot)));
        let lists = [
            ("The front of cost and time", front),
            ("The best with each GPU", kinds.take(LISTED).collect()),
        ];
        let mut origins = Vec::new();
        for (title, listed) in lists {
            let columns = [
                ("cost", 8),
                ("time", 9),
                ("±", 4),
                ("busy", 4),
                ("CO2e", 7),
                ("$/h", 10),
            ];
            let mut table = Table::new(Column::names(title, 51), columns);
            for it in listed {
                let origin = origins
                    .iter()
                    .position(|known| *known == &it.price_origin)
                    .unwrap_or_else(|| {
                        origins.push(&it.price_origin);
                        origins.len() - 1
                    });
                let mark = match it.basis {
                    Knowledge::Measured => "*",
                    _ if it.at_risk => "!",
                    _ => "",
                };
                table.row([
                    format!("{}{mark}", it.name),
                    cell::usd(Some(it.cost_usd.value)),
                    cell::duration(it.time_s.value),
                    format!("×{:.1}", it.time_s.high / it.time_s.value),
                    format!("{:.0}%", it.gpu_utilization_percent.value),
                    cell::metric(it.kg_co2e.map(|kg| 1e3 * kg.value), "g"),
                    format!("{:.2} [{}]", it.usd_per_hour, origin + 1),
                ]);
            }
            page.section("").table(table);
        }
        page.say("± is the factor by which time and cost may be off. * was measured, and ! may miss a limit.");
        for (index, origin) in origins.iter().enumerate() {
            page.say(format!("[{}] {origin}.", index + 1));
        }
    }
}
