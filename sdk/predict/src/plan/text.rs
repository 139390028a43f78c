//! Prints a [`Plan`] as text.

use std::fmt::{self, Display, Formatter};

use candle_meter_analysis::{Column, Page, Table, cell};

use super::result::{Plan, RunPlan, Status};

const MAX_POINTS: usize = 16;
const MAX_LISTED: usize = 40;
const BAR_WIDTH: f64 = 40.0;

impl Display for Plan {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let mut page = Page::default();
        self.add_outcome(&mut page);
        self.add_curve(&mut page);
        if let Some(run) = &self.run {
            add_advice(page.section(""), run);
        }
        page.fmt(f)
    }
}

impl Plan {
    fn format_cost(&self, extra: f64) -> String {
        let time = cell::duration(extra / 1e6);
        match &self.run {
            Some(run) => format!("{time} (+{})", cell::share(extra, run.step_us)),
            None if self.model == "graph" => cell::metric(Some(extra), "FLOP"),
            None => time,
        }
    }

    fn add_outcome(&self, page: &mut Page) {
        let cap = cell::bytes(Some(self.mem_cap_bytes));
        let Some(extra) = self.extra_us.or(self.objective_flops) else {
            let bytes = self.smallest_cap_bytes;
            let smallest = cell::bytes(Some(bytes));
            page.paragraph(format!(
                "Nothing fits in {cap}. The smallest cap that does is {smallest} ({bytes} bytes)."
            ));
            if self.run.is_some() {
                page.paragraph("A cap must leave some room above the peak, for the buffers of matrix products and for the meter.");
            }
            return;
        };
        let proof = match self.solver_status {
            Status::Optimal => "No plan that fits costs less",
            _ => "A cheaper plan may exist",
        };
        page.paragraph(format!(
            "The peak is {} under a cap of {cap}, against {} with nothing recomputed, for an extra {}. {proof}.",
            cell::bytes(self.peak_bytes),
            cell::bytes(Some(self.baseline_peak_bytes)),
            self.format_cost(extra),
        ));
        let segment = |[first, last]: &[usize; 2]| format!("{first}-{last}");
        let mut names = match &self.run {
            Some(run) => run.recompute.clone(),
            None => self.segments.iter().map(segment).collect(),
        };
        if names.len() > MAX_LISTED {
            names[MAX_LISTED] = format!("and {} more", names.len() - MAX_LISTED);
            names.truncate(MAX_LISTED + 1);
        }
        page.paragraph(match names.is_empty() {
            true => "Recompute nothing.".to_owned(),
            false => format!("Recompute {}.", names.join(", ")),
        });
    }

    fn add_curve(&self, page: &mut Page) {
        let columns = [("Peak", 10), ("share", 6), ("extra", 20)];
        let mut table = Table::of(columns.map(|(title, width)| Column::figures(title, width)));
        let stride = self.curve.len().div_ceil(MAX_POINTS);
        let baseline = self.baseline_peak_bytes as f64;
        for (index, point) in self.curve.iter().enumerate().rev() {
            let is_chosen = Some(point.peak_bytes) == self.peak_bytes;
            if is_chosen || index % stride == 0 || index + 1 == self.curve.len() {
                let peak = point.peak_bytes as f64;
                let cells = [
                    cell::bytes(Some(point.peak_bytes)),
                    cell::share(peak, baseline),
                    self.format_cost(point.extra),
                ];
                let bar = "█".repeat((peak / baseline * BAR_WIDTH).min(BAR_WIDTH).round() as usize);
                table.row(cells).note = bar + if is_chosen { " ← this plan" } else { "" };
            }
        }
        page.section("").table(table);
    }
}

fn add_advice(page: &mut Page, run: &RunPlan) {
    let changed = [
        ("batch", run.batch, run.measured_batch),
        ("sequence", run.seq, run.measured_seq),
    ];
    for (what, new, measured) in changed {
        if let Some((new, measured)) = new.zip(measured).filter(|(a, b)| a != b) {
            page.paragraph(format!(
                "These figures are predicted for a {what} of {new}, from a run at {measured}."
            ));
        }
    }
    if run.passes > 1 && run.batch.is_some() {
        let passes = run.passes;
        page.paragraph(format!(
            "Each batch is that of a whole step, which has {passes} backward passes."
        ));
    }
    if run.grows_with_tokens {
        page.paragraph("The run has no graph in which its batch can be found, so all activations are taken to grow with the tokens.");
    }
    if let Some((planned, unplanned)) = run.largest_batch.zip(run.largest_unplanned_batch) {
        page.paragraph(match planned {
            0 => "No batch fits the cap.".to_owned(),
            _ if planned == unplanned => format!("The largest batch that fits the cap is {planned}, with nothing recomputed."),
            _ => format!("The largest batch that fits the cap is {planned}, or {unplanned} with nothing recomputed."),
        });
    }
    if !run.recompute.is_empty() {
        if !run.is_wrapped {
            page.paragraph("The run has no `Recompute`. Wrap each block in one, with the name that it has here.");
        }
        page.paragraph("To use this plan, save it with `--output plan.json` and set CANDLE_METER_MEMORY=plan.json.");
    }
}
