//! Turns sensor readings into metrics: energy, power, emissions, cost and the GPU's state.

use candle_meter_record::{Basis, GpuState, Hardware, JOULES_PER_KWH, Run, Sensor, Window};
use opentelemetry::KeyValue;

use super::instruments::*;
use super::store::Store;
use crate::attributes::{BASIS, text};

/// The metrics of one sensor.
pub(super) struct SensorMetrics {
    attributes: Vec<KeyValue>,
    memory_bytes: Option<u64>,
    /// The energy since the last export, over `seconds` of readings.
    joules: f64,
    seconds: f64,
}

impl SensorMetrics {
    /// Ranks that read the same GPU give it the same id, so that a query can count it once. Their
    /// shares of a CPU add up, so each share gets its own id.
    pub(super) fn new(sensor: &Sensor, run: &Run) -> Self {
        let (id, basis) = match &sensor.uuid {
            Some(uuid) => (uuid.clone(), sensor.basis),
            None if run.job.ranks == 1 => (sensor.name.clone(), sensor.basis),
            None => (
                format!("{}-rank-{}", sensor.name, run.job.rank),
                sensor.basis.max(Basis::Apportioned),
            ),
        };
        let hw_type = match sensor.hardware {
            Hardware::Gpu => "gpu",
            Hardware::Ram => "memory",
            _ => "cpu",
        };
        let mut attributes = vec![
            text("hw.id", &id),
            text("hw.name", &sensor.name),
            KeyValue::new("hw.type", hw_type),
            KeyValue::new(BASIS, basis.name()),
        ];
        attributes.extend(sensor.model.as_ref().map(|model| text("hw.model", model)));
        Self {
            attributes,
            memory_bytes: sensor.memory_bytes,
            joules: 0.0,
            seconds: 0.0,
        }
    }

    /// Adds this sensor's reading, which is at `index` in the window.
    pub(super) fn add(&mut self, window: &Window, index: usize, run: &Run, store: &mut Store) {
        let reading = window.readings.get(index).and_then(Option::as_ref);
        let seconds = window.duration().as_secs();
        match reading {
            Some(reading) => {
                self.joules += reading.joules;
                self.seconds += seconds;
                store.record(ENERGY, &self.attributes, reading.joules);
                if let Some(grid) = &run.grid {
                    let g_per_kwh = run
                        .hourly_intensity(window)
                        .unwrap_or(grid.intensity.g_per_kwh);
                    let grams = reading.joules / JOULES_PER_KWH * grid.pue * g_per_kwh;
                    store.record(EMISSIONS, &self.attributes, grams);
                    let tariff = run.tariff.as_ref();
                    if let Some(usd) =
                        tariff.and_then(|tariff| tariff.electricity_usd(reading.joules * grid.pue))
                    {
                        store.record(COST, &self.attributes, usd);
                    }
                }
            }
            None => store.record_or_remove(POWER, &self.attributes, None),
        }
        let unknown = GpuState::default();
        let state = reading.and_then(|reading| reading.gpu.as_ref());
        self.add_state(state.unwrap_or(&unknown), seconds, store);
    }

    fn add_state(&self, state: &GpuState, seconds: f64, store: &mut Store) {
        let scaled = |value: Option<u32>, scale: f64| value.map(|value| scale * f64::from(value));
        let bytes = |bytes: Option<u64>| bytes.map(|bytes| bytes as f64);
        for (instrument, value) in [
            (GPU_UTILIZATION, scaled(state.utilization_percent, 0.01)),
            (GPU_MEMORY, bytes(state.memory_used_bytes)),
            (GPU_MEMORY_LIMIT, bytes(self.memory_bytes)),
            (TEMPERATURE, scaled(state.temperature_c, 1.0)),
            (GPU_SM_CLOCK, scaled(state.sm_clock_mhz, 1e6)),
            (GPU_MEMORY_CLOCK, scaled(state.memory_clock_mhz, 1e6)),
            (GPU_POWER_LIMIT, state.power_limit_w.map(f64::from)),
        ] {
            store.record_or_remove(instrument, &self.attributes, value);
        }
        for cause in state.throttled_by.iter().flatten() {
            let attributes = [&*self.attributes, &[text("candle_meter.cause", cause)]].concat();
            store.record(GPU_THROTTLED, &attributes, seconds);
        }
    }

    /// Records the mean power since the last export, so that the area under a chart is the run's
    /// energy.
    pub(super) fn record_mean_power(&mut self, store: &mut Store) {
        if self.seconds > 0.0 {
            store.record(POWER, &self.attributes, self.joules / self.seconds);
            (self.joules, self.seconds) = (0.0, 0.0);
        }
    }
}
