//! The JUnit report: one test case for the verdict, and one for each metric.

use std::collections::HashSet;
use std::time::Duration;

use candle_meter_analysis::cell;
use quick_junit::{NonSuccessKind, Report, TestCase, TestCaseStatus, TestSuite};

use super::phrases::verdict_reason;
use crate::gate::outcome::{Change, Outcome, Verdict};

const NAME: &str = "candle-meter";

/// The outcome as JUnit XML. An unsettled metric has neither passed nor failed, so it is skipped.
pub fn junit(outcome: &Outcome) -> String {
    let mut suite = TestSuite::new(NAME);
    let seconds = outcome.seconds.unwrap_or(0.0);
    suite.set_time(Duration::try_from_secs_f64(seconds).unwrap_or_default());
    let reason = verdict_reason(outcome);
    suite.add_test_case(test_case(NAME, "verdict", outcome.verdict, &reason));

    let key = |change: &Change| (change.layer.clone(), change.label());
    let not_passed = outcome.regressions.iter().chain(&outcome.unsettled);
    let not_passed: HashSet<_> = not_passed.map(key).collect();
    let mut passed = outcome.measurements.clone();
    passed.retain(|change| !not_passed.contains(&key(change)));
    for (changes, verdict) in [
        (&outcome.regressions, Verdict::Regression),
        (&outcome.unsettled, Verdict::Inconclusive),
        (&passed, Verdict::Pass),
    ] {
        for change in changes {
            let case = test_case(
                &change.layer,
                &change.label(),
                verdict,
                &change.explain("; "),
            );
            suite.add_test_case(case);
        }
    }
    // Serializing fails only on I/O, and this writes to memory.
    let xml = Report::new(NAME).add_test_suite(suite).to_string();
    xml.unwrap_or_default()
}

fn test_case(class: &str, name: &str, verdict: Verdict, message: &str) -> TestCase {
    // quick-junit would silently drop control characters, so they are escaped first. It would keep
    // U+FFFE and U+FFFF, which XML forbids.
    let [class, message] =
        [class, message].map(|text| cell::printable(text).replace(['\u{fffe}', '\u{ffff}'], "?"));
    let mut case = TestCase::new(name, TestCaseStatus::success());
    case.set_classname(class).set_time(Duration::ZERO);
    match verdict {
        Verdict::Pass => case.system_out = Some(message.into()),
        Verdict::Inconclusive => {
            case.status = TestCaseStatus::skipped();
            case.status.set_message(message);
        }
        Verdict::Regression => {
            case.status = TestCaseStatus::non_success(NonSuccessKind::Failure);
            case.status.set_type("regression").set_message(message);
        }
    }
    case
}
