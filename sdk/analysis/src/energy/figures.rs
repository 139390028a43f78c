//! The energy and emissions of a summary. `None` means unknown, never zero.

use std::collections::BTreeMap;

use candle_meter_record::{Basis, Hardware, Place, Scope};
use serde::Serialize;

/// What the hardware drew during a run, before the building's overhead.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Energy {
    /// The sum of the components.
    pub total_j: Option<f64>,
    /// The weakest basis among them.
    pub basis: Option<Basis>,
    /// How much of the total comes from a model.
    pub modelled_j: Option<f64>,
    /// How much of it fell outside every step and phase. The outermost phases have the rest.
    pub outside_j: Option<f64>,
    /// How much of it was above the idle baseline.
    pub above_idle_j: Option<f64>,
    /// The energy over the time that it was read in.
    pub power_avg_w: Option<f64>,
    /// The highest reading of all the components together, and at least the mean.
    pub power_peak_w: Option<f64>,
    /// The idle baseline.
    pub idle_w: Option<f64>,
    /// Whether the run was too short for the sensors to follow.
    pub too_short: bool,
    /// Each part of the machine.
    pub components: Vec<Component>,
    /// The power of each calibrated kind of layer.
    pub calibrated_w: BTreeMap<String, f64>,
    /// The load of the process and its descendants, as a share of the CPUs that they may use.
    pub cpu_utilization_percent: Option<f64>,
    /// The mean of their resident memory.
    pub resident_bytes: Option<u64>,
    /// What reading the sensors cost, as a share of one core.
    pub sampler_cpu_percent: Option<f64>,
}

/// One part of the machine.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Component {
    /// `cpu`, `ram`, `gpu0`, `gpu1` and so on.
    pub name: String,
    /// What it is.
    pub hardware: Hardware,
    /// Its energy.
    pub joules: Option<f64>,
    /// How that is known.
    pub basis: Basis,
    /// Whose it is.
    pub scope: Scope,
    /// Whether others used the device too, or were entitled to.
    pub shared: bool,
    /// The method, in words.
    pub method: String,
    /// How to get a measurement in place of a model.
    pub hint: Option<String>,
    /// The share of the run's time in which it was read, from 0 to 1.
    pub coverage: f64,
    /// Its energy over that time.
    pub power_avg_w: Option<f64>,
    /// Its highest reading, and at least its mean.
    pub power_peak_w: Option<f64>,
    /// The rest of what a GPU reports.
    pub gpu: Option<GpuSummary>,
}

/// A GPU's state over a run, read once a second.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct GpuSummary {
    /// The product's name.
    pub model: Option<String>,
    /// Its UUID.
    pub uuid: Option<String>,
    /// The integral of its power, as a check on its counter.
    pub integrated_j: Option<f64>,
    /// The mean share of time in which a kernel was running.
    pub utilization_percent: Option<f64>,
    /// The most memory in use, by all processes.
    pub memory_peak_bytes: Option<u64>,
    /// Its installed memory.
    pub memory_total_bytes: Option<u64>,
    /// The highest temperature.
    pub temperature_peak_c: Option<u32>,
    /// The mean clock of its streaming multiprocessors.
    pub sm_clock_mhz: Option<f64>,
    /// The mean clock of its memory.
    pub memory_clock_mhz: Option<f64>,
    /// The last power limit.
    pub power_limit_w: Option<f64>,
    /// For how long each cause held its clocks down.
    pub throttled_s: Option<BTreeMap<String, f64>>,
}

/// The energy of one phase.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Usage {
    /// Of all the components.
    pub energy_j: Option<f64>,
    /// The run's basis, or `Apportioned` in place of `Measured` if the phase is too short.
    pub energy_basis: Option<Basis>,
    /// Of each component, by name.
    pub component_energy_j: BTreeMap<String, f64>,
    /// How much of it was above the idle baseline.
    pub energy_above_idle_j: Option<f64>,
    /// The share of its time in which the least read component was read, from 0 to 1.
    pub coverage: Option<f64>,
    /// The energy over the time.
    pub power_avg_w: Option<f64>,
    /// The highest reading of all the components together, and at least the mean.
    pub power_peak_w: Option<f64>,
    /// Whether its stays were too short for the sensors. It then has a share of the energy around
    /// it, and no power of its own.
    pub too_short: bool,
}

/// A run's carbon: its energy, times the PUE, times the intensity.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Emissions {
    /// The product of the three.
    pub kg_co2e: Option<f64>,
    /// The building's energy over its computers'.
    pub pue: Option<f64>,
    /// The intensity. If it changed over the run, its mean by energy.
    pub g_per_kwh: Option<f64>,
    /// Where the intensity is from.
    pub source: Option<String>,
    /// The year that it describes.
    pub year: Option<u16>,
    /// The place that the user named.
    pub place: Option<Place>,
    /// Whether the world's average stands in for an intensity that is not known.
    pub assumed: bool,
}
