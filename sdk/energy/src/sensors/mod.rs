//! The sources of energy figures, and which of them a run gets.

mod choice;
#[cfg(feature = "nvml")]
mod counter;
mod host;
mod locks;
mod model;
#[cfg(feature = "nvml")]
pub(crate) mod nvml;
mod powercap;
mod rapl;
mod usage;

use std::path::Path;

use candle_meter_record::{Hardware, Nanos, Reading, Sensor};
use quanta::Instant;

use self::choice::SYSTEM_POWERCAP;
pub use self::choice::{GpuChoice, SensorChoice};
use self::host::Host;
use self::model::{CpuModel, RamModel};
use self::powercap::Powercap;
use self::rapl::Rapl;
pub(crate) use self::usage::Usage;
use crate::Notice;

/// A sensor as the sampler drives it: one `begin`, then windows of some `tick`s and a `close`.
pub(crate) trait Source {
    fn sensor(&self) -> Sensor;

    /// Takes what the first window, which began at `start`, is counted from.
    fn begin(&mut self, start: Instant);

    /// Reads the power at the end of a tick of this length.
    fn tick(&mut self, length: Nanos);

    /// `None` is a gap.
    fn close(&mut self, window: &Elapsed<'_>, notices: &mut Vec<Notice>) -> Option<Reading>;
}

/// A window that has just ended.
#[cfg_attr(
    not(feature = "nvml"),
    allow(dead_code, reason = "only a GPU's counter lags")
)]
pub(crate) struct Elapsed<'a> {
    pub(crate) ticks: &'a [Nanos],
    pub(crate) end: Instant,
    pub(crate) is_last: bool,
    pub(crate) process_cpu: Option<Nanos>,
    pub(crate) resident_bytes: Option<u64>,
}

impl Elapsed<'_> {
    fn seconds(&self) -> f64 {
        self.ticks.iter().copied().sum::<Nanos>().as_secs()
    }

    /// The energy of one power for each tick.
    fn integrate(&self, watts: &[f64]) -> f64 {
        let ticks = watts.iter().zip(self.ticks);
        ticks.map(|(watts, tick)| watts * tick.as_secs()).sum()
    }
}

/// A reading as it is stored: to a microjoule and a milliwatt, which no sensor here exceeds.
fn reading(joules: f64, watts: &[f64]) -> Reading {
    Reading {
        joules: (joules * 1e6).round() / 1e6,
        watts: (watts
            .iter()
            .map(|watts| ((watts * 1e3).round() / 1e3) as f32))
        .collect(),
        ..Reading::default()
    }
}

/// Opens the sources, and lends them to `sample` with what there is to say about the missing ones.
pub(crate) fn with_sources(
    choice: &SensorChoice,
    sample: impl FnOnce(&mut [Box<dyn Source + '_>], Vec<Notice>),
) {
    let (mut sources, mut notices) = (Vec::new(), Vec::new());
    let wants_gpus = match &choice.gpus {
        GpuChoice::Exactly(uuids) => !uuids.is_empty(),
        GpuChoice::InUse => true,
        GpuChoice::Apple => {
            let cause = "candle-meter has no sensor for Apple's GPUs";
            notices.push(Notice::NoGpuEnergy(cause.into()));
            false
        }
    };
    let mut zones = Powercap::scan(&choice.powercap);
    // A folder that the user named is taken as it is.
    if choice.powercap == Path::new(SYSTEM_POWERCAP) {
        zones.drop_unused();
    }
    sources.extend(host_sources(choice, zones, Host::this()));

    #[cfg(not(feature = "nvml"))]
    if wants_gpus {
        let cause = "candle-meter was built without its feature `nvml`";
        notices.push(Notice::NoGpuEnergy(cause.into()));
    }
    #[cfg(feature = "nvml")]
    let library = wants_gpus.then(|| nvml::Library::load(choice.nvml_library.as_deref()));
    // Bound again, so that the GPUs are dropped before the library that they borrow.
    #[cfg(feature = "nvml")]
    let mut sources: Vec<Box<dyn Source + '_>> = sources;
    #[cfg(feature = "nvml")]
    match &library {
        Some(Ok(library)) => sources.extend(library.sources(choice, &mut notices)),
        Some(Err(error)) => notices.push(Notice::NoGpuEnergy(error.to_string())),
        None => {}
    }
    sample(&mut sources, notices);
}

/// RAPL for what it covers, and a model for the rest.
fn host_sources(choice: &SensorChoice, zones: Powercap, host: Host) -> Vec<Box<dyn Source>> {
    let resolution = Nanos::from(choice.period);
    let rapl = |hardware, zones| -> Box<dyn Source> {
        Box::new(Rapl::new(hardware, zones, host.clone(), choice))
    };
    let ram_model = || Box::new(RamModel::new(resolution));
    if !zones.packages.is_empty() {
        let ram = match zones.dram.is_empty() {
            true => ram_model(),
            false => rapl(Hardware::Ram, zones.dram),
        };
        vec![rapl(Hardware::Cpu, zones.packages), ram]
    } else if !zones.platform.is_empty() {
        // The platform contains the memory.
        vec![rapl(Hardware::Cpu, zones.platform)]
    } else {
        let cpu = CpuModel::new(choice, &zones, &host);
        vec![Box::new(cpu), ram_model()]
    }
}

// Windows allows no colon in a folder's name.
#[cfg(all(test, unix))]
mod tests;
