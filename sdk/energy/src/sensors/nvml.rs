//! NVIDIA's GPUs, through the management library of their driver. Any call may be missing or fail.

use std::collections::BTreeSet;
use std::mem::ManuallyDrop;
use std::path::Path;
use std::time::Duration;

use candle_meter_record::clock::{self, Instant};
use candle_meter_record::{Basis, GpuState, Hardware, Nanos, Reading, Scope, Sensor};
use nvml_wrapper::enum_wrappers::device::{Clock, TemperatureSensor};
use nvml_wrapper::enums::device::SampleValue;
use nvml_wrapper::error::{Bits, NvmlError};
use nvml_wrapper::structs::device::FieldId;
use nvml_wrapper::sys_exports::field_id::NVML_FI_DEV_POWER_INSTANT;
use nvml_wrapper::{Device, Nvml};

use super::counter::{Reconciler, UPDATE_PERIOD};
use super::{Elapsed, GpuChoice, SensorChoice, Source};
use crate::{ControlError, Notice, raw_nvml};

/// The plain reading of power is a mean over this long on most cards since Ampere.
const MEAN_PERIOD: Duration = Duration::from_secs(1);
/// How often the counter is read while waiting for it to move.
const EDGE_POLL: Duration = Duration::from_millis(4);

/// The bits of `nvmlClocksEventReasons`, of which nvml-wrapper does not know the last two.
const THROTTLES: [(u64, &str); 9] = [
    (0x2, "clock-setting"),
    (0x4, "power-cap"),
    (0x8, "hardware"),
    (0x10, "sync-boost"),
    (0x20, "thermal"),
    (0x40, "thermal"),
    (0x80, "power-brake"),
    (0x200, "board-limit"),
    (0x400, "reliability"),
];

/// nvml-wrapper's drop panics on a library that lacks `nvmlShutdown`. Such a one stays loaded.
pub(crate) enum Library {
    Whole(Nvml),
    WithoutShutdown(ManuallyDrop<Nvml>),
}

impl Library {
    pub(crate) fn load(path: Option<&Path>) -> Result<Self, ControlError> {
        let mut builder = Nvml::builder();
        if let Some(path) = path {
            builder.lib_path(path.as_os_str());
        }
        let nvml = builder.init().map_err(ControlError::NoLibrary)?;
        Ok(match nvml.lib().nvmlShutdown {
            Ok(_) => Self::Whole(nvml),
            Err(_) => Self::WithoutShutdown(ManuallyDrop::new(nvml)),
        })
    }

    pub(crate) fn nvml(&self) -> &Nvml {
        match self {
            Self::Whole(nvml) => nvml,
            Self::WithoutShutdown(nvml) => nvml,
        }
    }

    pub(super) fn sources(
        &self,
        choice: &SensorChoice,
        notices: &mut Vec<Notice>,
    ) -> Vec<Box<dyn Source + '_>> {
        let uuids = match &choice.gpus {
            GpuChoice::Exactly(uuids) => uuids.clone(),
            _ => self.in_use(choice.training_gpu.as_deref()),
        };
        if uuids.is_empty() {
            notices.push(Notice::NoGpuEnergy(
                "the meter cannot tell which GPU trains. Turn on its feature `cuda`, or give the \
                 UUID in CANDLE_METER_GPUS"
                    .into(),
            ));
        }
        let (mut gpus, mut unopened) = (Vec::<Gpu<'_>>::new(), Vec::new());
        for uuid in uuids {
            match self.find(&uuid) {
                Ok((device, is_slice)) => {
                    let uuid = device.uuid().unwrap_or(uuid);
                    if gpus.iter().all(|gpu| gpu.uuid != uuid) {
                        let name = format!("gpu{}", gpus.len());
                        gpus.push(Gpu::new(device, name, uuid, is_slice, choice.period));
                    }
                }
                Err(error) => unopened.push(format!("{uuid} ({error})")),
            }
        }
        if !unopened.is_empty() {
            notices.push(Notice::NoGpuEnergy(format!(
                "NVML did not open {}. `nvidia-smi -L` lists the UUIDs",
                unopened.join(", ")
            )));
        }
        let trains_on =
            (choice.training_gpu.as_deref()).and_then(|uuid| self.find(uuid).ok()?.0.uuid().ok());
        if let Some(uuid) = trains_on.filter(|uuid| gpus.iter().all(|gpu| gpu.uuid != *uuid)) {
            notices.push(Notice::NoGpuEnergy(format!(
                "the run trains on {uuid}, which `gpus` or CANDLE_METER_GPUS does not name"
            )));
        }
        gpus.into_iter().map(|gpu| Box::new(gpu) as _).collect()
    }

    /// CUDA and NVML number the cards differently, so an index only serves to list them.
    fn in_use(&self, known: Option<&str>) -> Vec<String> {
        let count = self.nvml().device_count().unwrap_or(0);
        let devices = (0..count).filter_map(|index| self.nvml().device_by_index(index).ok());
        let runs_this_process = |device: &Device<'_>| {
            let processes = device.running_compute_processes().unwrap_or_default();
            processes
                .iter()
                .any(|process| process.pid == std::process::id())
        };
        let is_only_choice = count == 1 && known.is_none();
        let used = devices.filter(|device| is_only_choice || runs_this_process(device));
        let used = used.filter_map(|device| device.uuid().ok());
        known.map(String::from).into_iter().chain(used).collect()
    }

    /// Also tells whether the UUID was a MIG slice's. A slice has no sensors, so its card stands in.
    fn find(&self, uuid: &str) -> Result<(Device<'_>, bool), NvmlError> {
        let bare = uuid.trim_start_matches("GPU-").trim_start_matches("MIG-");
        let card = self.nvml().device_by_uuid(format!("GPU-{bare}"));
        card.map(|card| (card, false)).or_else(|error| {
            let slice = self.nvml().device_by_uuid(format!("MIG-{bare}"));
            Ok((slice.map_err(|_| error)?.mig_parent_device()?, true))
        })
    }
}

struct Gpu<'nvml> {
    device: Device<'nvml>,
    name: String,
    uuid: String,
    is_sliced: bool,
    /// If so its counter is the module's, with the processor and its memory, which have sensors of
    /// their own.
    is_on_a_module: bool,
    has_instant_power: bool,
    period: Duration,
    energy: Reconciler,
}

impl<'nvml> Gpu<'nvml> {
    fn new(
        device: Device<'nvml>,
        name: String,
        uuid: String,
        is_slice: bool,
        period: Duration,
    ) -> Self {
        let lacks_instant_power = matches!(
            instant_milliwatts(&device),
            Err(NvmlError::NotSupported
                | NvmlError::InvalidArg
                | NvmlError::FunctionNotFound
                | NvmlError::FailedToLoadSymbol(_))
        );
        Self {
            is_sliced: is_slice || device.mig_mode().is_ok_and(|mode| mode.current != 0),
            is_on_a_module: raw_nvml::is_on_a_module(&device),
            has_instant_power: !lacks_instant_power,
            device,
            name,
            uuid,
            period,
            energy: Reconciler::default(),
        }
    }

    fn watts(&self) -> Result<f64, NvmlError> {
        let instant = self
            .has_instant_power
            .then(|| instant_milliwatts(&self.device).ok());
        let milliwatts = instant
            .flatten()
            .map_or_else(|| self.device.power_usage(), Ok)?;
        Ok(f64::from(milliwatts) / 1e3)
    }

    fn count_j(&self) -> Option<f64> {
        if self.is_on_a_module {
            return None;
        }
        Some(self.device.total_energy_consumption().ok()? as f64 / 1e3)
    }

    /// What the counter would show at `instant` if it moved smoothly. It is up to a period out of
    /// date, which would cost a ten-second run 1%, so this waits for its next step and works back.
    fn count_j_at(&self, instant: Instant) -> Option<f64> {
        let (stale, waiting_since) = (self.count_j()?, clock::now());
        while clock::since(waiting_since) < UPDATE_PERIOD + 2 * EDGE_POLL {
            clock::sleep(EDGE_POLL);
            let fresh = self.count_j()?;
            if fresh != stale {
                let since = clock::since(instant).saturating_sub(EDGE_POLL / 2);
                return Some(
                    self.watts()
                        .map_or(fresh, |watts| fresh - watts * since.as_secs_f64()),
                );
            }
        }
        Some(stale)
    }

    fn state(&self) -> GpuState {
        let device = &self.device;
        let names = |bits: u64| {
            let active = THROTTLES.iter().filter(|(bit, _)| bits & bit != 0);
            active.map(|(_, name)| (*name).to_owned()).collect()
        };
        GpuState {
            utilization_percent: device.utilization_rates().ok().map(|rates| rates.gpu),
            memory_used_bytes: device.memory_info().ok().map(|memory| memory.used),
            temperature_c: device.temperature(TemperatureSensor::Gpu).ok(),
            sm_clock_mhz: device.clock_info(Clock::SM).ok(),
            memory_clock_mhz: device.clock_info(Clock::Memory).ok(),
            power_limit_w: device
                .enforced_power_limit()
                .ok()
                .map(|limit| limit as f32 / 1e3),
            throttled_by: throttle_bits(device).map(names),
            shared: self
                .is_sliced
                .then_some(true)
                .or_else(|| has_other_processes(device)),
        }
    }
}

fn throttle_bits(device: &Device<'_>) -> Option<u64> {
    match device.current_throttle_reasons_strict() {
        Ok(reasons) => Some(reasons.bits()),
        Err(NvmlError::IncorrectBits(Bits::U64(bits))) => Some(bits),
        Err(_) => None,
    }
}

/// In a container NVML shows the host's process ids, so only their number tells. A process that
/// computes and also draws is in both lists.
fn has_other_processes(device: &Device<'_>) -> Option<bool> {
    let computing = device.running_compute_processes().ok()?;
    let drawing = device.running_graphics_processes().unwrap_or_default();
    let ids: BTreeSet<_> = (computing.iter().chain(&drawing))
        .map(|process| process.pid)
        .collect();
    Some(computing.len().max(ids.len()) > 1)
}

fn instant_milliwatts(device: &Device<'_>) -> Result<u32, NvmlError> {
    let mut fields = device.field_values_for(&[FieldId(NVML_FI_DEV_POWER_INSTANT)])?;
    match fields.pop().ok_or(NvmlError::NotSupported)??.value? {
        SampleValue::U32(milliwatts) => Ok(milliwatts),
        _ => Err(NvmlError::NotSupported),
    }
}

impl Source for Gpu<'_> {
    fn sensor(&self) -> Sensor {
        let resolution = match self.has_instant_power {
            true => UPDATE_PERIOD,
            false => MEAN_PERIOD,
        };
        Sensor {
            name: self.name.clone(),
            hardware: Hardware::Gpu,
            model: self.device.name().ok(),
            uuid: Some(self.uuid.clone()),
            memory_bytes: self.device.memory_info().ok().map(|memory| memory.total),
            basis: Basis::Measured,
            scope: Scope::Device,
            method: "NVML".to_owned(),
            hint: None,
            resolution_ns: resolution.max(self.period).into(),
        }
    }

    fn begin(&mut self, start: Instant) {
        self.energy.begin(self.count_j_at(start));
    }

    fn tick(&mut self, _: Nanos) {
        self.energy.tick(self.watts().ok());
    }

    fn close(&mut self, window: &Elapsed<'_>, notices: &mut Vec<Notice>) -> Option<Reading> {
        let count_j = match window.is_last {
            true => self.count_j_at(window.end),
            false => self.count_j(),
        };
        let Some(reading) = self.energy.close(&self.name, window, count_j, notices) else {
            notices.push(Notice::Gap {
                sensor: self.name.clone(),
                cause: match self.watts() {
                    Err(NvmlError::UnexpectedVariant(27)) => "its sensors were not ready".into(),
                    Err(NvmlError::NotSupported) => {
                        "NVML has neither energy nor power for it, as on a Jetson or a vGPU".into()
                    }
                    Err(error) => format!("NVML gave neither energy nor power ({error})"),
                    Ok(_) => "its power could not be followed".into(),
                },
            });
            return None;
        };
        let state = self.state();
        if state.shared == Some(true) {
            notices.push(Notice::SharedGpu(self.name.clone()));
        }
        Some(Reading {
            gpu: Some(state),
            ..reading
        })
    }
}
