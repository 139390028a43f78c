//! Builds a run's first record, which says what ran and on what, and chooses the run's folder.

use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use candle_core::{Device, utils};
use candle_meter_record::{
    Build, Clock, FORMAT_VERSION, Host, Run, RunWriter, Secrets, join_run_folder, run_folder_name,
};
use jiff::Timestamp;
use sysinfo::{ProcessRefreshKind, ProcessesToUpdate, System};
use uuid::Uuid;

use crate::config::Settings;
use crate::device::{DeviceClock, device_label};
use crate::memory::heap;

/// A job's processes start within this time of each other, allowing for clock skew between their
/// machines and the disk.
const LAUNCH_SPREAD: Duration = Duration::from_secs(60);

/// The run's folder. This touches the disk only if the job has several ranks, which must agree on
/// it.
pub(crate) fn folder(settings: &Settings, started: Timestamp) -> PathBuf {
    let Settings { dir, name, job, .. } = settings;
    let folder = match job.job.ranks {
        1 => dir.join(run_folder_name(name, started)),
        _ => {
            let launched = process_start()
                .unwrap_or_default()
                .saturating_sub(LAUNCH_SPREAD);
            // Without this, all jobs with no id would get the same name in a store that they share.
            let place = job.job.id.is_none().then(|| std::path::absolute(dir).ok());
            join_run_folder(
                dir,
                name,
                &job.job,
                (&job.launch, place),
                SystemTime::UNIX_EPOCH + launched,
                job.restart,
            )
        }
    };
    // The program may change its directory before the worker gets to the disk.
    std::path::absolute(&folder).unwrap_or(folder)
}

/// When this process started, since the Unix epoch.
fn process_start() -> Option<Duration> {
    let (pid, mut system) = (sysinfo::get_current_pid().ok()?, System::new());
    let times_only = ProcessRefreshKind::nothing().without_tasks();
    system.refresh_processes_specifics(ProcessesToUpdate::Some(&[pid]), false, times_only);
    Some(Duration::from_secs(system.process(pid)?.start_time()))
}

/// The header, which the worker has yet to [`complete`].
pub(crate) fn describe(
    settings: &Settings,

    device: &Device,
    clock: Option<&DeviceClock>,
    started: Timestamp,
    folder: &Path,
) -> Run {
    Run {
        format_version: FORMAT_VERSION,
        name: settings.name.clone(),
        id: Uuid::new_v4().to_string(),
        label: folder.file_name().unwrap_or_default().display().to_string(),
        job: settings.job.job.clone(),
        project: settings.energy.project.clone(),
        started,
        device: device_label(device.location()),
        device_name: clock.and_then(DeviceClock::device_name),
        device_specs: clock.and_then(DeviceClock::specs),
        clock: clock.map_or(Clock::Host, |_| Clock::Device),
        first_step: settings.first_step,
        total_steps: settings.total_steps,
        tags: settings
            .tags
            .iter()
            .map(|(name, value)| (name.clone(), redact(name, value)))
            .collect(),
        grid: settings.grid.clone(),
        tariff: settings.tariff.clone(),
        locks_file: RunWriter::LOCKS_FILE,
        host: Host::default(),
        build: build(),
    }
}

/// Hides credentials in a tag's value, because it goes into the run file, reports and traces.
fn redact(name: &str, value: &str) -> String {
    let mut secrets = Secrets::default();
    secrets.add_from_command(&[format!("--{name}={value}")]);
    secrets.hide(value)
}

/// Adds what takes I/O or time.
pub(super) fn complete(header: &mut Run) {
    header.host = Host::here(utils::get_num_threads());
    header.build.allocator = heap::allocator().map(String::from);
}

fn build() -> Build {
    let features = [
        ("avx", utils::with_avx()),
        ("neon", utils::with_neon()),
        ("mkl", utils::has_mkl()),
        ("accelerate", utils::has_accelerate()),
        ("cuda", utils::cuda_is_available()),
        ("metal", utils::metal_is_available()),
    ];
    let present = features.into_iter().filter(|(_, on)| *on);
    Build {
        meter: env!("CARGO_PKG_VERSION").to_owned(),
        debug: cfg!(debug_assertions),
        candle_features: present.map(|(name, _)| name.to_owned()).collect(),
        targets_avx2: cfg!(target_arch = "x86_64").then_some(cfg!(target_feature = "avx2")),
        allocator: None,
    }
}
