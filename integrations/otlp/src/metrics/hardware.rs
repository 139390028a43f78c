//! The metrics of the sensors.

use candle_meter_record::{Basis, GpuState, Hardware, JOULES_PER_KWH, Run, Sensor, Window};
use opentelemetry::KeyValue;

use super::instruments::*;
use super::store::Store;
use crate::attributes::{BASIS, text};

/// One sensor.
pub(super) struct Device {
    attributes: Vec<KeyValue>,
    memory_bytes: Option<u64>,
    /// Since the last export.
    joules: f64,
    seconds: f64,
}

impl Device {
    /// Ranks that read one GPU give it one id, so that a query can count it once. Their parts of a
    /// processor add up, so each part has its own.
    pub(super) fn new(sensor: &Sensor, run: &Run) -> Self {
        let (id, basis) = match &sensor.uuid {
            Some(uuid) => (uuid.clone(), sensor.basis),
            None if run.job.ranks == 1 => (sensor.name.clone(), sensor.basis),
            None => (
                format!("{}-rank-{}", sensor.name, run.job.rank),
                sensor.basis.max(Basis::Apportioned),
            ),
        };
        let sort = match sensor.hardware {
            Hardware::Gpu => "gpu",
            Hardware::Ram => "memory",
            _ => "cpu",
        };
        let mut attributes = vec![
            text("hw.id", &id),
            text("hw.name", &sensor.name),
            KeyValue::new("hw.type", sort),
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

    /// Takes the reading at `index` of a window.
    pub(super) fn add(&mut self, window: &Window, index: usize, run: &Run, store: &mut Store) {
        let reading = window.readings.get(index).and_then(Option::as_ref);
        let seconds = window.duration().as_secs();
        match reading {
            Some(reading) => {
                self.joules += reading.joules;
                self.seconds += seconds;
                store.measure(ENERGY, &self.attributes, reading.joules);
                if let Some(grid) = &run.grid {
                    let g_per_kwh = run
                        .hourly_intensity(window)
                        .unwrap_or(grid.intensity.g_per_kwh);
                    let grams = reading.joules / JOULES_PER_KWH * grid.pue * g_per_kwh;
                    store.measure(EMISSIONS, &self.attributes, grams);
                    let tariff = run.tariff.as_ref();
                    if let Some(usd) =
                        tariff.and_then(|it| it.electricity_usd(reading.joules * grid.pue))
                    {
                        store.measure(COST, &self.attributes, usd);
                    }
                }
            }
            None => store.update(POWER, &self.attributes, None::<f64>),
        }
        let unknown = GpuState::default();
        self.add_state(
            reading
                .and_then(|reading| reading.gpu.as_ref())
                .unwrap_or(&unknown),
            seconds,
            store,
        );
    }

    fn add_state(&self, state: &GpuState, seconds: f64, store: &mut Store) {
        let scaled =
            |figure: Option<u32>, scale: f64| figure.map(|figure| scale * f64::from(figure));
        for (instrument, figure) in [
            (GPU_UTILIZATION, scaled(state.utilization_percent, 0.01)),
            (
                GPU_MEMORY,
                state.memory_used_bytes.map(|bytes| bytes as f64),
            ),
            (
                GPU_MEMORY_LIMIT,
                self.memory_bytes.map(|bytes| bytes as f64),
            ),
            (TEMPERATURE, scaled(state.temperature_c, 1.0)),
            (GPU_SM_CLOCK, scaled(state.sm_clock_mhz, 1e6)),
            (GPU_MEMORY_CLOCK, scaled(state.memory_clock_mhz, 1e6)),
            (GPU_POWER_LIMIT, state.power_limit_w.map(f64::from)),
        ] {
            store.update(instrument, &self.attributes, figure);
        }
        for cause in state.throttled_by.iter().flatten() {
            let attributes = [&*self.attributes, &[text("candle_meter.cause", cause)]].concat();
            store.measure(GPU_THROTTLED, &attributes, seconds);
        }
    }

    /// The mean, so that what a chart draws has the run's energy under it.
    pub(super) fn settle_power(&mut self, store: &mut Store) {
        if self.seconds > 0.0 {
            store.measure(POWER, &self.attributes, self.joules / self.seconds);
            (self.joules, self.seconds) = (0.0, 0.0);
        }
    }
}
