//! Builds the [`Bill`] for a set of jobs. A custom job that belongs to a trial or to a pipeline's
//! task is counted there, and only once.

use std::collections::{BTreeMap, BTreeSet};

use candle_meter_input::{Error, invalid};
use candle_meter_prices::{Prices, Quote, Shape};
use jiff::Timestamp;

use super::bill::{Amounts, Bill, Line, Price};
use super::jobs::Jobs;
use super::messages::{Job, Task, resource_id, resource_key};
use super::pools::{WorkerPool, worker_pools};
use super::tiers::Usage;

/// A job's pools, or the reason why they cannot be priced.
type Pools = Result<Vec<WorkerPool>, Error>;

impl Jobs {
    /// Prices every job. `machine` is used for trials that came without their tuning job. A running
    /// job is priced until `now`, or else until its file was saved.
    pub fn bill(&self, prices: &Prices, machine: Option<&Shape>, now: Option<Timestamp>) -> Bill {
        let custom_jobs = || self.jobs.iter().filter(|job| job.job_spec.is_some());
        let mut biller = Biller {
            jobs: self,
            prices,
            now,
            default_machine: machine,
            custom_jobs: custom_jobs()
                .map(|job| (resource_key(&job.name), job))
                .collect(),
            counted: BTreeSet::new(),
            usage: Usage::default(),
            bill: Bill::default(),
        };
        let mut lines = Vec::new();
        // Pipelines and tuning jobs go first, so that they claim their custom jobs.
        for job in self.jobs.iter().filter(|job| job.job_spec.is_none()) {
            lines.push(match job.is_pipeline() {
                true => biller.pipeline(job),
                false => biller.tuning_job(job),
            });
        }
        for job in custom_jobs() {
            if job.name.is_empty() || biller.counted.insert(resource_key(&job.name)) {
                lines.push(biller.custom_job(job));
            }
        }
        biller.bill.total = Line::default().with_parts(lines);
        biller.bill
    }
}

struct Biller<'a> {
    jobs: &'a Jobs,
    prices: &'a Prices,
    now: Option<Timestamp>,
    default_machine: Option<&'a Shape>,
    /// By their [`resource_key`].
    custom_jobs: BTreeMap<&'a str, &'a Job>,
    /// The keys of the custom jobs that are on the bill already.
    counted: BTreeSet<&'a str>,
    usage: Usage,
    bill: Bill,
}

impl<'a> Biller<'a> {
    fn custom_job(&mut self, job: &Job) -> Line {
        let line = Line::new("custom_job", label(job), job.state());
        let pools = job.job_spec.as_ref().map(|spec| worker_pools(spec, job));
        self.price_job(line, job, None, &pools.unwrap_or(Ok(Vec::new())))
    }

    fn tuning_job(&mut self, job: &'a Job) -> Line {
        let pools = match (&job.trial_job_spec, self.default_machine) {
            (Some(spec), _) => worker_pools(spec, job),
            (None, Some(shape)) => Ok(vec![WorkerPool::single(shape.clone())]),
            (None, None) => Err(invalid!(
                "they name no machine: add their tuning job's file, or give --machine"
            )),
        };
        let mut trials = Vec::new();
        for trial in &job.trials {
            self.counted
                .extend(trial.custom_job.as_deref().map(resource_key));
            let name = format!("trial {}", trial.id.unwrap_or_default().0);
            let line = Line::new("trial", &name, trial.state());
            trials.push(self.price_job(line, trial, Some(job), &pools));
        }
        let mut line = Line::new("tuning_job", label(job), job.state()).with_trials(trials);
        let monitored = self
            .jobs
            .utilization
            .percent_over_trials(resource_id(&job.name));
        line.gpu_utilization_percent = monitored.or(line.gpu_utilization_percent);
        line.compute_usd_per_hour = self.usd_per_hour(&pools);
        match job.start_time {
            _ if !job.trials.is_empty() => line,
            Some(_) => self.unpriced(line, "it lists no trials"),
            None => line.with_note("has not started"),
        }
    }

    fn pipeline(&mut self, job: &'a Job) -> Line {
        let tasks = job
            .job_detail
            .as_ref()
            .map_or(&[][..], |detail| &detail.task_details);
        let parents: BTreeSet<_> = tasks
            .iter()
            .filter_map(|task| task.parent_task_id)
            .collect();
        // A task that only groups other tasks has no cost of its own.
        let lines = tasks
            .iter()
            .filter(|task| task.jobs().next().is_some() || !parents.contains(&task.task_id))
            .map(|task| self.task(task));
        let line = Line::new("pipeline", label(job), job.state()).with_parts(lines.collect());
        match job.start_time {
            _ if !tasks.is_empty() => line,
            Some(_) => self.unpriced(
                line,
                "it lists no tasks, which a list of pipelines leaves out",
            ),
            None => line.with_note("has not started"),
        }
    }

    fn task(&mut self, task: &'a Task) -> Line {
        let line = Line::new("task", &task.task_name, task.state());
        match (&*line.state, task.jobs().next()) {
            ("SKIPPED", _) => line.free("a cache hit"),
            ("NOT_TRIGGERED", None) => line.free("was not triggered"),
            ("PENDING", None) => line.with_note("has not started"),
            (_, None) => self.unpriced(line, "it names no custom job"),
            _ => line.with_parts(task.jobs().map(|name| self.attempt(task, name)).collect()),
        }
    }

    /// Prices one of the custom jobs that a task started.
    fn attempt(&mut self, task: &Task, name: &'a str) -> Line {
        let line = Line::new("custom_job", resource_id(name), String::new());
        if !self.counted.insert(resource_key(name)) {
            return line.free("is counted above");
        }
        let Some(job) = self.custom_jobs.get(resource_key(name)) else {
            let reason = format!("no file has this job of the task {}", task.task_name);
            return self.unpriced(line, &reason);
        };
        self.custom_job(job)
    }

    /// Prices a custom job, or a trial of the tuning job `parent`.
    fn price_job(
        &mut self,
        mut line: Line,
        job: &Job,
        parent: Option<&Job>,
        pools: &Pools,
    ) -> Line {
        line.compute_usd_per_hour = self.usd_per_hour(pools);
        let Some(start) = job.start_time else {
            return match job.end_time {
                _ if line.state == "SUCCEEDED" => self.unpriced(line, "it has no start time"),
                Some(_) => line.with_note("never started"),
                None => line.with_note("has not started"),
            };
        };
        let end = match job.end_time.or(parent.and_then(|parent| parent.end_time)) {
            None if job.is_running() => {
                line = line.with_note("so far");
                let now = self.now.unwrap_or(job.saved_at);
                Some(now.max(job.update_time.unwrap_or(start)).max(start))
            }
            end => end.or(job.update_time),
        };
        let Some(end) = end.filter(|&end| end >= start) else {
            return self.unpriced(line, "it has no end time after its start time");
        };
        let seconds = end.duration_since(start).as_secs_f64();
        line.duration_s = Some(seconds);
        let pools = match pools {
            Ok(pools) => pools,
            Err(reason) => return self.unpriced(line, &reason.to_string()),
        };

        let trial = job.id.map(|id| id.0.to_string()).unwrap_or_default();
        let ids = [resource_id(&parent.unwrap_or(job).name), &trial];
        let is_only_job = self.jobs.jobs.len() == 1;
        let utilization = self
            .jobs
            .utilization
            .percent(ids, &(start..=end), is_only_job);
        self.charge_pools(line, pools, seconds / 3600.0, utilization)
    }

    /// Fills in what the machines and disks cost over `hours`, and how much of that the GPUs were
    /// idle.
    fn charge_pools(
        &mut self,
        mut line: Line,
        pools: &[WorkerPool],
        hours: f64,
        utilization_percent: Option<f64>,
    ) -> Line {
        let (mut compute, mut disk, mut gpu_machines_usd) = (Ok(0.0), Ok(0.0), None);
        for pool in pools {
            let (shape, hours) = (&pool.shape, pool.replicas * hours);
            let machines = self.charge(shape.to_string(), self.prices.quote(shape), hours);
            let disks = self.charge(pool.disk_name(), pool.quote_disk(self.prices), hours);
            if shape.gpus > 0 {
                *gpu_machines_usd.get_or_insert(0.0) += machines.as_ref().unwrap_or(&0.0);
            }
            compute = compute.and_then(|sum| Ok(sum + machines?));
            disk = disk.and_then(|sum| Ok::<_, Error>(sum + disks?));
        }
        line.gpu_utilization_percent = gpu_machines_usd.and(utilization_percent);
        line.idle_gpu_usd = gpu_machines_usd
            .zip(utilization_percent)
            .filter(|_| compute.is_ok())
            .map(|(usd, percent)| usd * (1.0 - percent / 100.0));
        let [compute_usd, disk_usd] = [&compute, &disk].map(|usd| usd.as_ref().ok().copied());
        line.amounts = Amounts {
            compute_usd,
            disk_usd,
            total_usd: compute_usd.zip(disk_usd).map(|(a, b)| a + b),
        };
        match compute.and(disk) {
            Ok(_) => line,
            Err(error) => self.unpriced(line, &error.to_string()),
        }
    }

    /// The hourly price of all the pools' machines, if it is known.
    fn usd_per_hour(&mut self, pools: &Pools) -> Option<f64> {
        let pool_usd = |pool: &WorkerPool| {
            let quote = self.prices.quote(&pool.shape).ok()?;
            self.list_price(pool.shape.to_string(), &quote);
            Some(pool.replicas * quote.usd_per_hour())
        };
        pools.as_ref().ok()?.iter().map(pool_usd).sum()
    }

    fn charge(
        &mut self,
        name: String,
        quote: Result<Quote<'_>, Error>,
        hours: f64,
    ) -> Result<f64, Error> {
        let quote = quote?;
        self.list_price(name, &quote);
        Ok(self.usage.charge(&quote, hours))
    }

    /// Adds a price to the bill's list of those that it used.
    fn list_price(&mut self, name: String, quote: &Quote<'_>) {
        self.bill.uses_price_file |= quote.is_from_file();
        self.bill.prices.entry(name).or_insert_with(|| Price {
            usd_per_hour: quote.usd_per_hour(),
            origin: quote.origin(),
        });
    }

    /// Marks a line as not priced, and adds the reason to the bill.
    fn unpriced(&mut self, mut line: Line, reason: &str) -> Line {
        // All trials of a job fail for the same reason, so it is listed once.
        let entry = match line.kind {
            "trial" => format!("trials, as {reason}"),
            _ => format!("{}, as {reason}", line.name),
        };
        if self.bill.unpriced.last() != Some(&entry) {
            self.bill.unpriced.push(entry);
        }
        line.complete = false;
        line.with_note("not priced")
    }
}

fn label(job: &Job) -> &str {
    job.display_name
        .as_deref()
        .unwrap_or(resource_id(&job.name))
}
