//! The first record of a run: what ran, on what, and where it is kept.

use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use candle_core::{Device, DeviceLocation, utils};
use candle_meter_record::{
    Build, Clock, FORMAT_VERSION, Grid, Host, Run, Secrets, join_run_folder, run_folder_name,
};
use jiff::Timestamp;
use sysinfo::{ProcessRefreshKind, ProcessesToUpdate, System};
use uuid::Uuid;

use crate::device::DeviceClock;
use crate::settings::Settings;

/// A job's processes start within this of each other, by their machines' and the disk's clocks.
const LAUNCH_SPREAD: Duration = Duration::from_secs(60);

/// Where the run goes. Only a rank among several needs the disk to find that out.
pub(crate) fn folder(settings: &Settings, started: Timestamp) -> PathBuf {
    let Settings { dir, name, job, .. } = settings;
    let folder = match job.job.ranks {
        1 => dir.join(run_folder_name(name, started)),
        _ => {
            let launched = process_start()
                .unwrap_or_default()
                .saturating_sub(LAUNCH_SPREAD);
            // Jobs with no id would otherwise all have one name, in a store that many share.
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

/// Since the Unix epoch.
fn process_start() -> Option<Duration> {
    let (pid, mut system) = (sysinfo::get_current_pid().ok()?, System::new());
    let only_its_times = ProcessRefreshKind::nothing().without_tasks();
    system.refresh_processes_specifics(ProcessesToUpdate::Some(&[pid]), false, only_its_times);
    Some(Duration::from_secs(system.process(pid)?.start_time()))
}

/// Everything but the [`host`], which takes I/O to find out.
pub(crate) fn describe(
    settings: &Settings,
    grid: Option<Grid>,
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
        device: label(device.location()),
        device_name: clock.and_then(DeviceClock::device_name),
        device_specs: clock.and_then(DeviceClock::specs),
        clock: clock.map_or(Clock::Host, |_| Clock::Device),
        first_step: settings.first_step,
        total_steps: settings.total_steps,
        tags: settings
            .tags
            .iter()
            .map(|(name, value)| (name.clone(), shown(name, value)))
            .collect(),
        grid,
        tariff: settings.tariff.clone(),
        host: Host::default(),
        build: build(),
    }
}

/// A tag goes into the run file, reports and traces.
fn shown(name: &str, value: &str) -> String {
    let mut secrets = Secrets::default();
    secrets.learn_command(&[format!("--{name}={value}")]);
    secrets.hide(value)
}

pub(crate) fn label(device: DeviceLocation) -> String {
    match device {
        DeviceLocation::Cpu => "cpu".to_owned(),
        DeviceLocation::Cuda { gpu_id } => format!("cuda:{gpu_id}"),
        DeviceLocation::Metal { gpu_id } => format!("metal:{gpu_id}"),
    }
}

pub(crate) fn host() -> Host {
    Host::here(utils::get_num_threads())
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
    }
}
