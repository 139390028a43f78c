//! How busy a job's GPUs were, by Cloud Monitoring or by a run that was made in it.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use candle_meter_report::StoredRun;
use jiff::Timestamp;
use serde_json::Value;

#[derive(Default)]
pub(super) struct Readings {
    /// The sum and the count of the percentages, by the ids of their job and trial.
    points: BTreeMap<(String, String), (f64, f64)>,
    runs: Vec<Run>,
}

struct Run {
    started: Timestamp,
    /// Its job's id, and its tags.
    names: Vec<String>,
    percent: f64,
}

impl Readings {
    /// A series of another metric is passed over.
    pub(super) fn add_series(&mut self, series: &Value) -> Result<(), String> {
        let text = |path| {
            series
                .pointer(path)
                .and_then(Value::as_str)
                .unwrap_or_default()
        };
        if !text("/metric/type").ends_with("accelerator/utilization") {
            return Ok(());
        }
        let whole = if text("/unit") == "%" { 100.0 } else { 1.0 };
        let points = series["points"].as_array().into_iter().flatten();
        // -1 stands for no data.
        for value in points
            .filter_map(|point| point["value"]["doubleValue"].as_f64())
            .filter(|&value| value >= 0.0)
        {
            if value > whole {
                return Err(format!(
                    "a utilisation is {value}, but Cloud Monitoring gives fractions from 0 to 1"
                ));
            }
            let ids = (
                text("/resource/labels/jobId").to_owned(),
                text("/metric/labels/trialId").to_owned(),
            );
            let (sum, count) = self.points.entry(ids).or_default();
            (*sum, *count) = (*sum + 100.0 * value / whole, *count + 1.0);
        }
        Ok(())
    }

    pub(super) fn add_run(&mut self, run: &StoredRun) {
        let summary = run.summary();
        let gpus = summary
            .energy
            .components
            .iter()
            .filter_map(|part| part.gpu.as_ref()?.utilization_percent);
        let names = summary
            .job
            .id
            .iter()
            .chain(summary.tags.values())
            .cloned()
            .collect();
        let percent = mean(gpus.map(|percent| (percent, 1.0)));
        self.runs.extend(percent.map(|percent| Run {
            started: run.started(),
            names,
            percent,
        }));
    }

    /// A run belongs to a job if it names its id and began in it. Where one job was given, `is_alone`,
    /// nothing need name it.
    pub(super) fn percent(
        &self,
        [job, trial]: [&str; 2],
        span: &RangeInclusive<Timestamp>,
        is_alone: bool,
    ) -> Option<f64> {
        let points = |job: &str| {
            self.points
                .get(&(job.to_owned(), trial.to_owned()))
                .map(|(sum, count)| sum / count)
        };
        let runs = self.runs.iter().filter(|run| {
            span.contains(&run.started) && (is_alone || run.names.iter().any(|name| name == job))
        });
        points(job)
            .or_else(|| points("").filter(|_| is_alone))
            .or_else(|| mean(runs.map(|run| (run.percent, 1.0))))
    }

    /// Over all its trials.
    pub(super) fn percent_of_all(&self, job: &str) -> Option<f64> {
        let own = self
            .points
            .range((job.to_owned(), String::new())..)
            .take_while(|((id, _), _)| id == job);
        mean(own.map(|(_, (sum, count))| (sum / count, *count)))
    }
}

/// Of values with their weights.
pub(super) fn mean(values: impl Iterator<Item = (f64, f64)>) -> Option<f64> {
    let (sum, weights) = values.fold((0.0, 0.0), |(sum, all), (value, weight)| {
        (sum + value * weight, all + weight)
    });
    (weights > 0.0).then(|| sum / weights)
}
