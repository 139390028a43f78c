//! Prices jobs, each once.

use std::collections::{BTreeMap, BTreeSet};

use candle_meter_input::{Error, excerpt};
use candle_meter_prices::{Prices, Quote, Shape, Usage};
use jiff::Timestamp;

use super::Jobs;
use super::bill::{Amounts, Bill, Line, Price};
use super::messages::{Job, Spec, Task, id, key};

/// What a pool has unless it says otherwise.
const BOOT_DISK: (&str, f64) = ("pd-ssd", 100.0);

/// So many of one machine, each with its disk.
struct Fleet {
    shape: Shape,
    replicas: f64,
    disk: (String, f64),
}

pub(super) struct Biller<'a> {
    jobs: &'a Jobs,
    prices: &'a Prices,
    now: Option<Timestamp>,
    /// For trials that came without their job.
    machine: Option<&'a Shape>,
    custom: BTreeMap<&'a str, &'a Job>,
    counted: BTreeSet<&'a str>,
    usage: Usage,
    bill: Bill,
}

impl<'a> Biller<'a> {
    pub(super) fn bill(
        jobs: &'a Jobs,
        prices: &'a Prices,
        machine: Option<&'a Shape>,
        now: Option<Timestamp>,
    ) -> Bill {
        let custom = jobs.jobs.iter().filter(|job| job.job_spec.is_some());
        let mut biller = Self {
            jobs,
            prices,
            now,
            machine,
            custom: custom.clone().map(|job| (key(&job.name), job)).collect(),
            counted: BTreeSet::new(),
            usage: Usage::default(),
            bill: Bill::default(),
        };
        // Those that own custom jobs go first.
        let owners = jobs.jobs.iter().filter(|job| job.job_spec.is_none());
        let mut lines: Vec<_> = owners
            .map(|job| {
                if job.is_pipeline() {
                    biller.pipeline(job)
                } else {
                    biller.tuning_job(job)
                }
            })
            .collect();
        for job in custom {
            if job.name.is_empty() || biller.counted.insert(key(&job.name)) {
                lines.push(biller.custom_job(job));
            }
        }
        Bill {
            whole: Line::default().of(lines),
            ..biller.bill
        }
    }

    fn custom_job(&mut self, job: &Job) -> Line {
        let line = Line::new("custom_job", label(job), job.state());
        let fleets = job.job_spec.as_ref().map(|spec| fleets(spec, job));
        self.work(line, job, None, &fleets.unwrap_or(Ok(Vec::new())))
    }

    fn tuning_job(&mut self, job: &'a Job) -> Line {
        let fleets = match (&job.trial_job_spec, self.machine) {
            (Some(spec), _) => fleets(spec, job),
            (None, Some(shape)) => Ok(vec![Fleet {
                shape: shape.clone(),
                replicas: 1.0,
                disk: (BOOT_DISK.0.into(), BOOT_DISK.1),
            }]),
            (None, None) => Err(
                "they name no machine: add their tuning job's file, or give --machine".to_owned(),
            ),
        };
        let mut trials = Vec::new();
        for trial in &job.trials {
            self.counted.extend(trial.custom_job.as_deref().map(key));
            let name = format!("trial {}", trial.id.unwrap_or_default().0);
            trials.push(self.work(
                Line::new("trial", &name, trial.state()),
                trial,
                Some(job),
                &fleets,
            ));
        }
        let mut line = Line::new("tuning_job", label(job), job.state()).of_trials(trials);
        line.gpu_utilization_percent = self
            .jobs
            .readings
            .percent_of_all(id(&job.name))
            .or(line.gpu_utilization_percent);
        line.compute_usd_per_hour = fleets.ok().and_then(|fleets| self.hourly(&fleets));
        match job.start_time {
            _ if !job.trials.is_empty() => line,
            Some(_) => self.unpriced(line, "it lists no trials".to_owned()),
            None => line.noting("has not started"),
        }
    }

    fn pipeline(&mut self, job: &'a Job) -> Line {
        let tasks = job
            .job_detail
            .as_ref()
            .map_or(&[][..], |detail| &detail.task_details);
        let groups: BTreeSet<_> = tasks
            .iter()
            .filter_map(|task| Some(task.parent_task_id?.0))
            .collect();
        let own = tasks
            .iter()
            .filter(|task| task.jobs().next().is_some() || !groups.contains(&task.task_id.0));
        let line = Line::new("pipeline", label(job), job.state())
            .of(own.map(|task| self.task(task)).collect());
        match job.start_time {
            _ if !tasks.is_empty() => line,
            Some(_) => self.unpriced(
                line,
                "it lists no tasks, as in a reply for a list".to_owned(),
            ),
            None => line.noting("has not started"),
        }
    }

    fn task(&mut self, task: &'a Task) -> Line {
        let line = Line::new("task", &task.task_name, task.state());
        match (&*line.state, task.jobs().next()) {
            ("SKIPPED", _) => line.free("a cache hit"),
            ("NOT_TRIGGERED", None) => line.free("was not triggered"),
            ("PENDING", None) => line.noting("has not started"),
            (_, None) => self.unpriced(line, "it names no custom job".to_owned()),
            _ => {
                let attempt = |name: &'a String| {
                    let line = Line::new("custom_job", id(name), String::new());
                    match (self.counted.insert(key(name)), self.custom.get(key(name))) {
                        (false, _) => line.free("is counted above"),
                        (true, Some(job)) => self.custom_job(job),
                        (true, None) => self.unpriced(
                            line,
                            format!("no file has this job of the task {}", task.task_name),
                        ),
                    }
                };
                line.of(task.jobs().map(attempt).collect())
            }
        }
    }

    /// A custom job, or a trial of the job `within`.
    fn work(
        &mut self,
        mut line: Line,
        job: &Job,
        within: Option<&Job>,
        fleets: &Result<Vec<Fleet>, String>,
    ) -> Line {
        line.compute_usd_per_hour = fleets.as_ref().ok().and_then(|fleets| self.hourly(fleets));
        let Some(start) = job.start_time else {
            if line.state == "SUCCEEDED" {
                return self.unpriced(line, "it has no start".to_owned());
            }
            return line.noting(if job.end_time.is_some() {
                "never started"
            } else {
                "has not started"
            });
        };
        let ended = job.end_time.or(within.and_then(|it| it.end_time));
        let end = match ended {
            None if job.is_running() => {
                line = line.noting("so far");
                Some(
                    self.now
                        .unwrap_or(job.seen)
                        .max(job.update_time.unwrap_or(start))
                        .max(start),
                )
            }
            _ => ended.or(job.update_time),
        };
        let Some(end) = end.filter(|&end| end >= start) else {
            return self.unpriced(line, "it has no end after its start".to_owned());
        };
        let hours = *line
            .duration_s
            .insert(end.duration_since(start).as_secs_f64())
            / 3600.0;
        let fleets = match fleets {
            Ok(fleets) => fleets,
            Err(reason) => return self.unpriced(line, reason.clone()),
        };

        let (mut compute, mut disk, mut with_gpus) = (Ok(0.0), Ok(0.0), None);
        for Fleet {
            shape,
            replicas,
            disk: (sort, gib),
        } in fleets
        {
            let machines = self.charge(
                shape.to_string(),
                self.prices.quote(shape),
                replicas * hours,
            );
            let name = format!("{gib} GiB of {sort}:{}", shape.region);
            let disks = self.charge(
                name,
                self.prices.quote_disk(shape, sort, *gib),
                replicas * hours,
            );
            if shape.gpus > 0 {
                *with_gpus.get_or_insert(0.0) += machines.as_ref().unwrap_or(&0.0);
            }
            compute = compute.and_then(|sum| Ok(sum + machines?));
            disk = disk.and_then(|sum| Ok::<_, Error>(sum + disks?));
        }
        let trial = job.id.map(|id| id.0.to_string()).unwrap_or_default();
        let ids = [id(&within.unwrap_or(job).name), &trial];
        let percent = self
            .jobs
            .readings
            .percent(ids, &(start..=end), self.jobs.jobs.len() == 1);
        line.gpu_utilization_percent = with_gpus.and(percent);
        line.idle_gpu_usd = with_gpus
            .zip(percent)
            .filter(|_| compute.is_ok())
            .map(|(usd, busy)| usd * (1.0 - busy / 100.0));
        let [compute_usd, disk_usd] = [&compute, &disk].map(|usd| usd.as_ref().ok().copied());
        line.amounts = Amounts {
            compute_usd,
            disk_usd,
            total_usd: compute_usd.zip(disk_usd).map(|(a, b)| a + b),
        };
        match compute.and(disk) {
            Ok(_) => line,
            Err(error) => self.unpriced(line, error.to_string()),
        }
    }

    fn hourly(&mut self, fleets: &[Fleet]) -> Option<f64> {
        let of_fleet = |Fleet {
                            shape, replicas, ..
                        }: &Fleet| {
            let quote = self.prices.quote(shape).ok()?;
            self.list(shape.to_string(), &quote);
            Some(replicas * quote.usd_per_hour())
        };
        fleets.iter().map(of_fleet).sum()
    }

    fn charge(
        &mut self,
        name: String,
        quote: Result<Quote<'_>, Error>,
        hours: f64,
    ) -> Result<f64, Error> {
        let quote = quote?;
        self.list(name, &quote);
        Ok(quote.charge(hours, &mut self.usage))
    }

    fn list(&mut self, name: String, quote: &Quote<'_>) {
        self.bill.uses_a_file |= quote.is_from_a_file();
        self.bill.prices.entry(name).or_insert_with(|| Price {
            usd_per_hour: quote.usd_per_hour(),
            origin: quote.origin(),
        });
    }

    fn unpriced(&mut self, line: Line, reason: String) -> Line {
        // The trials of one job fail for one reason.
        let what = if line.kind == "trial" {
            "trials"
        } else {
            &line.name
        };
        let gap = format!("{what}, as {reason}");
        if self.bill.unpriced.last() != Some(&gap) {
            self.bill.unpriced.push(gap);
        }
        Line {
            complete: false,
            ..line.noting("not priced")
        }
    }
}

fn label(job: &Job) -> &str {
    job.display_name.as_deref().unwrap_or(id(&job.name))
}

/// Or why they have no price.
fn fleets(spec: &Spec, job: &Job) -> Result<Vec<Fleet>, String> {
    let region = job.region().ok_or("its name has no location")?;
    let spot = match &*spec.strategy() {
        _ if !spec.persistent_resource_id.is_empty() => {
            return Err("it ran on a persistent resource, which is billed by itself".to_owned());
        }
        "FLEX_START" => return Err("no price is known for flex start".to_owned()),
        "SPOT" | "LOW_COST" => true,
        "ON_DEMAND" | "STANDARD" | "UNSPECIFIED" | "STRATEGY_UNSPECIFIED" => false,
        other => {
            return Err(format!(
                "its scheduling strategy {:?} is not known",
                excerpt(other)
            ));
        }
    };
    let mut fleets = Vec::new();
    for (index, pool) in spec.worker_pool_specs.iter().enumerate() {
        // A pool may be empty, to keep the next in its role. The first always has its one replica.
        let (machine, disk) = (&pool.machine_spec, &pool.disk_spec);
        let replicas = pool
            .replica_count
            .map_or(i64::from(index == 0), |count| count.0);
        if replicas <= 0 || machine.machine_type.is_empty() {
            continue;
        }
        let shape = Shape {
            spot,
            ..Shape::new("vertex", &machine.machine_type, region)
        };
        let shape = shape.with_gpus(
            machine.accelerator().as_deref(),
            machine.accelerator_count.0 as f64,
        );
        let shape = shape.map_err(|error| error.to_string())?;
        let is_half_given = machine.accelerator().is_some() != (machine.accelerator_count.0 > 0);
        if is_half_given && shape.clone().with_own_gpus().gpu.is_none() {
            return Err("a pool has only one of acceleratorType and acceleratorCount".to_owned());
        }
        let sort = Some(&*disk.boot_disk_type).filter(|sort| !sort.is_empty());
        let gib = Some(disk.boot_disk_size_gb.0 as f64).filter(|&gib| gib > 0.0);
        fleets.push(Fleet {
            shape: if shape.gpu.is_some() {
                shape
            } else {
                shape.with_own_gpus()
            },
            replicas: replicas as f64,
            disk: (
                sort.unwrap_or(BOOT_DISK.0).to_owned(),
                gib.unwrap_or(BOOT_DISK.1),
            ),
        });
    }
    if fleets.is_empty() {
        Err("it names no machine".to_owned())
    } else {
        Ok(fleets)
    }
}
