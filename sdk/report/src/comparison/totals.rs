//! The first tables of a comparison: the settings that differ, and the runs' totals.

use candle_meter_analysis::cell::change;
use candle_meter_analysis::{Column, Page, Summary, Table, cell, recorded_values, text};

use super::basis::{Basis, Difference};
use super::operators;

const MAX_VALUES: usize = 20;

type Figure = fn(&Summary) -> Option<f64>;
type Show = fn(Option<f64>) -> String;

pub(crate) fn totals(page: &mut Page, runs: [&Summary; 2]) {
    let joules: Show = |joules| cell::metric(joules, "J");
    #[rustfmt::skip]
    let figures: [(_, Figure, Show); 16] = [
        ("median step, ms", |run| run.training.step_ms.median, cell::millis),
        ("mean step, ms", |run| run.training.step_ms.mean, cell::millis),
        ("p95 step, ms", |run| run.training.step_ms.p95, cell::millis),
        ("data, ms", |run| run.training.breakdown_ms.data, cell::millis),
        ("forward, ms", |run| run.training.breakdown_ms.forward, cell::millis),
        ("backward, ms", |run| run.training.breakdown_ms.backward, cell::millis),
        ("optimizer, ms", |run| run.training.breakdown_ms.optimizer, cell::millis),
        ("other, ms", |run| run.training.breakdown_ms.other, cell::millis),
        ("page faults a step", |run| run.runtime.page_faults, cell::count),
        ("system time, ms", |run| run.runtime.system_ms, cell::millis),
        ("busy CPUs", |run| run.runtime.busy_cpus, cell::number),
        ("samples/s", |run| run.training.samples_per_s, cell::count),
        ("tokens/s", |run| run.training.tokens_per_s, cell::count),
        ("energy of a step", |run| run.training.joules_per_step, joules),
        ("energy of the run", |run| run.energy.total_j, joules),
        ("emissions", |run| run.emissions.kg_co2e, cell::carbon),
    ];
    let columns = [("A", 14), ("B", 14), ("change", 9)];
    let mut table = Table::new(Column::names("Figure", 28), columns);
    let mut add = |name: String, [a, b]: [Option<f64>; 2], show: Show| {
        let change = a.zip(b).map(|(a, b)| change(a, b)).unwrap_or_default();
        if a.or(b).is_some() {
            table.row([name, show(a), show(b), change]);
        }
    };
    let basis = Basis::of(runs);
    if !basis.is_step() {
        let per_unit =
            |figure: Figure| [0, 1].map(|side| Some(figure(runs[side])? / basis.work[side]));
        let seconds: Show = |seconds| cell::metric(seconds, "s");
        add(
            format!("time per {}", basis.unit),
            per_unit(|run| Some(run.training.step_ms.median? / 1e3)),
            seconds,
        );
        add(
            format!("energy per {}", basis.unit),
            per_unit(|run| run.training.joules_per_step),
            joules,
        );
    }
    for (name, figure, show) in figures {
        add(name.to_owned(), runs.map(figure), show);
    }
    add(
        "cost".to_owned(),
        runs.map(|run| run.cost.as_ref()?.total_usd),
        cell::usd,
    );
    for (name, last) in last_values(runs) {
        add(format!("last {name}"), last, cell::value);
    }
    differences(page, runs);
    page.section("A against B").table(table);
    if !basis.is_step() {
        page.paragraph(format!(
            "The steps do different amounts of work, so B's layers and operators are scaled to A's {}.",
            basis.work_of_a()
        ));
    }
    if let [Some(a), Some(b)] = runs.map(|run| text::settings(&run.runtime))
        && a == b
    {
        page.paragraph(format!("Both have {a}."));
    }
    let [a, b] = runs.map(|run| (run.clock, run.energy.basis));
    if a != b {
        page.paragraph("The runs differ in their clock, or in how their energy is known.");
    }
    if let Some(note) = operators::one_sided_note(runs) {
        page.paragraph(note);
    }
    page.paragraph(
        "One run of each cannot tell a small change from noise. `candle-meter gate` can.",
    );
}

fn differences(page: &mut Page, runs: [&Summary; 2]) {
    let differences = Difference::between(runs);
    if differences.is_empty() {
        return;
    }
    let mut table = Table::of(
        [("Setting", 24), ("A", 36), ("B", 36)].map(|(title, width)| Column::names(title, width)),
    );
    for difference in differences {
        table.row(
            [difference.setting.clone()]
                .into_iter()
                .chain(difference.values()),
        );
    }
    table.fit_columns();
    page.section("What differs").table(table);
}

/// The last of each value that either run recorded.
fn last_values(runs: [&Summary; 2]) -> Vec<(String, [Option<f64>; 2])> {
    let mut rows = Vec::<(String, [Option<f64>; 2])>::new();
    for (side, run) in runs.into_iter().enumerate() {
        for (name, series) in recorded_values(run).into_iter().take(MAX_VALUES) {
            let index = rows
                .iter()
                .position(|(known, _)| *known == name)
                .unwrap_or(rows.len());
            if index == rows.len() {
                rows.push((name, [None; 2]));
            }
            rows[index].1[side] = series.last;
        }
    }
    rows
}
