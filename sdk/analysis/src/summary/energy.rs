//! The parts of a summary that describe energy and emissions.

use std::collections::BTreeMap;

use candle_meter_record::{Basis, Hardware, Place, Scope};
use serde::{Deserialize, Serialize};

use super::non_finite;

/// The energy that the hardware used during a run. It excludes the data centre's overhead (PUE).
///
/// ```
/// # let summary = candle_meter_analysis::Summary::default();
/// let energy = &summary.energy;
/// if let Some((joules, basis)) = energy.total_j.zip(energy.basis) {
///     println!("{:.3} kWh ({basis:?})", joules / 3.6e6);
/// }
/// ```
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Energy {
    /// The sum of the components.
    pub total_j: Option<f64>,
    /// How the total is known: the least reliable basis of any component.
    pub basis: Option<Basis>,
    /// The part of the total that is modelled, not measured.
    pub modelled_j: Option<f64>,
    /// The part of the total that was used outside every step and phase. The outermost phases add
    /// up to the rest.
    pub outside_j: Option<f64>,
    /// The part of the total above the idle power, if that was measured.
    pub above_idle_j: Option<f64>,
    /// The mean power: the energy divided by the time that the readings cover.
    pub power_avg_w: Option<f64>,
    /// The highest reading of all components together. It is never below the mean.
    pub power_peak_w: Option<f64>,
    /// The power of the idle machine, if it was measured.
    pub idle_w: Option<f64>,
    /// Whether the run was too short for the sensors to measure reliably.
    pub too_short: bool,
    /// The figures of each CPU, memory and GPU.
    pub components: Vec<Component>,
    /// The measured power of each kind of layer that was calibrated.
    #[serde(deserialize_with = "non_finite::map")]
    pub calibrated_w: BTreeMap<String, f64>,
    /// The load of the process and its descendants, as a share of the CPUs that they may use.
    pub cpu_utilization_percent: Option<f64>,
    /// The mean resident memory of the process and its descendants.
    pub resident_bytes: Option<u64>,
    /// The CPU time spent reading the sensors, as a share of one core.
    pub sampler_cpu_percent: Option<f64>,
}

impl Energy {
    pub(crate) fn gpus(&self) -> impl Iterator<Item = &GpuSummary> {
        self.components.iter().filter_map(|part| part.gpu.as_ref())
    }
}

/// The energy of one part of the machine.
///
/// ```
/// # let summary = candle_meter_analysis::Summary::default();
/// for component in &summary.energy.components {
///     if let Some(watts) = component.power_avg_w {
///         println!("{}: {watts:.0} W ({})", component.name, component.method);
///     }
/// }
/// ```
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Component {
    /// `cpu`, `ram`, `gpu0`, `gpu1` and so on.
    pub name: String,
    /// The kind of hardware.
    pub hardware: Hardware,
    /// Its energy.
    pub joules: Option<f64>,
    /// How its energy is known.
    pub basis: Basis,
    /// Whether the energy is that of the whole device, or only this process's share.
    pub scope: Scope,
    /// Whether other processes used the device too, or could have.
    pub shared: bool,
    /// How the energy was obtained, in words.
    pub method: String,
    /// How to get a measurement in place of a model.
    pub hint: Option<String>,
    /// The share of the run's time that its readings cover, from 0 to 1.
    #[serde(deserialize_with = "non_finite::float")]
    pub coverage: f64,
    /// Its mean power in that time.
    pub power_avg_w: Option<f64>,
    /// Its highest reading. It is never below the mean.
    pub power_peak_w: Option<f64>,
    /// For a GPU, what it reports besides its power.
    pub gpu: Option<GpuSummary>,
}

/// A GPU's state over a run, read once a second.
///
/// ```
/// # let summary = candle_meter_analysis::Summary::default();
/// let components = summary.energy.components.iter();
/// for gpu in components.filter_map(|component| component.gpu.as_ref()) {
///     for (cause, seconds) in gpu.throttled_s.iter().flatten() {
///         println!("throttled ({cause}) for {seconds:.0} s");
///     }
/// }
/// ```
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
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
    /// The power limit at the last reading.
    pub power_limit_w: Option<f64>,
    /// The seconds for which its clocks were throttled, by cause.
    #[serde(deserialize_with = "non_finite::optional_map")]
    pub throttled_s: Option<BTreeMap<String, f64>>,
}

/// The energy of one phase.
///
/// ```
/// # let summary = candle_meter_analysis::Summary::default();
/// let validation = summary.phase("validation");
/// if let Some(joules) = validation.and_then(|phase| phase.usage.energy_j) {
///     println!("validation used {joules:.0} J");
/// }
/// ```
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Usage {
    /// The energy of all components.
    pub energy_j: Option<f64>,
    /// How `energy_j` is known. It is `Apportioned` rather than `Measured` if the phase is too
    /// short, or overlaps a phase on another thread.
    pub energy_basis: Option<Basis>,
    /// The energy of each component, by name.
    #[serde(deserialize_with = "non_finite::map")]
    pub component_energy_j: BTreeMap<String, f64>,
    /// The part of `energy_j` above the idle power, if that was measured.
    pub energy_above_idle_j: Option<f64>,
    /// The share of the phase's time that the readings cover, from 0 to 1. It is that of the
    /// component with the most gaps.
    pub coverage: Option<f64>,
    /// The mean power.
    pub power_avg_w: Option<f64>,
    /// The highest reading of all components together. It is never below the mean.
    pub power_peak_w: Option<f64>,
    /// Whether the visits to the phase were too short for the sensors. The phase then gets a share
    /// of the energy around it, and has no power figures.
    pub too_short: bool,
}

/// A run's carbon emissions: its energy × the PUE × the grid's carbon intensity.
///
/// ```
/// # let summary = candle_meter_analysis::Summary::default();
/// let emissions = &summary.emissions;
/// if let Some(kg) = emissions.kg_co2e {
///     let grid = if emissions.assumed { "the world average" } else { "the local grid" };
///     println!("{kg:.3} kg CO2e, at the intensity of {grid}");
/// }
/// ```
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Emissions {
    /// The emissions, in kilograms of CO2 equivalent.
    pub kg_co2e: Option<f64>,
    /// Power usage effectiveness: the data centre's energy divided by that of its computers.
    pub pue: Option<f64>,
    /// The carbon intensity. If it changed during the run, this is the mean weighted by energy.
    pub g_per_kwh: Option<f64>,
    /// Where the intensity is from.
    pub source: Option<String>,
    /// The year that the intensity describes.
    pub year: Option<u16>,
    /// The place that the user named.
    pub place: Option<Place>,
    /// Whether the world average was used, because the local intensity is not known.
    pub assumed: bool,
}
