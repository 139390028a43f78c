//! The energy sensors, and the choice of which ones a run reads.
//!
//! # Adding a sensor
//!
//! 1. Read the trait [`SensorReader`] in `reader.rs`.
//! 2. Implement it in a new file here. The shortest example is [`RamModel`] in `model.rs`.
//! 3. In this file, add a CPU or RAM sensor to [`host_readers`], and any other to [`with_sensors`].
//!    All sensors are summed, so a new one must replace any that measures the same hardware.
//!
//! A new kind of [`Hardware`] also needs a label in the text report
//! (`sdk/analysis/src/text/energy.rs`), the OTLP metrics
//! (`integrations/otlp/src/metrics/hardware.rs`) and the codecarbon row
//! (`integrations/codecarbon/src/row.rs`).

mod choice;
#[cfg(feature = "nvml")]
mod counter;
#[cfg(feature = "nvml")]
mod gpu;
mod host;
mod locks;
mod model;
mod powercap;
mod rapl;
mod reader;
mod usage;

use std::path::Path;

use candle_meter_record::{Hardware, Nanos};

use self::choice::SYSTEM_POWERCAP;
pub use self::choice::{GpuChoice, SensorChoice};
use self::host::Host;
use self::model::{CpuModel, RamModel};
use self::powercap::Powercap;
use self::rapl::Rapl;
pub(crate) use self::reader::{FinishedWindow, SensorReader};
pub(crate) use self::usage::Usage;
#[cfg(feature = "nvml")]
use crate::nvml::Library;
use crate::warning::SensorWarning;

/// Opens the run's sensors and calls `sample` with them, and with a warning for each that is
/// missing. It takes a callback because the GPU sensors borrow the NVML library that is loaded
/// here.
pub(crate) fn with_sensors(
    choice: &SensorChoice,
    sample: impl FnOnce(&mut [Box<dyn SensorReader + '_>], Vec<SensorWarning>),
) {
    let (mut readers, mut warnings) = (Vec::new(), Vec::new());
    let wants_gpus = match &choice.gpus {
        GpuChoice::Exactly(uuids) => !uuids.is_empty(),
        GpuChoice::InUse => true,
        GpuChoice::Apple => {
            let cause = "candle-meter has no sensor for Apple's GPUs";
            warnings.push(SensorWarning::NoGpuEnergy(cause.into()));
            false
        }
    };
    let mut zones = Powercap::scan(&choice.powercap);
    // Zones in a folder that the user named are kept even if their counters are at zero.
    if choice.powercap == Path::new(SYSTEM_POWERCAP) {
        zones.drop_unused();
    }
    readers.extend(host_readers(choice, zones, Host::this()));

    #[cfg(not(feature = "nvml"))]
    if wants_gpus {
        let cause = "candle-meter was built without its feature `nvml`";
        warnings.push(SensorWarning::NoGpuEnergy(cause.into()));
    }
    #[cfg(feature = "nvml")]
    let library = wants_gpus.then(|| Library::load(choice.nvml_library.as_deref()));
    // Rebound after `library`, so that the GPU sensors are dropped before it.
    #[cfg(feature = "nvml")]
    let mut readers: Vec<Box<dyn SensorReader + '_>> = readers;
    #[cfg(feature = "nvml")]
    match &library {
        Some(Ok(library)) => readers.extend(gpu::open_all(library.nvml(), choice, &mut warnings)),
        Some(Err(error)) => warnings.push(SensorWarning::NoGpuEnergy(error.to_string())),
        None => {}
    }
    sample(&mut readers, warnings);
}

/// The CPU and memory sensors: RAPL where it is available, and a model otherwise.
fn host_readers(choice: &SensorChoice, zones: Powercap, host: Host) -> Vec<Box<dyn SensorReader>> {
    let resolution = Nanos::from(choice.period);
    let rapl = |hardware, zones| -> Box<dyn SensorReader> {
        Box::new(Rapl::new(hardware, zones, host.clone(), choice))
    };
    let ram_model = || Box::new(RamModel { resolution });
    if !zones.packages.is_empty() {
        let ram = match zones.dram.is_empty() {
            true => ram_model(),
            false => rapl(Hardware::Ram, zones.dram),
        };
        vec![rapl(Hardware::Cpu, zones.packages), ram]
    } else if !zones.platform.is_empty() {
        // The platform zone already includes the memory.
        vec![rapl(Hardware::Cpu, zones.platform)]
    } else {
        let cpu = CpuModel::new(choice, &zones, &host);
        vec![Box::new(cpu), ram_model()]
    }
}

// The tests create folders with colons in their names, which Windows does not allow.
#[cfg(all(test, unix))]
mod tests;
