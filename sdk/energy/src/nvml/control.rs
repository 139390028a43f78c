//! Lists the GPUs, and changes a GPU's power limit and clocks. This is the only code in the project
//! that changes a GPU's settings.

use std::ops::RangeInclusive;
use std::path::Path;

use nvml_wrapper::Device;
use nvml_wrapper::enums::device::GpuLockedClocksSetting;
use nvml_wrapper::error::NvmlError;

use super::error::ControlError;
use super::library::Library;
use super::raw;

/// NVIDIA's driver on this machine.
pub struct Driver {
    /// The driver's version, such as `580.65.06`.
    pub version: Option<String>,
    /// The newest CUDA version that the driver supports, as major and minor.
    pub cuda: Option<[i32; 2]>,
    /// The UUIDs of the GPUs that this process can see.
    pub uuids: Vec<String>,
}

impl Driver {
    /// Queries the NVML at `library`, or else the system's.
    pub fn find(library: Option<&Path>) -> Result<Self, ControlError> {
        let library = Library::load(library)?;
        let nvml = library.nvml();
        let indices = 0..nvml.device_count().map_err(failed("count the GPUs"))?;
        let cuda = nvml.sys_cuda_driver_version().ok();
        Ok(Self {
            version: nvml.sys_driver_version().ok(),
            cuda: cuda.map(|version| [version / 1000, version % 1000 / 10]),
            uuids: indices
                .filter_map(|index| nvml.device_by_index(index).ok()?.uuid().ok())
                .collect(),
        })
    }
}

/// A handle for reading and changing one GPU's power limit and clocks.
pub struct GpuControl {
    library: Library,
    uuid: String,
}

/// Converts the error of an NVML call. `action` completes the sentence "NVML could not ...".
fn failed(action: &'static str) -> impl Fn(NvmlError) -> ControlError {
    move |error| match error {
        NvmlError::NoPermission => ControlError::NoPermission(action),
        error => ControlError::Call(action, error),
    }
}

impl GpuControl {
    /// Opens the GPU with this UUID. Without a UUID, the machine must have exactly one GPU.
    pub fn open(library: Option<&Path>, uuid: Option<&str>) -> Result<Self, ControlError> {
        let library = Library::load(library)?;
        let (nvml, failed) = (library.nvml(), failed("find the GPU"));
        let device = match (uuid, nvml.device_count().map_err(&failed)?) {
            (Some(uuid), _) => {
                nvml.device_by_uuid(format!("GPU-{}", uuid.trim_start_matches("GPU-")))
            }
            (None, 1) => nvml.device_by_index(0),
            (None, count) => return Err(ControlError::NotOneGpu(count)),
        };
        let uuid = device.and_then(|device| device.uuid()).map_err(failed)?;
        Ok(Self { library, uuid })
    }

    /// The GPU's UUID, in NVML's format.
    pub fn uuid(&self) -> &str {
        &self.uuid
    }

    fn call<T>(
        &self,
        action: &'static str,
        call: impl FnOnce(&mut Device<'_>) -> Result<T, NvmlError>,
    ) -> Result<T, ControlError> {
        let device = self.library.nvml().device_by_uuid(&*self.uuid);
        device
            .and_then(|mut device| call(&mut device))
            .map_err(failed(action))
    }

    /// The current power limit.
    pub fn power_limit_mw(&self) -> Result<u32, ControlError> {
        self.call("read the power limit", |device| {
            device.power_management_limit()
        })
    }

    /// The range of power limits that the GPU accepts.
    pub fn power_range_mw(&self) -> Result<RangeInclusive<u32>, ControlError> {
        let range = self.call("read the range of power limits", |device| {
            device.power_management_limit_constraints()
        })?;
        Ok(range.min_limit..=range.max_limit)
    }

    /// The range of SM clocks that the GPU accepts at its highest memory clock.
    pub fn clock_range_mhz(&self) -> Result<RangeInclusive<u32>, ControlError> {
        self.call("read the range of clocks", |device| {
            let memory = device.supported_memory_clocks()?.into_iter().max();
            let clocks = raw::graphics_clocks_mhz(device, memory.ok_or(NvmlError::NotSupported)?)?;
            match (clocks.iter().min(), clocks.iter().max()) {
                (Some(&min), Some(&max)) => Ok(min..=max),
                _ => Err(NvmlError::NotSupported),
            }
        })
    }

    /// Sets the power limit, which affects every process on the GPU.
    pub fn set_power_limit_mw(&self, limit: u32) -> Result<(), ControlError> {
        self.call("set the power limit", |device| {
            device.set_power_management_limit(limit)
        })
    }

    /// Locks the SM clock, or unlocks it if `clock` is `None`.
    pub fn lock_clock_mhz(&self, clock: Option<u32>) -> Result<(), ControlError> {
        self.call("lock the clock", |device| match clock {
            Some(clock) => device.set_gpu_locked_clocks(GpuLockedClocksSetting::Numeric {
                min_clock_mhz: clock,
                max_clock_mhz: clock,
            }),
            None => device.reset_gpu_locked_clocks(),
        })
    }
}
