//! Reads the files that describe Vertex AI's jobs. It keeps the latest message about each job, and
//! attaches trials to their tuning jobs.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use candle_meter_input::{Error, in_file, read_file, require};
use candle_meter_prices::{MAX_FILE_MIB, Pagination, parse_messages};
use candle_meter_report::StoredRun;
use serde::Deserialize;
use serde_json::Value;

use super::messages::{Job, resource_key};
use super::utilization::Utilization;

/// The jobs in a set of files, with their GPU utilisation.
#[derive(Default)]
pub struct Jobs {
    pub(super) jobs: Vec<Job>,
    pub(super) utilization: Utilization,
}

impl Jobs {
    /// Reads jobs of any kind, trials and Cloud Monitoring's replies, in any order.
    pub fn read(paths: &[PathBuf]) -> Result<Self, Error> {
        let (mut this, mut pagination) = (Self::default(), Pagination::default());
        let mut messages = Vec::new();
        for path in paths {
            in_file(path, || {
                let text = read_file(path, MAX_FILE_MIB)?;
                for message in parse_messages(&text, path, &mut pagination)? {
                    match message.get("metric") {
                        Some(_) => this.utilization.add_series(&message)?,
                        None => messages.push(parse_job(message, path)?),
                    }
                }
                Ok(())
            })?;
        }
        pagination.check_complete()?;
        let (trials, jobs) = messages.into_iter().partition(|job| job.id.is_some());
        this.jobs = keep_latest(jobs, |job| {
            Some(resource_key(&job.name).to_owned()).filter(|name| !name.is_empty())
        });
        this.attach_trials(trials);
        require!(
            !this.jobs.is_empty(),
            "those files have no job and no trial"
        );
        Ok(this)
    }

    /// Uses a run's GPU utilisation for the job that it ran in.
    pub fn add_run(&mut self, run: &StoredRun) {
        self.utilization.add_run(run);
    }

    /// Adds each trial to the tuning job in its name. A trial whose name has none goes to the job
    /// that already lists it, or to the only tuning job if it started during that. Any other trial
    /// gets a placeholder job.
    fn attach_trials(&mut self, trials: Vec<Job>) {
        let tuning_jobs: BTreeMap<_, _> = self
            .jobs
            .iter()
            .enumerate()
            .filter(|(_, job)| job.trial_job_spec.is_some())
            .map(|(index, job)| (resource_key(&job.name).to_owned(), index))
            .collect();
        let mut placeholders = BTreeMap::new();
        for trial in trials {
            let name = resource_key(&trial.name);
            let parent = name.split("/trials/").next().unwrap_or_default();
            let is_nameless = !parent.contains("/hyperparameterTuningJobs/");
            let fits = |job: &Job| {
                let mut listed = job.trials.iter().map(Job::trial_key);
                listed.any(|key| key == trial.trial_key())
                    || (tuning_jobs.len() == 1 && !started_outside(&trial, job))
            };
            let mut indices = tuning_jobs.values();
            let guess = indices.find(|&&index| is_nameless && fits(&self.jobs[index]));
            let index = match tuning_jobs.get(parent).or(guess) {
                Some(&index) => index,
                None => *placeholders.entry(parent.to_owned()).or_insert_with(|| {
                    let mut job = Job::default();
                    job.name = if parent.is_empty() { "trials" } else { parent }.to_owned();
                    self.jobs.push(job);
                    self.jobs.len() - 1
                }),
            };
            self.jobs[index].trials.push(trial);
        }
        for job in &mut self.jobs {
            job.trials = keep_latest(std::mem::take(&mut job.trials), Job::trial_key);
        }
    }
}

fn parse_job(message: Value, path: &Path) -> Result<Job, Error> {
    let mut job = Job::deserialize(message)?;
    let has_spec = job.job_spec.is_some() || job.trial_job_spec.is_some();
    require!(
        has_spec || job.id.is_some() || job.is_pipeline(),
        "it has something that is no custom job, tuning job, trial, pipeline or time series"
    );
    job.saved_at = path.metadata()?.modified()?.try_into().unwrap_or_default();
    for trial in &mut job.trials {
        trial.saved_at = job.saved_at;
    }
    Ok(job)
}

fn started_outside(trial: &Job, job: &Job) -> bool {
    trial.start_time.is_some_and(|time| {
        job.start_time.is_some_and(|start| time < start)
            || job.end_time.is_some_and(|end| time > end)
    })
}

/// Of the messages with the same key, keeps the one that shows the most progress.
fn keep_latest<K: Ord>(messages: Vec<Job>, key: impl Fn(&Job) -> Option<K>) -> Vec<Job> {
    let (mut indices, mut kept) = (BTreeMap::new(), Vec::<Job>::new());
    let progress = |job: &Job| {
        let detail = (job.trials.len(), job.job_detail.is_some());
        (job.end_time, job.update_time, detail, job.saved_at)
    };
    for job in messages {
        let index = key(&job).map_or(kept.len(), |key| *indices.entry(key).or_insert(kept.len()));
        match kept.get_mut(index) {
            Some(known) if progress(known) <= progress(&job) => *known = job,
            Some(_) => {}
            None => kept.push(job),
        }
    }
    kept
}
