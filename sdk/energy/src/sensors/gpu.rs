//! The sensor for NVIDIA GPUs, which reads energy, power and state through NVML. Any NVML call may
//! be unsupported or fail.

use std::time::Duration;

use candle_meter_record::clock::{self, Instant};
use candle_meter_record::{Basis, GpuState, Hardware, Nanos, Reading, Scope, Sensor};
use nvml_wrapper::enum_wrappers::device::{Clock, TemperatureSensor};
use nvml_wrapper::enums::device::SampleValue;
use nvml_wrapper::error::{Bits, NvmlError};
use nvml_wrapper::structs::device::FieldId;
use nvml_wrapper::sys_exports::field_id::NVML_FI_DEV_POWER_INSTANT;
use nvml_wrapper::{Device, Nvml};

use super::choice::{GpuChoice, SensorChoice};
use super::counter::{Reconciler, UPDATE_PERIOD};
use super::reader::{FinishedWindow, SensorReader};
use crate::nvml::raw;
use crate::warning::SensorWarning;

/// On most GPUs since Ampere, NVML's ordinary power reading is a mean over this period.
const MEAN_PERIOD: Duration = Duration::from_secs(1);
/// How often the energy counter is polled while waiting for its next update.
const COUNTER_POLL: Duration = Duration::from_millis(4);

/// The bits of `nvmlClocksEventReasons`, with our name for each. nvml-wrapper lacks the last two.
const THROTTLE_REASONS: [(u64, &str); 9] = [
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

/// Opens a reader for each chosen GPU, and adds a warning for any that will be missing.
pub(super) fn open_all<'nvml>(
    nvml: &'nvml Nvml,
    choice: &SensorChoice,
    warnings: &mut Vec<SensorWarning>,
) -> Vec<Box<dyn SensorReader + 'nvml>> {
    let training_gpu = choice.training_gpu.as_deref();
    let uuids = match &choice.gpus {
        GpuChoice::Exactly(uuids) => uuids.clone(),
        _ => uuids_in_use(nvml, training_gpu),
    };
    if uuids.is_empty() {
        warnings.push(SensorWarning::NoGpuEnergy(
            "the meter cannot tell which GPU the run trains on. Turn on its feature `cuda`, or \
             give the UUID in CANDLE_METER_GPUS"
                .into(),
        ));
    }
    let (mut gpus, mut unopened) = (Vec::<Gpu<'_>>::new(), Vec::new());
    for uuid in uuids {
        match find(nvml, &uuid) {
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
        warnings.push(SensorWarning::NoGpuEnergy(format!(
            "NVML did not open {}. `nvidia-smi -L` lists the UUIDs",
            unopened.join(", ")
        )));
    }
    let trains_on = training_gpu.and_then(|uuid| find(nvml, uuid).ok()?.0.uuid().ok());
    if let Some(uuid) = trains_on.filter(|uuid| gpus.iter().all(|gpu| gpu.uuid != *uuid)) {
        warnings.push(SensorWarning::NoGpuEnergy(format!(
            "the run trains on {uuid}, which `gpus` or CANDLE_METER_GPUS does not name"
        )));
    }
    gpus.into_iter().map(|gpu| Box::new(gpu) as _).collect()
}

/// The training GPU and any other that this process uses. GPUs are identified by UUID, because
/// CUDA and NVML number them differently.
fn uuids_in_use(nvml: &Nvml, training_gpu: Option<&str>) -> Vec<String> {
    let count = nvml.device_count().unwrap_or(0);
    let devices = (0..count).filter_map(|index| nvml.device_by_index(index).ok());
    let runs_this_process = |device: &Device<'_>| {
        let processes = device.running_compute_processes().unwrap_or_default();
        processes
            .iter()
            .any(|process| process.pid == std::process::id())
    };
    let is_only_choice = count == 1 && training_gpu.is_none();
    let used = devices.filter(|device| is_only_choice || runs_this_process(device));
    let used = used.filter_map(|device| device.uuid().ok());
    let training_gpu = training_gpu.map(String::from);
    training_gpu.into_iter().chain(used).collect()
}

/// Finds a GPU, and tells whether `uuid` names a MIG slice. A slice has no sensors, so its
/// parent GPU is returned.
fn find<'nvml>(nvml: &'nvml Nvml, uuid: &str) -> Result<(Device<'nvml>, bool), NvmlError> {
    let bare = uuid.trim_start_matches("GPU-").trim_start_matches("MIG-");
    let gpu = nvml.device_by_uuid(format!("GPU-{bare}"));
    gpu.map(|gpu| (gpu, false)).or_else(|error| {
        let slice = nvml.device_by_uuid(format!("MIG-{bare}"));
        Ok((slice.map_err(|_| error)?.mig_parent_device()?, true))
    })
}

struct Gpu<'nvml> {
    device: Device<'nvml>,
    name: String,
    uuid: String,
    /// Whether the GPU is split into MIG slices.
    is_sliced: bool,
    /// Whether the GPU shares a module with a CPU. Its energy counter then includes that CPU and
    /// its memory, which have their own sensors, so the counter is not used.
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
            is_on_a_module: raw::is_on_a_module(&device),
            has_instant_power: !lacks_instant_power,
            device,
            name,
            uuid,
            period,
            energy: Reconciler::default(),
        }
    }

    fn watts(&self) -> Result<f64, NvmlError> {
        let milliwatts = match self.has_instant_power {
            true => instant_milliwatts(&self.device).or_else(|_| self.device.power_usage())?,
            false => self.device.power_usage()?,
        };
        Ok(f64::from(milliwatts) / 1e3)
    }

    /// The energy counter, in joules.
    fn count_j(&self) -> Option<f64> {
        if self.is_on_a_module {
            return None;
        }
        Some(self.device.total_energy_consumption().ok()? as f64 / 1e3)
    }

    /// Estimates the counter's exact value at `instant`. The counter lags by up to one update
    /// period, which is 1% of a ten-second run, so this waits for the next update and extrapolates
    /// back.
    fn count_j_at(&self, instant: Instant) -> Option<f64> {
        let (stale, waiting_since) = (self.count_j()?, clock::now());
        while clock::since(waiting_since) < UPDATE_PERIOD + 2 * COUNTER_POLL {
            clock::sleep(COUNTER_POLL);
            let fresh = self.count_j()?;
            if fresh != stale {
                let since = clock::since(instant).saturating_sub(COUNTER_POLL / 2);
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
            let active = THROTTLE_REASONS.iter().filter(|(bit, _)| bits & bit != 0);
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

/// Whether more than one process uses the GPU. Inside a container NVML reports the host's process
/// ids, so they can be counted but not compared with ours. One process can be in both lists.
fn has_other_processes(device: &Device<'_>) -> Option<bool> {
    let compute = device.running_compute_processes().ok()?;
    let graphics = device.running_graphics_processes().unwrap_or_default();
    let mut pids = compute.iter().chain(&graphics).map(|process| process.pid);
    let first = pids.next();
    Some(compute.len() > 1 || pids.any(|pid| Some(pid) != first))
}

fn instant_milliwatts(device: &Device<'_>) -> Result<u32, NvmlError> {
    let mut fields = device.field_values_for(&[FieldId(NVML_FI_DEV_POWER_INSTANT)])?;
    match fields.pop().ok_or(NvmlError::NotSupported)??.value? {
        SampleValue::U32(milliwatts) => Ok(milliwatts),
        _ => Err(NvmlError::NotSupported),
    }
}

impl SensorReader for Gpu<'_> {
    fn describe(&self) -> Sensor {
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

    fn start(&mut self, start: Instant) {
        self.energy.start(self.count_j_at(start));
    }

    fn tick(&mut self, _: Nanos) {
        self.energy.tick(self.watts().ok());
    }

    fn end_window(
        &mut self,
        window: &FinishedWindow<'_>,
        warnings: &mut Vec<SensorWarning>,
    ) -> Option<Reading> {
        let count_j = match window.is_last {
            true => self.count_j_at(window.end),
            false => self.count_j(),
        };
        let Some(reading) = self
            .energy
            .end_window(&self.name, window, count_j, warnings)
        else {
            warnings.push(SensorWarning::Gap {
                sensor: self.name.clone(),
                cause: match self.watts() {
                    Err(NvmlError::UnexpectedVariant(27)) => "its sensors were not ready".into(),
                    Err(NvmlError::NotSupported) => {
                        "NVML has neither energy nor power for it, as on a Jetson or a vGPU".into()
                    }
                    Err(error) => format!("NVML gave neither energy nor power ({error})"),
                    Ok(_) => "too few of its power readings succeeded in time".into(),
                },
            });
            return None;
        };
        let state = self.state();
        if state.shared == Some(true) {
            warnings.push(SensorWarning::SharedGpu(self.name.clone()));
        }
        Some(Reading {
            gpu: Some(state),
            ..reading
        })
    }
}
