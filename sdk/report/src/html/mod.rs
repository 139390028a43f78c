//! The HTML report: one self-contained file with its styles, scripts and data.
//!
//! No text from a run goes into the markup. It is embedded as JSON, and the script adds it to the
//! page as text nodes.

mod history;
mod memory;

use candle_meter_analysis::{Page, Summary, headline, text};
use candle_meter_record::{Finding, ReadError};
use serde::Serialize;

use self::history::History;
use self::memory::MemoryThroughStep;
use crate::main_steps::with_main_steps;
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
    include_str!("../../assets/table.js"),
    include_str!("../../assets/layers.js"),
    include_str!("../../assets/operators.js"),
    include_str!("../../assets/memory.js"),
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
    /// Says which phase's steps the page shows, if the run does not train.
    scope: Option<String>,
    findings: Vec<FindingWithHeadline>,
    advice: Page,
    history: History,
    memory: Option<MemoryThroughStep>,
    #[serde(rename = "accounts")]
    later_sections: Page,
}

#[derive(Serialize)]
struct FindingWithHeadline {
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

impl Run {
    fn new(run: &StoredRun) -> Result<Self, ReadError> {
        let (summary, mut history) = (run.summary(), History::default());
        run.first().replay(&mut history)?;
        let (mut introduction, mut later_sections) = (Page::default(), Page::default());
        text::introduction(&mut introduction, &summary);
        text::later_sections(&mut later_sections, &summary);
        let mut advice = Page::default();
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
                finding,
            });
        Ok(Self {
            findings: findings.collect(),
            summary,
            introduction,
            scope,
            advice,
            history,
            memory: MemoryThroughStep::of(run.first()),
            later_sections,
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
