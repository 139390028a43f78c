//! The first record of a run: what ran, and on what.

use candle_core::{Device, DeviceLocation, utils};
use candle_meter_record::{Build, Clock, FORMAT_VERSION, Grid, Host, Run};
use jiff::Timestamp;
use sysinfo::{CpuRefreshKind, MemoryRefreshKind, RefreshKind, System};
use uuid::Uuid;

use crate::device::DeviceClock;
use crate::settings::Settings;

/// Everything but the [`host`], which takes I/O to find out.
pub(crate) fn describe(
    settings: &Settings,
    grid: Option<Grid>,
    device: &Device,
    clock: Option<&DeviceClock>,
    started: Timestamp,
) -> Run {
    Run {
        format_version: FORMAT_VERSION,
        name: settings.name.clone(),
        id: Uuid::new_v4().to_string(),
        project: settings.energy.project.clone(),
        started,
        device: label(device.location()),
        device_name: clock.and_then(DeviceClock::device_name),
        clock: clock.map_or(Clock::Host, |_| Clock::Device),
        first_step: settings.first_step,
        total_steps: settings.total_steps,
        tags: settings.tags.clone(),
        grid,
        host: Host::default(),
        build: build(),
    }
}

pub(crate) fn label(device: DeviceLocation) -> String {
    match device {
        DeviceLocation::Cpu => "cpu".to_owned(),
        DeviceLocation::Cuda { gpu_id } => format!("cuda:{gpu_id}"),
        DeviceLocation::Metal { gpu_id } => format!("metal:{gpu_id}"),
    }
}

pub(crate) fn host() -> Host {
    let system = System::new_with_specifics(
        RefreshKind::nothing()
            .with_cpu(CpuRefreshKind::nothing())
            .with_memory(MemoryRefreshKind::nothing().with_ram()),
    );
    let cpu = system.cpus().first().map(|cpu| cpu.brand().trim());
    Host {
        os: std::env::consts::OS.to_owned(),
        arch: std::env::consts::ARCH.to_owned(),
        cpu: cpu.filter(|name| !name.is_empty()).map(String::from),
        threads: utils::get_num_threads(),
        allowed_threads: std::thread::available_parallelism().ok().map(usize::from),
        memory_bytes: Some(system.total_memory()).filter(|&bytes| bytes > 0),
    }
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
