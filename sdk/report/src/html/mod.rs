//! The HTML report: one file with its styles, its scripts and its figures.
//!
//! Nothing of a run goes into the markup. It travels as JSON, and the script puts it on the page as
//! text nodes.

mod history;

use candle_meter_analysis::{Page, Summary, headline, text};
use candle_meter_record::{Finding, ReadError};
use serde::Serialize;

use self::history::History;
use crate::{StoredRun, comparison};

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
);
const SCRIPT: &str = concat!(
    include_str!("../../assets/flame.js"),
    include_str!("../../assets/layers.js"),
    include_str!("../../assets/report.js"),
);

#[derive(Serialize)]
struct Report {
    runs: Vec<Run>,
    comparison: Option<Comparison>,
}

#[derive(Serialize)]
struct Run {
    summary: Summary,
    introduction: Page,
    /// Whose steps the page shows, if the run does not train.
    scope: Option<String>,
    findings: Vec<Headlined>,
    history: History,
    accounts: Page,
}

#[derive(Serialize)]
struct Headlined {
    headline: Option<&'static str>,
    #[serde(flatten)]
    finding: Finding,
}

#[derive(Serialize)]
struct Comparison {
    verdict: String,
    totals: Page,
}

/// The report of any number of runs. Two are also compared.
pub fn html(runs: &[StoredRun]) -> Result<String, ReadError> {
    let runs = runs.iter().map(Run::new).collect::<Result<Vec<_>, _>>()?;
    let comparison = match &*runs {
        [a, b] => Some(Comparison::new([&a.summary, &b.summary])),
        _ => None,
    };
    Ok(document(SCRIPT, &Report { runs, comparison }))
}

/// A page that runs `script`, which finds `data` as `DATA` and has the report's parts to draw with.
pub fn document(script: &str, data: &impl Serialize) -> String {
    // Outside its strings JSON has no `<`, and without one nothing can end the element.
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

impl Run {
    fn new(run: &StoredRun) -> Result<Self, ReadError> {
        let (summary, mut history) = (run.summary(), History::default());
        run.first().replay(&mut history)?;
        let (mut introduction, mut accounts) = (Page::default(), Page::default());
        text::introduction(&mut introduction, &summary);
        text::accounts(&mut accounts, &summary);

        let (mut summary, phase) = summary.with_main_steps();
        let scope = phase.map(|phase| format!("The steps below are those of the phase `{phase}`."));
        if let Some(scope) = &scope {
            introduction.say(scope);
        }
        summary.phases.clear();
        let findings = summary.findings.drain(..).map(|finding| Headlined {
            headline: headline(&finding.code),
            finding,
        });
        Ok(Self {
            findings: findings.collect(),
            summary,
            introduction,
            scope,
            history,
            accounts,
        })
    }
}

impl Comparison {
    fn new(runs: [&Summary; 2]) -> Self {
        let mut totals = Page::default();
        comparison::totals(&mut totals, runs);
        let verdict = comparison::verdict(runs);
        Self { verdict, totals }
    }
}
