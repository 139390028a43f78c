//! The records of the power sensors: their declarations, and their readings in windows of about a
//! second.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use crate::{Basis, Nanos};

/// One source of energy figures, declared before its first [`Reading`].
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Sensor {
    /// Unique in the run: `cpu`, `ram`, `gpu0`, `gpu1` and so on.
    pub name: String,
    /// The hardware that it measures.
    pub hardware: Hardware,
    /// The product's name.
    pub model: Option<String>,
    /// A GPU's UUID.
    pub uuid: Option<String>,
    /// A GPU's installed memory.
    pub memory_bytes: Option<u64>,
    /// `Measured` or `Modelled`.
    pub basis: Basis,
    /// Whose energy it is.
    pub scope: Scope,
    /// How its figures are obtained, in words.
    pub method: String,
    /// How to get a measurement in place of a model.
    pub hint: Option<String>,
    /// Its time resolution: the shortest time that its readings can tell apart.
    pub resolution_ns: Nanos,
}

/// A part of the machine that draws power.
///
/// ```
/// # use candle_meter_record::Hardware;
/// fn host_joules(components: &[(Hardware, f64)]) -> f64 {
///     let host = components.iter().filter(|(hardware, _)| *hardware != Hardware::Gpu);
///     host.map(|(_, joules)| joules).sum()
/// }
/// assert_eq!(host_joules(&[(Hardware::Gpu, 900.0), (Hardware::Cpu, 80.0)]), 80.0);
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Hardware {
    /// A graphics card, with its memory.
    Gpu,
    /// The processors.
    #[default]
    Cpu,
    /// The main memory.
    Ram,
}

/// Whose energy a figure covers.
///
/// ```
/// # use candle_meter_record::Scope;
/// /// Whether a component's energy may include other programs' work.
/// fn includes_others(scope: Scope, shared: bool) -> bool {
///     scope == Scope::Device && shared
/// }
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Scope {
    /// The whole device's, whoever used it.
    #[default]
    Device,
    /// Only the share of this process and its descendants.
    Process,
}

/// The readings of every sensor over about a second. Windows follow each other without overlap.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Window {
    /// When it began, from the start of the run.
    pub start_ns: Nanos,
    /// The lengths of its ticks. Power is read at the end of each.
    pub ticks_ns: Vec<Nanos>,
    /// One for each sensor, in order of declaration. `None` is a gap.
    pub readings: Vec<Option<Reading>>,
    /// The processor time of the process, and of its descendants that have no run of their own.
    pub process_cpu_ns: Option<Nanos>,
    /// The part of that time spent on reading the sensors.
    pub sampler_cpu_ns: Option<Nanos>,
    /// The resident memory of the same processes at the end.
    pub resident_bytes: Option<u64>,
}

/// One sensor over one window.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Reading {
    /// The energy that counts towards the run.
    pub joules: f64,
    /// The power in each tick, by which that energy is distributed over time. Empty if it could not
    /// be read.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub watts: Vec<f32>,
    /// Whether the energy is the integral of the power, because there is no working energy counter.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub integrated: bool,
    /// This process's share of a device that others also used. The figures above are already scaled
    /// by it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub share: Option<f32>,
    /// A GPU's state at the end.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub gpu: Option<GpuState>,
}

/// What a GPU reports beside its power. Each figure may be missing.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct GpuState {
    /// How much of the time a kernel was running.
    pub utilization_percent: Option<u32>,
    /// Memory in use, by all processes.
    pub memory_used_bytes: Option<u64>,
    /// The die's temperature.
    pub temperature_c: Option<u32>,
    /// The clock of the streaming multiprocessors.
    pub sm_clock_mhz: Option<u32>,
    /// The memory's clock.
    pub memory_clock_mhz: Option<u32>,
    /// The power limit in force.
    pub power_limit_w: Option<f32>,
    /// Why the clocks were throttled: `power-cap`, `power-brake`, `thermal`, `hardware`,
    /// `clock-setting`, `sync-boost`, `board-limit` or `reliability`.
    pub throttled_by: Option<BTreeSet<String>>,
    /// Whether another process had work on it, or it is split into MIG slices.
    pub shared: Option<bool>,
}

impl Window {
    /// The sum of its ticks.
    pub fn duration(&self) -> Nanos {
        self.ticks_ns.iter().copied().sum()
    }

    /// The state of each GPU that was read.
    pub fn gpus(&self) -> impl Iterator<Item = &GpuState> {
        let readings = self.readings.iter().flatten();
        readings.filter_map(|reading| reading.gpu.as_ref())
    }
}

impl Reading {
    /// The integral of its power over `ticks`, if it has a power for each.
    pub fn integral(&self, ticks: &[Nanos]) -> Option<f64> {
        let energies = self.watts.iter().zip(ticks);
        let energies = energies.map(|(&watts, tick)| f64::from(watts) * tick.as_secs());
        (self.watts.len() == ticks.len()).then(|| energies.sum())
    }
}
