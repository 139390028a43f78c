//! The forecast section of the report: what is predicted, and how accurate the predictions were.

use super::cell;
use crate::{ForecastCheck, Page, Summary};

pub(super) fn write(page: &mut Page, summary: &Summary) {
    let (forecast, mut sentences) = (&summary.forecast, Vec::new());
    if let Some(seconds) = forecast.remaining_s {
        let mut sentence = format!(
            "Predicted for the remaining steps: {}",
            cell::estimate(seconds, cell::duration)
        );
        if let Some((joules, kg)) = forecast.final_energy_j.zip(forecast.final_kg_co2e) {
            let joules = cell::estimate(joules, |joules| cell::metric(Some(joules), "J"));
            let kg = cell::carbon(Some(kg.value));
            sentence += &format!(", and for the whole run {joules} and {kg}");
        }
        sentences.push(sentence + ".");
    }
    let is_after_first_tenth = |check: &&ForecastCheck| {
        let [done, total] = [check.steps_done, summary.total_steps.unwrap_or(0)]
            .map(|steps| steps.saturating_sub(summary.first_step));
        done.saturating_mul(10) >= total
    };
    if let Some(check) = forecast.checks.iter().find(is_after_first_tenth)
        && let Some(error) = check.duration_error_percent
    {
        let steps = check.steps_done;
        let seconds = cell::estimate(check.duration_s, cell::duration);
        sentences.push(format!(
            "At step {steps} the run was predicted to take {seconds}, which was off by {error:+.1}%."
        ));
    }
    if let Some((error, coverage)) = forecast
        .step_error_percent
        .zip(forecast.step_coverage_percent)
    {
        sentences.push(format!(
            "The mean error on single steps was {error:.1}%, with {coverage:.0}% in their 90% \
             intervals."
        ));
    }
    if !sentences.is_empty() {
        page.section("Forecast").paragraph(sentences.join(" "));
    }
}
