//! The HTML report: one self-contained file with its styles, scripts and data.
//!
//! No text from a run goes into the markup. It is embedded as JSON, and the script adds it to the
//! page as text nodes.

mod listing;
mod memory;

use candle_meter_analysis::{Page, Steps, Summary, headline, text};
use candle_meter_record::Finding;
use serde::Serialize;

use self::listing::RunTable;
use self::memory::MemoryThroughStep;
use crate::comparison::{self, Basis};
use crate::curve::Position;
use crate::history::History;
use crate::listing::Listing;
use crate::main_steps::with_main_steps;
use crate::stored_run::StoredRun;

const STYLES: &str = concat!(
    include_str!("../../assets/uplot/uPlot.min.css"),
    include_str!("../../assets/page.css"),
);
const LIBRARY: &str = concat!(
    "/*\n",
    include_str!("../../assets/uplot/LICENSE"),
    "*/\n",
    include_str!("../../assets/uplot/uPlot.iife.min.js"),
    include_str!("../../assets/page.js"),
    include_str!("../../assets/chart.js"),
    include_str!("../../assets/zoom.js"),
);
const SCRIPT: &str = concat!(
    include_str!("../../assets/flame.js"),
    include_str!("../../assets/table.js"),
    include_str!("../../assets/layers.js"),
    include_str!("../../assets/operators.js"),
    include_str!("../../assets/memory.js"),
    include_str!("../../assets/curves.js"),
    include_str!("../../assets/runs.js"),
    include_str!("../../assets/report.js"),
);

#[derive(Serialize)]
struct Report<'a> {
    runs: Vec<Run<'a>>,
    comparison: Option<Comparison>,
    table: Option<RunTable<'a>>,
}

#[derive(Serialize)]
struct Run<'a> {
    id: String,
    summary: Summary,
    /// Says so, if it has died or is still going.
    state: Option<String>,
    is_dead: bool,
    introduction: Page,
    /// Says which phase's steps the page shows, if the run does not train.
    scope: Option<String>,
    findings: Vec<FindingWithHeadline>,
    advice: Page,
    values: Page,
    history: &'a History,
    memory: Option<MemoryThroughStep>,
    #[serde(rename = "accounts")]
    later_sections: Page,
}

#[derive(Serialize)]
struct FindingWithHeadline {
    headline: Option<&'static str>,
    /// Where the charts mark it.
    at: Option<Position>,
    #[serde(flatten)]
    finding: Finding,
}

#[derive(Serialize)]
struct Comparison {
    verdict: String,
    totals: Page,
    /// The work of one of A's steps, and B's steps as they are for that work, if theirs is other.
    work: String,
    scaled: Option<Steps>,
}

/// The report of any number of runs. Two are also compared, and more open on a table of them.
pub fn html(runs: &[StoredRun]) -> String {
    if runs.len() > 2 {
        return listing_html(&Listing::of(runs), runs);
    }
    let runs: Vec<_> = runs.iter().map(Run::new).collect();
    let comparison = match &*runs {
        [a, b] => Some(Comparison::new([&a.summary, &b.summary])),
        _ => None,
    };
    document(
        SCRIPT,
        &Report {
            runs,
            comparison,
            table: None,
        },
    )
}

/// A table of runs with their curves. Each row links to the report of its run, if that is among `runs`.
pub fn listing_html(listing: &Listing, runs: &[StoredRun]) -> String {
    let table = Some(RunTable::new(listing, runs));
    document(
        SCRIPT,
        &Report {
            runs: runs.iter().map(Run::new).collect(),
            comparison: None,
            table,
        },
    )
}

/// An HTML page that runs `script`. The script gets `data` as `DATA`, and can use the helpers in
/// `page.js` and `chart.js`.
pub fn document(script: &str, data: &impl Serialize) -> String {
    // JSON has `<` only inside strings, where it can be escaped. Without one, nothing can close the
    // script element.
    let data = serde_json::to_string(data)
        .unwrap_or_default()
        .replace('<', "\\u003c");
    format!(
        r#"<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; img-src data:">
<title>candle-meter</title>
<link rel="icon" href="data:,">
<style>{STYLES}</style>
<body>
<noscript>This report needs JavaScript. <code>--format markdown</code> does not.</noscript>
<script type="application/json" id="data">{data}</script>
<script>{LIBRARY}{script}</script>
</html>
"#
    )
}

impl<'a> Run<'a> {
    fn new(run: &'a StoredRun) -> Self {
        let (summary, history, state) = (run.summary(), &run.first().history, run.state());
        let (mut introduction, mut later_sections) = (Page::default(), Page::default());
        text::introduction(&mut introduction, &summary);
        text::later_sections(&mut later_sections, &summary);
        let (mut advice, mut values) = (Page::default(), Page::default());
        text::values(&mut values, &summary);
        text::advice(&mut advice, &summary);

        let (mut summary, phase) = with_main_steps(summary);
        let scope = phase.map(|phase| format!("The steps below are those of the phase `{phase}`."));
        if let Some(scope) = &scope {
            introduction.paragraph(scope);
        }
        summary.phases.clear();
        let findings = summary
            .findings
            .drain(..)
            .map(|finding| FindingWithHeadline {
                headline: headline(&finding.code),
                at: history.position_of(&finding),
                finding,
            });
        Self {
            id: run.id(),
            findings: findings.collect(),
            state: (!summary.complete).then(|| state.explanation()),
            is_dead: state.is_dead(),
            values,
            summary,
            introduction,
            scope,
            advice,
            history,
            memory: MemoryThroughStep::of(run.first()),
            later_sections,
        }
    }
}

impl Comparison {
    fn new(runs: [&Summary; 2]) -> Self {
        let mut totals = Page::default();
        comparison::totals(&mut totals, runs);
        let basis = Basis::of(runs);
        Self {
            verdict: comparison::verdict(runs),
            totals,
            work: basis.work_of_a(),
            scaled: (!basis.is_step()).then(|| basis.scaled(runs[1]).training),
        }
    }
}
