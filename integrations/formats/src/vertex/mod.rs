//! The cost of Vertex AI's jobs, from what gcloud and the REST API print.

mod bill;
mod biller;
mod messages;
mod utilization;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use candle_meter_input::Error;
use candle_meter_prices::{Prices, Replies, Shape};
use candle_meter_report::StoredRun;
use jiff::Timestamp;
use serde::Deserialize;
use serde_json::Value;

pub use self::bill::Bill;
use self::biller::Biller;
use self::messages::{Job, key};
use self::utilization::Readings;

/// What some files say of jobs.
#[derive(Default)]
pub struct Jobs {
    jobs: Vec<Job>,
    readings: Readings,
}

impl Jobs {
    /// Reads jobs of any kind, trials and Cloud Monitoring's replies, in any order.
    pub fn read(paths: &[PathBuf]) -> Result<Self, Error> {
        let (mut this, mut messages) = (Self::default(), Vec::new());
        let mut replies = Replies::default();
        for path in paths {
            for message in replies.read(path)? {
                let job = this
                    .take(message, path)
                    .map_err(|problem| Error::Invalid(format!("{}: {problem}", path.display())))?;
                messages.extend(job);
            }
        }
        replies.check_whole()?;
        let (trials, jobs) = messages.into_iter().partition(|job| job.id.is_some());
        this.jobs = latest(jobs, |job| {
            Some(key(&job.name).to_owned()).filter(|name| !name.is_empty())
        });
        this.attach(trials);
        if this.jobs.is_empty() {
            return Err(Error::Invalid(
                "those files have no job and no trial".to_owned(),
            ));
        }
        Ok(this)
    }

    /// Takes a run's GPU utilisation for that of the job that it ran in.
    pub fn add_run(&mut self, run: &StoredRun) {
        self.readings.add_run(run);
    }

    /// `machine` is for trials that came without their job. What is running is priced until `now`,
    /// or else until its file was saved.
    pub fn bill(&self, prices: &Prices, machine: Option<&Shape>, now: Option<Timestamp>) -> Bill {
        Biller::bill(self, prices, machine, now)
    }

    fn take(&mut self, message: Value, path: &Path) -> Result<Option<Job>, String> {
        if message.get("metric").is_some() {
            return self.readings.add_series(&message).map(|()| None);
        }
        let mut job = Job::deserialize(message).map_err(|error| error.to_string())?;
        if job.job_spec.is_none()
            && job.trial_job_spec.is_none()
            && job.id.is_none()
            && !job.is_pipeline()
        {
            return Err("it has something that is no custom job, tuning job, trial, pipeline or time series".to_owned());
        }
        let saved = path
            .metadata()
            .and_then(|file| file.modified())
            .map_err(|error| error.to_string())?;
        job.seen = saved.try_into().unwrap_or_default();
        job.trials
            .iter_mut()
            .for_each(|trial| trial.seen = job.seen);
        Ok(Some(job))
    }

    /// A trial is of the job that its name is in, or with no name of the only tuning job that it fits.
    fn attach(&mut self, trials: Vec<Job>) {
        let tuning = self
            .jobs
            .iter()
            .enumerate()
            .filter(|(_, job)| job.trial_job_spec.is_some());
        let tuning: BTreeMap<_, _> = tuning
            .map(|(index, job)| (key(&job.name).to_owned(), index))
            .collect();
        let mut orphans = BTreeMap::new();
        for trial in trials {
            let parent = key(&trial.name)
                .split("/trials/")
                .next()
                .unwrap_or_default();
            let holds = |job: &Job| {
                job.trials
                    .iter()
                    .any(|it| it.identity() == trial.identity())
            };
            let could_hold = |job: &Job| {
                let is_outside = |start| {
                    job.start_time.is_some_and(|it| start < it)
                        || job.end_time.is_some_and(|it| start > it)
                };
                tuning.len() == 1 && !trial.start_time.is_some_and(is_outside)
            };
            let is_nameless = !parent.contains("/hyperparameterTuningJobs/");
            let only = tuning.values().find(|&&index| {
                is_nameless && (holds(&self.jobs[index]) || could_hold(&self.jobs[index]))
            });
            let index = tuning.get(parent).or(only).copied().unwrap_or_else(|| {
                *orphans.entry(parent.to_owned()).or_insert_with(|| {
                    let mut job = Job::default();
                    job.name = if parent.is_empty() { "trials" } else { parent }.to_owned();
                    self.jobs.push(job);
                    self.jobs.len() - 1
                })
            });
            self.jobs[index].trials.push(trial);
        }
        for job in &mut self.jobs {
            job.trials = latest(std::mem::take(&mut job.trials), Job::identity);
        }
    }
}

/// Keeps, of the messages about one thing, that which is furthest on.
fn latest<K: Ord>(messages: Vec<Job>, identity: impl Fn(&Job) -> Option<K>) -> Vec<Job> {
    let (mut places, mut kept) = (BTreeMap::new(), Vec::<Job>::new());
    let progress = |job: &Job| {
        (
            job.end_time,
            job.update_time,
            job.trials.len(),
            job.job_detail.is_some(),
            job.seen,
        )
    };
    for job in messages {
        let place = identity(&job).map_or(kept.len(), |identity| {
            *places.entry(identity).or_insert(kept.len())
        });
        match kept.get_mut(place) {
            Some(known) if progress(known) <= progress(&job) => *known = job,
            Some(_) => {}
            None => kept.push(job),
        }
    }
    kept
}
