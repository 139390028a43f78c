//! The fields of Vertex AI's messages that decide a cost.

use candle_meter_prices::Whole;
use jiff::Timestamp;
use serde::Deserialize;

/// An enum's values by their numbers, in which Python's client prints them. A pipeline's states are a job's.
const JOB_STATES: &[&str] = &[
    "UNSPECIFIED",
    "QUEUED",
    "PENDING",
    "RUNNING",
    "SUCCEEDED",
    "FAILED",
    "CANCELLING",
    "CANCELLED",
    "PAUSED",
    "EXPIRED",
    "UPDATING",
    "PARTIALLY_SUCCEEDED",
];
const TRIAL_STATES: &[&str] = &[
    "UNSPECIFIED",
    "REQUESTED",
    "ACTIVE",
    "STOPPING",
    "SUCCEEDED",
    "INFEASIBLE",
];
const TASK_STATES: &[&str] = &[
    "UNSPECIFIED",
    "PENDING",
    "RUNNING",
    "SUCCEEDED",
    "CANCEL_PENDING",
    "CANCELLING",
    "CANCELLED",
    "FAILED",
    "SKIPPED",
    "NOT_TRIGGERED",
];
const STRATEGIES: &[&str] = &[
    "UNSPECIFIED",
    "ON_DEMAND",
    "LOW_COST",
    "STANDARD",
    "SPOT",
    "",
    "FLEX_START",
];
const ACCELERATORS: &[&str] = &[
    "UNSPECIFIED",
    "K80",
    "P100",
    "V100",
    "P4",
    "T4",
    "TPU_V2",
    "TPU_V3",
    "A100",
    "A100_80GB",
    "TPU_V4_POD",
    "L4",
    "TPU_V5_LITEPOD",
    "H100_80GB",
    "H100_MEGA_80GB",
    "H200_141GB",
    "B200",
    "GB200",
    "RTX_PRO_6000",
];

#[derive(Clone, Deserialize)]
#[serde(untagged, expecting = "a name or a number")]
enum Enum {
    Name(String),
    Number(usize),
}

fn name(value: &Option<Enum>, names: &[&str]) -> String {
    match value {
        Some(Enum::Name(name)) => name
            .rsplit_once("STATE_")
            .map_or(&**name, |it| it.1)
            .to_uppercase(),
        Some(Enum::Number(number)) => names
            .get(*number)
            .map_or_else(|| number.to_string(), |it| (*it).to_owned()),
        None => names[0].to_owned(),
    }
}

/// A job of any kind, or a trial.
#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Job {
    pub(super) name: String,
    pub(super) display_name: Option<String>,
    state: Option<Enum>,
    pub(super) start_time: Option<Timestamp>,
    pub(super) end_time: Option<Timestamp>,
    pub(super) update_time: Option<Timestamp>,

    pub(super) job_spec: Option<Spec>,
    pub(super) trial_job_spec: Option<Spec>,
    pub(super) trials: Vec<Job>,
    pub(super) job_detail: Option<Tasks>,
    /// Only a trial has one.
    pub(super) id: Option<Whole>,
    pub(super) custom_job: Option<String>,

    /// When its file was saved.
    #[serde(skip)]
    pub(super) seen: Timestamp,
}

impl Job {
    pub(super) fn state(&self) -> String {
        name(
            &self.state,
            if self.id.is_some() {
                TRIAL_STATES
            } else {
                JOB_STATES
            },
        )
    }

    /// Of a trial. Every job numbers its own from 1.
    pub(super) fn identity(&self) -> Option<(i64, Option<Timestamp>)> {
        Some((self.id?.0, self.start_time))
    }

    pub(super) fn is_pipeline(&self) -> bool {
        self.job_detail.is_some() || self.name.contains("/pipelineJobs/")
    }

    pub(super) fn is_running(&self) -> bool {
        self.end_time.is_none()
            && matches!(
                &*self.state(),
                "RUNNING" | "ACTIVE" | "STOPPING" | "CANCELLING" | "UPDATING" | "UNSPECIFIED"
            )
    }

    pub(super) fn region(&self) -> Option<&str> {
        self.name
            .split('/')
            .skip_while(|part| *part != "locations")
            .nth(1)
    }
}

/// A resource's name without its project, which one message gives by number and another by id.
pub(super) fn key(name: &str) -> &str {
    name.find("locations/").map_or(name, |start| &name[start..])
}

/// The last part of a resource's name.
pub(super) fn id(name: &str) -> &str {
    name.rsplit('/').next().unwrap_or(name)
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Spec {
    pub(super) worker_pool_specs: Vec<Pool>,
    pub(super) persistent_resource_id: String,
    scheduling: Scheduling,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
struct Scheduling {
    strategy: Option<Enum>,
}

impl Spec {
    pub(super) fn strategy(&self) -> String {
        name(&self.scheduling.strategy, STRATEGIES)
    }
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Pool {
    pub(super) machine_spec: Machine,
    pub(super) replica_count: Option<Whole>,
    pub(super) disk_spec: Disk,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Machine {
    pub(super) machine_type: String,
    accelerator_type: Option<Enum>,
    pub(super) accelerator_count: Whole,
}

impl Machine {
    pub(super) fn accelerator(&self) -> Option<String> {
        Some(name(&self.accelerator_type, ACCELERATORS))
            .filter(|name| !name.ends_with("UNSPECIFIED"))
    }
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Disk {
    pub(super) boot_disk_type: String,
    pub(super) boot_disk_size_gb: Whole,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Tasks {
    pub(super) task_details: Vec<Task>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Task {
    pub(super) task_id: Whole,
    pub(super) parent_task_id: Option<Whole>,
    pub(super) task_name: String,
    state: Option<Enum>,
    executor_detail: Executor,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Executor {
    container_detail: Container,
    custom_job_detail: Launched,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Container {
    main_job: Option<String>,
    pre_caching_check_job: Option<String>,
    failed_main_jobs: Vec<String>,
    failed_pre_caching_check_jobs: Vec<String>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Launched {
    job: Option<String>,
    failed_jobs: Vec<String>,
}

impl Task {
    pub(super) fn state(&self) -> String {
        name(&self.state, TASK_STATES)
    }

    /// The custom jobs that it started, with those of failed attempts.
    pub(super) fn jobs(&self) -> impl Iterator<Item = &String> {
        let Executor {
            container_detail: container,
            custom_job_detail: launched,
        } = &self.executor_detail;
        let checks = container
            .failed_pre_caching_check_jobs
            .iter()
            .chain(&container.pre_caching_check_job);
        let main = container.failed_main_jobs.iter().chain(&container.main_job);
        checks
            .chain(main)
            .chain(&launched.failed_jobs)
            .chain(&launched.job)
            .filter(|name| !name.is_empty())
    }
}
