//! The Vertex AI messages that describe jobs, trials and pipeline tasks, with only the fields that
//! affect their cost.

use candle_meter_prices::Int64;
use jiff::Timestamp;
use serde::Deserialize;

// Each enum's names by number, since the Python client prints the numbers. Pipelines use
// `JOB_STATES`.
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

/// A protocol buffer's enum, written as its name or its number.
#[derive(Deserialize)]
#[serde(untagged, expecting = "a name or a number")]
enum EnumValue {
    Name(String),
    Number(usize),
}

/// The value's name, without a prefix such as `JOB_STATE_`.
fn enum_name(value: &Option<EnumValue>, names: &[&str]) -> String {
    match value {
        Some(EnumValue::Name(name)) => name.rsplit("STATE_").next().unwrap_or(name).to_uppercase(),
        Some(EnumValue::Number(number)) => names
            .get(*number)
            .map_or_else(|| number.to_string(), |&name| name.to_owned()),
        None => names[0].to_owned(),
    }
}

/// A job of any kind, or a trial.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Job {
    pub(super) name: String,
    pub(super) display_name: Option<String>,
    state: Option<EnumValue>,
    pub(super) start_time: Option<Timestamp>,
    pub(super) end_time: Option<Timestamp>,
    pub(super) update_time: Option<Timestamp>,

    pub(super) job_spec: Option<JobSpec>,
    pub(super) trial_job_spec: Option<JobSpec>,
    pub(super) trials: Vec<Job>,
    pub(super) job_detail: Option<JobDetail>,
    /// A trial's number. Jobs have none.
    pub(super) id: Option<Int64>,
    pub(super) custom_job: Option<String>,

    /// When its file was saved.
    #[serde(skip)]
    pub(super) saved_at: Timestamp,
}

impl Job {
    pub(super) fn state(&self) -> String {
        enum_name(&self.state, self.id.map_or(JOB_STATES, |_| TRIAL_STATES))
    }

    /// Identifies a trial. Its number alone does not, since every job numbers its trials from 1.
    pub(super) fn trial_key(&self) -> Option<(i64, Option<Timestamp>)> {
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
pub(super) fn resource_key(name: &str) -> &str {
    name.find("locations/").map_or(name, |start| &name[start..])
}

/// The last part of a resource's name.
pub(super) fn resource_id(name: &str) -> &str {
    name.rsplit('/').next().unwrap_or(name)
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct JobSpec {
    pub(super) worker_pool_specs: Vec<PoolSpec>,
    pub(super) persistent_resource_id: String,
    scheduling: Scheduling,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Scheduling {
    strategy: Option<EnumValue>,
}

impl JobSpec {
    pub(super) fn strategy(&self) -> String {
        enum_name(&self.scheduling.strategy, STRATEGIES)
    }
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct PoolSpec {
    pub(super) machine_spec: MachineSpec,
    pub(super) replica_count: Option<Int64>,
    pub(super) disk_spec: DiskSpec,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct MachineSpec {
    pub(super) machine_type: String,
    accelerator_type: Option<EnumValue>,
    pub(super) accelerator_count: Int64,
}

impl MachineSpec {
    pub(super) fn accelerator(&self) -> Option<String> {
        Some(enum_name(&self.accelerator_type, ACCELERATORS))
            .filter(|name| !name.ends_with("UNSPECIFIED"))
    }
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct DiskSpec {
    pub(super) boot_disk_type: String,
    pub(super) boot_disk_size_gb: Int64,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct JobDetail {
    pub(super) task_details: Vec<Task>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Task {
    pub(super) task_id: Int64,
    pub(super) parent_task_id: Option<Int64>,
    pub(super) task_name: String,
    state: Option<EnumValue>,
    executor_detail: ExecutorDetail,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ExecutorDetail {
    container_detail: ContainerDetail,
    custom_job_detail: CustomJobDetail,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ContainerDetail {
    main_job: Option<String>,
    pre_caching_check_job: Option<String>,
    failed_main_jobs: Vec<String>,
    failed_pre_caching_check_jobs: Vec<String>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct CustomJobDetail {
    job: Option<String>,
    failed_jobs: Vec<String>,
}

impl Task {
    pub(super) fn state(&self) -> String {
        enum_name(&self.state, TASK_STATES)
    }

    /// The custom jobs that it started, with those of failed attempts.
    pub(super) fn jobs(&self) -> impl Iterator<Item = &String> {
        let ExecutorDetail {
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
