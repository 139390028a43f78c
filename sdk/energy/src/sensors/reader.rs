//! The trait that every sensor implements, and what the sampler passes to it.

use candle_meter_record::clock::Instant;
use candle_meter_record::{Nanos, Reading, Sensor};

use crate::warning::SensorWarning;

/// Reads the energy of one piece of hardware.
///
/// The sampler's thread calls [`describe`](Self::describe) and [`start`](Self::start) once. It then
/// calls [`tick`](Self::tick) every sampling period (100 ms by default), and
/// [`end_window`](Self::end_window) about once a second and when the run ends.
pub(crate) trait SensorReader {
    /// The sensor's name, hardware and method, as the run file stores them.
    fn describe(&self) -> Sensor;

    /// Reads the initial value of any counters. The first window began at `_start`.
    fn start(&mut self, _start: Instant) {}

    /// Samples the power at the end of a tick that lasted `_length`.
    fn tick(&mut self, _length: Nanos) {}

    /// Returns the energy of the window that has just ended, or `None` if it is unknown. Anything
    /// that the user should be told goes into `warnings`.
    fn end_window(
        &mut self,
        window: &FinishedWindow<'_>,
        warnings: &mut Vec<SensorWarning>,
    ) -> Option<Reading>;
}

/// The window that has just ended: about a second of ticks.
#[cfg_attr(
    not(feature = "nvml"),
    allow(dead_code, reason = "only the GPU sensor reads `end` and `is_last`")
)]
pub(crate) struct FinishedWindow<'a> {
    /// The length of each tick.
    pub(crate) ticks: &'a [Nanos],
    pub(crate) end: Instant,
    /// Whether the run ended with this window.
    pub(crate) is_last: bool,
    /// The CPU time that this process and its descendants used in the window.
    pub(crate) process_cpu: Option<Nanos>,
    /// Their resident memory at the end of the window.
    pub(crate) resident_bytes: Option<u64>,
}

impl FinishedWindow<'_> {
    pub(super) fn seconds(&self) -> f64 {
        self.ticks.iter().copied().sum::<Nanos>().as_secs()
    }

    /// Integrates one power sample per tick over the window, giving joules.
    pub(super) fn integrate(&self, watts: &[f64]) -> f64 {
        let ticks = watts.iter().zip(self.ticks);
        ticks.map(|(watts, tick)| watts * tick.as_secs()).sum()
    }
}

/// A reading rounded for storage to a microjoule and a milliwatt. No sensor is more precise.
pub(super) fn rounded_reading(joules: f64, watts: &[f64]) -> Reading {
    let to_milliwatt = |watts: &f64| ((watts * 1e3).round() / 1e3) as f32;
    Reading {
        joules: (joules * 1e6).round() / 1e6,
        watts: watts.iter().map(to_milliwatt).collect(),
        ..Reading::default()
    }
}
