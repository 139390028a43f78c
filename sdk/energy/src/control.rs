//! Lists the GPUs, and changes one's power limit and clocks. Nothing else in the project does that.

use std::ops::RangeInclusive;
use std::path::Path;

use nvml_wrapper::Device;
use nvml_wrapper::enums::device::GpuLockedClocksSetting;
use nvml_wrapper::error::NvmlError;

use crate::raw_nvml;
use crate::sensors::nvml::Library;

/// Why a GPU could not be read or set.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "the messages say it")]
pub enum ControlError {
    #[error("NVML did not start ({0}). CANDLE_METER_NVML_LIB can name its library")]
    NoLibrary(NvmlError),
    #[error("this machine has {0} GPUs: choose one with --gpu. `nvidia-smi -L` lists the UUIDs")]
    NotOneGpu(u32),
    #[error(
        "there is no permission to {0}. That needs root, and in a container also CAP_SYS_ADMIN"
    )]
    NoPermission(&'static str),
    #[error("NVML could not {0}: {1}")]
    Call(&'static str, NvmlError),
}

/// NVIDIA's driver on this machine.
pub struct Driver {
    /// Such as `580.65.06`.
    pub version: Option<String>,
    /// The newest CUDA that it runs, major and minor.
    pub cuda: Option<[i32; 2]>,
    /// Those of its cards that this process may see.
    pub uuids: Vec<String>,
}

impl Driver {
    /// Asks NVML, from this file or else the system's.
    pub fn find(library: Option<&Path>) -> Result<Self, ControlError> {
        let library = Library::load(library)?;
        let nvml = library.nvml();
        let cards = 0..nvml.device_count().map_err(failed("count the GPUs"))?;
        let cuda = nvml.sys_cuda_driver_version().ok();
        Ok(Self {
            version: nvml.sys_driver_version().ok(),
            cuda: cuda.map(|version| [version / 1000, version % 1000 / 10]),
            uuids: cards
                .filter_map(|index| nvml.device_by_index(index).ok()?.uuid().ok())
                .collect(),
        })
    }
}

/// One card.
pub struct Card {
    library: Library,
    uuid: String,
}

fn failed(to: &'static str) -> impl Fn(NvmlError) -> ControlError {
    move |error| match error {
        NvmlError::NoPermission => ControlError::NoPermission(to),
        error => ControlError::Call(to, error),
    }
}

impl Card {
    /// The card with this UUID, or else the only one.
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

    /// As NVML spells it.
    pub fn uuid(&self) -> &str {
        &self.uuid
    }

    fn call<T>(
        &self,
        to: &'static str,
        call: impl FnOnce(&mut Device<'_>) -> Result<T, NvmlError>,
    ) -> Result<T, ControlError> {
        let device = self.library.nvml().device_by_uuid(&*self.uuid);
        device
            .and_then(|mut device| call(&mut device))
            .map_err(failed(to))
    }

    /// The limit that is set.
    pub fn power_limit_mw(&self) -> Result<u32, ControlError> {
        self.call("read the power limit", |device| {
            device.power_management_limit()
        })
    }

    /// The limits that it takes.
    pub fn power_range_mw(&self) -> Result<RangeInclusive<u32>, ControlError> {
        let range = self.call("read the range of power limits", |it| {
            it.power_management_limit_constraints()
        })?;
        Ok(range.min_limit..=range.max_limit)
    }

    /// The clocks that its multiprocessors take, at its highest memory clock.
    pub fn clock_range_mhz(&self) -> Result<RangeInclusive<u32>, ControlError> {
        self.call("read the range of clocks", |device| {
            let memory = device.supported_memory_clocks()?.into_iter().max();
            let clocks =
                raw_nvml::graphics_clocks_mhz(device, memory.ok_or(NvmlError::NotSupported)?)?;
            let (least, most) = clocks
                .iter()
                .min()
                .zip(clocks.iter().max())
                .ok_or(NvmlError::NotSupported)?;
            Ok(*least..=*most)
        })
    }

    /// For every user of the card.
    pub fn set_power_limit_mw(&self, limit: u32) -> Result<(), ControlError> {
        self.call("set the power limit", |device| {
            device.set_power_management_limit(limit)
        })
    }

    /// Locks its clock, or with `None` frees it.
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
