//! The GPU utilisation of jobs, from Cloud Monitoring's time series or from a metered run inside
//! the job. The bill uses it to show what was paid for idle GPUs.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use candle_meter_input::{Error, require};
use candle_meter_report::StoredRun;
use jiff::Timestamp;
use serde_json::Value;

#[derive(Default)]
pub(super) struct Utilization {
    /// The sum and the count of Cloud Monitoring's percentages, by job id and trial id.
    points: BTreeMap<(String, String), (f64, f64)>,
    runs: Vec<RunUtilization>,
}

struct RunUtilization {
    started: Timestamp,
    /// The run's job id and the values of its tags, any of which may name a Vertex AI job.
    names: Vec<String>,
    percent: f64,
}

impl Utilization {
    /// Adds a Cloud Monitoring time series. One of another metric is ignored.
    pub(super) fn add_series(&mut self, series: &Value) -> Result<(), Error> {
        let text = |path| series.pointer(path).and_then(Value::as_str).unwrap_or("");
        if !text("/metric/type").ends_with("accelerator/utilization") {
            return Ok(());
        }
        let full_scale = if text("/unit") == "%" { 100.0 } else { 1.0 };
        let job = text("/resource/labels/jobId");
        let trial = text("/metric/labels/trialId");
        let points = series["points"].as_array().into_iter().flatten();
        let values = points.filter_map(|point| point["value"]["doubleValue"].as_f64());
        // -1 stands for no data.
        for value in values.filter(|&value| value >= 0.0) {
            require!(
                value <= full_scale,
                "a utilisation is {value}, but Cloud Monitoring gives fractions from 0 to 1"
            );
            let (sum, count) = self.points.entry((job.into(), trial.into())).or_default();
            *sum += 100.0 * value / full_scale;
            *count += 1.0;
        }
        Ok(())
    }

    pub(super) fn add_run(&mut self, run: &StoredRun) {
        let summary = run.summary();
        let components = summary.energy.components.iter();
        let gpus = components.filter_map(|part| part.gpu.as_ref()?.utilization_percent);
        if let Some(percent) = weighted_mean(gpus.map(|percent| (percent, 1.0))) {
            let names = summary.job.id.iter().chain(summary.tags.values());
            self.runs.push(RunUtilization {
                started: run.started(),
                names: names.cloned().collect(),
                percent,
            });
        }
    }

    /// The utilisation of a job or a trial that ran during `span`. A run belongs to a job if it
    /// names the job's id and started in that span. If there is only one job, nothing needs to name
    /// it.
    pub(super) fn percent(
        &self,
        [job, trial]: [&str; 2],
        span: &RangeInclusive<Timestamp>,
        is_only_job: bool,
    ) -> Option<f64> {
        let monitored = |job: &str| {
            let (sum, count) = self.points.get(&(job.to_owned(), trial.to_owned()))?;
            Some(sum / count)
        };
        let runs = self.runs.iter().filter(|run| {
            span.contains(&run.started) && (is_only_job || run.names.iter().any(|name| name == job))
        });
        monitored(job)
            .or_else(|| monitored("").filter(|_| is_only_job))
            .or_else(|| weighted_mean(runs.map(|run| (run.percent, 1.0))))
    }

    /// The utilisation of a tuning job over all its trials.
    pub(super) fn percent_over_trials(&self, job: &str) -> Option<f64> {
        let from_job = self.points.range((job.to_owned(), String::new())..);
        let trials = from_job.take_while(|((id, _), _)| id == job);
        weighted_mean(trials.map(|(_, (sum, count))| (sum / count, *count)))
    }
}

/// The mean of `(value, weight)` pairs.
pub(super) fn weighted_mean(values: impl Iterator<Item = (f64, f64)>) -> Option<f64> {
    let (sum, weights) = values.fold((0.0, 0.0), |(sum, weights), (value, weight)| {
        (sum + value * weight, weights + weight)
    });
    (weights > 0.0).then(|| sum / weights)
}
