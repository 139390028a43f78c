//! Running statistics of one sensor: its peak power, how it was read, and a GPU's state.

use candle_meter_record::{Basis, GpuState, Hardware, Nanos, Reading, Scope, Sensor, Window};

use super::curve::{SensorEnergy, higher, peak_at_least};
use crate::{Component, GpuSummary};

/// A time-weighted mean of a figure that may be missing.
#[derive(Clone, Copy, Default)]
pub(super) struct Mean {
    sum: f64,
    seconds: f64,
}

impl Mean {
    pub(super) fn add(&mut self, value: Option<impl Into<f64>>, during: Nanos) {
        if let Some(value) = value {
            self.sum += value.into() * during.as_secs();
            self.seconds += during.as_secs();
        }
    }

    pub(super) fn get(self) -> Option<f64> {
        (self.seconds > 0.0).then(|| self.sum / self.seconds)
    }
}

/// The running statistics of one sensor, apart from its energy.
#[derive(Default)]
pub(super) struct ComponentStats {
    pub(super) sensor: Sensor,
    pub(super) peak_w: Option<f64>,
    /// The share of the time in which its energy was integrated from power.
    integrated: Mean,
    /// This process's share of the device.
    share: Mean,
    is_shared: bool,
    /// A GPU's peaks and totals. Its means are in the fields below.
    gpu: GpuSummary,
    utilization: Mean,
    sm_clock: Mean,
    memory_clock: Mean,
}

impl ComponentStats {
    pub(super) fn new(sensor: Sensor) -> Self {
        Self {
            sensor,
            ..Self::default()
        }
    }

    pub(super) fn add(&mut self, reading: &Reading, window: &Window, shortest_tick: Nanos) {
        let duration = window.duration();
        let ticks = reading.watts.iter().zip(&window.ticks_ns);
        let watts = ticks
            .filter(|(_, tick)| **tick >= shortest_tick)
            .map(|(&watts, _)| watts.into());
        let even_w = (reading.watts.is_empty() && duration >= shortest_tick)
            .then(|| reading.joules / duration.as_secs());
        self.peak_w = higher(self.peak_w, watts.chain(even_w).reduce(f64::max));
        self.integrated
            .add(Some(u8::from(reading.integrated)), duration);
        self.share.add(reading.share.or(Some(1.0)), duration);
        self.is_shared |= reading.share.is_some();
        if let Some(integral) = reading.integral(&window.ticks_ns) {
            *self.gpu.integrated_j.get_or_insert_default() += integral;
        }
        if let Some(state) = &reading.gpu {
            self.add_state(state, duration);
        }
    }

    fn add_state(&mut self, state: &GpuState, duration: Nanos) {
        self.is_shared |= state.shared == Some(true);
        self.utilization.add(state.utilization_percent, duration);
        self.sm_clock.add(state.sm_clock_mhz, duration);
        self.memory_clock.add(state.memory_clock_mhz, duration);
        let gpu = &mut self.gpu;
        gpu.memory_peak_bytes = gpu.memory_peak_bytes.max(state.memory_used_bytes);
        gpu.temperature_peak_c = gpu.temperature_peak_c.max(state.temperature_c);
        gpu.power_limit_w = state.power_limit_w.map(f64::from).or(gpu.power_limit_w);
        if let Some(causes) = &state.throttled_by {
            let throttled = gpu.throttled_s.get_or_insert_default();
            for cause in causes {
                *throttled.entry(cause.clone()).or_default() += duration.as_secs();
            }
        }
    }

    /// This process's mean share of the device, if the device's energy had to be divided.
    fn process_share(&self) -> Option<f64> {
        self.share.get().filter(|&share| share < 1.0)
    }

    pub(super) fn basis(&self) -> Basis {
        self.process_share()
            .map_or(self.sensor.basis, |_| Basis::Apportioned)
    }

    pub(super) fn summary(
        &self,
        total: SensorEnergy,
        highest_mean_w: Option<f64>,
        run: Nanos,
    ) -> Component {
        let sensor = self.sensor.clone();
        let is_gpu = sensor.hardware == Hardware::Gpu;
        let share = self.process_share();
        let method = match (share, self.integrated.get().filter(|_| is_gpu)) {
            (Some(share), _) => format!(
                "{:.0}% of {}, by processor time and limit",
                100.0 * share,
                sensor.method
            ),
            (_, Some(0.99..)) => format!(
                "{}'s power, integrated because it has no energy counter",
                sensor.method
            ),
            (_, Some(0.01..)) => format!(
                "{}'s counter, and in part its integrated power",
                sensor.method
            ),
            (_, Some(_)) => format!("{}'s energy counter", sensor.method),
            (None, None) => sensor.method,
        };
        Component {
            name: sensor.name,
            hardware: sensor.hardware,
            joules: total.known_j(),
            basis: self.basis(),
            scope: share.map_or(sensor.scope, |_| Scope::Process),
            shared: self.is_shared,
            method,
            hint: sensor.hint,
            coverage: (total.seconds / run.as_secs().max(f64::EPSILON)).min(1.0),
            power_avg_w: total.watts(),
            power_peak_w: peak_at_least(self.peak_w, highest_mean_w),
            gpu: is_gpu.then(|| GpuSummary {
                model: sensor.model,
                uuid: sensor.uuid,
                memory_total_bytes: sensor.memory_bytes,
                utilization_percent: self.utilization.get(),
                sm_clock_mhz: self.sm_clock.get(),
                memory_clock_mhz: self.memory_clock.get(),
                ..self.gpu.clone()
            }),
        }
    }
}
