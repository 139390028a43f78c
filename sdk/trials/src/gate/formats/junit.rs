//! A test case for each figure, and one for the verdict.

use candle_meter_analysis::cell;
use quick_xml::escape::escape;

use super::prose::grounds;
use crate::gate::{Change, Outcome, Verdict};

/// JUnit's XML. What is not settled is skipped, as it has neither passed nor failed.
pub fn junit(outcome: &Outcome) -> String {
    let (failure, skipped) = (Some("failure"), Some("skipped"));
    let case = |change: &Change, result| {
        (
            change.layer.clone(),
            change.subject(),
            result,
            change.sentence(),
        )
    };
    let whole = match outcome.verdict {
        Verdict::Pass => None,
        Verdict::Inconclusive => skipped,
        Verdict::Regression => failure,
    };
    let mut cases = vec![(
        "candle-meter".to_owned(),
        "verdict".to_owned(),
        whole,
        grounds(outcome),
    )];
    cases.extend(
        outcome
            .regressions
            .iter()
            .map(|change| case(change, failure)),
    );
    cases.extend(outcome.unsettled.iter().map(|change| case(change, skipped)));
    let listed: std::collections::HashSet<_> = cases
        .iter()
        .map(|(layer, subject, ..)| (layer.clone(), subject.clone()))
        .collect();
    let rest = outcome.measurements.iter().map(|change| case(change, None));
    cases.extend(
        rest.filter(|(layer, subject, ..)| !listed.contains(&(layer.clone(), subject.clone()))),
    );

    let count = |result| cases.iter().filter(|case| case.2 == result).count();
    let (tests, seconds) = (cases.len(), outcome.seconds.unwrap_or(0.0));
    let totals = format!(
        r#"tests="{tests}" failures="{}" errors="0" skipped="{}" time="{seconds:.3}""#,
        count(failure),
        count(skipped)
    );
    let mut xml = format!(
        "<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n<testsuites>\n<testsuite name=\"candle-meter\" {totals}>\n"
    );
    for (layer, subject, result, sentence) in &cases {
        // XML has no way to write these two, nor most control characters.
        let [layer, subject, sentence] = [layer, subject, sentence]
            .map(|text| escape(cell::printable(text).replace(['\u{fffe}', '\u{ffff}'], "?")));
        let inner = match result {
            Some("failure") => format!(r#"<failure type="regression" message="{sentence}"/>"#),
            Some(other) => format!(r#"<{other} message="{sentence}"/>"#),
            None => format!("<system-out>{sentence}</system-out>"),
        };
        xml += &format!(
            "<testcase classname=\"{layer}\" name=\"{subject}\" time=\"0\">{inner}</testcase>\n"
        );
    }
    xml + "</testsuite>\n</testsuites>\n"
}
