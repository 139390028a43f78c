//! Turns a run's records into metrics. Their current values are kept in a `Store`, from which the
//! exporter takes a snapshot at each export.

mod delta;
mod hardware;
mod instruments;
mod operators;
mod schedule;
mod steps;
mod store;

use candle_meter_analysis::final_cost;
use candle_meter_record::{Finding, Forecast, Nanos, Record, RecordSink, Run};
use jiff::Timestamp;
use opentelemetry::KeyValue;
use opentelemetry::metrics::Meter;

pub(crate) use self::delta::DeliveredTotals;
use self::hardware::SensorMetrics;
use self::instruments::*;
pub(crate) use self::instruments::{BUCKETS_S, Kind};
pub(crate) use self::schedule::Schedule;
use self::steps::StepMetrics;
use self::store::Store;
pub(crate) use self::store::{Point, Snapshot, Value};
use crate::attributes;

/// Hosted backends reject a label of over 2 kB, and some reject one of over 1 kB.
const MAX_MESSAGE_BYTES: usize = 1000;

/// The state of the training process.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum State {
    Active,
    Finished,
    Failed,
}

pub(crate) struct Metrics {
    run: Run,
    schedule: Schedule,
    store: Store,
    steps: StepMetrics,
    sensors: Vec<SensorMetrics>,
    forecast: Forecast,
    /// The run time whose machine rent has been counted so far.
    rented_s: f64,
}

impl RecordSink for Metrics {
    fn record(&mut self, record: &Record) {
        match record {
            Record::Layer(layer) => self.steps.add_layer(layer),
            Record::Step(step) => {
                self.steps.add(step, &mut self.store);
                self.count_overhead("training", step.detail_cost_ns);
            }
            Record::AggregatedDetail(aggregated) => {
                self.steps.add_aggregated(aggregated, &mut self.store);
                self.count_overhead("training", Some(aggregated.sums.detail_cost_ns));
            }
            Record::Health(health) => {
                self.steps.add_health(health, &mut self.store);
                self.count_overhead("training", Some(health.cost_ns));
            }
            Record::Sensor(sensor) => self.sensors.push(SensorMetrics::new(sensor, &self.run)),
            Record::Window(window) => {
                for (index, sensor) in self.sensors.iter_mut().enumerate() {
                    sensor.add(window, index, &self.run, &mut self.store);
                }
                if let Some(cpu) = window.process_cpu_ns {
                    self.store.record(PROCESS_CPU, &[], cpu.as_secs());
                }
                let bytes = window.resident_bytes.map(|bytes| bytes as f64);
                self.store.record_or_remove(PROCESS_MEMORY, &[], bytes);
                self.count_overhead("sensors", window.sampler_cpu_ns);
            }
            Record::Forecast(forecast) => self.forecast = *forecast,
            Record::Finding(finding) => self.record_finding(finding),
            Record::Dropped(gap) => {
                self.count_dropped("steps", gap.steps);
                self.count_dropped("layer_calls", gap.layer_calls);
            }
            _ => {}
        }
    }
}

impl Metrics {
    pub(crate) fn new(run: &Run, schedule: Schedule, provider: Option<Meter>) -> Self {
        let mut metrics = Self {
            run: run.clone(),
            schedule,
            store: Store::new(attributes::identity(run), provider),
            steps: StepMetrics::default(),
            sensors: Vec::new(),
            forecast: Forecast::default(),
            rented_s: 0.0,
        };
        if let Some(steps) = run.total_steps {
            metrics.store.record(STEPS_PLANNED, &[], steps as f64);
        }
        // Start at zero, because a query sees no increase in a counter that first appears above it.
        for what in ["steps", "layer_calls", "spans", "metric_points"] {
            metrics.count_dropped(what, 0);
        }
        metrics
    }

    pub(crate) fn count_overhead(&mut self, thread: &'static str, time: Option<Nanos>) {
        if let Some(time) = time {
            let thread = [KeyValue::new("candle_meter.thread", thread)];
            self.store.record(OVERHEAD, &thread, time.as_secs());
        }
    }

    pub(crate) fn count_dropped(&mut self, what: &'static str, count: u64) {
        let what = [KeyValue::new("candle_meter.what", what)];
        self.store.record(DROPPED, &what, count as f64);
    }

    pub(crate) fn count_skipped(&mut self, traces: u64) {
        self.store.record(SKIPPED, &[], traces as f64);
    }

    pub(crate) fn snapshot(&mut self, time: Timestamp, elapsed: Nanos, state: State) -> Snapshot {
        let store = &mut self.store;
        for sensor in &mut self.sensors {
            sensor.record_mean_power(store);
        }
        store.record(ELAPSED, &[], elapsed.as_secs());
        store.record(INTERVAL, &[], self.schedule.interval(elapsed).as_secs());
        let silent_after = time.as_second() as f64 + self.schedule.silence_s();
        store.record(SILENT_AFTER, &[], silent_after);
        store.record(ACTIVE, &[], (state == State::Active).into());
        store.record(FAILED, &[], (state == State::Failed).into());
        self.count_rent(elapsed.as_secs());
        self.record_forecast(elapsed);
        self.store.snapshot(time)
    }

    /// Ranks on the same machine give it the same id, so that a query can count its rent once.
    fn count_rent(&mut self, elapsed_s: f64) {
        let new_s = (elapsed_s - self.rented_s).max(0.0);
        let tariff = self.run.tariff.as_ref();
        if let Some(usd) = tariff.and_then(|tariff| tariff.machine_usd(new_s)) {
            let id = format!("host-{}", self.run.host.name.as_deref().unwrap_or_default());
            let labels = [
                attributes::text("hw.id", &id),
                KeyValue::new("hw.type", "enclosure"),
            ];
            self.store.record(COST, &labels, usd);
            self.rented_s += new_s;
        }
    }

    fn record_finding(&mut self, finding: &Finding) {
        let message = &finding.message[..finding.message.floor_char_boundary(MAX_MESSAGE_BYTES)];
        let labels = [
            attributes::text("candle_meter.code", &finding.code),
            attributes::text(attributes::LAYER, finding.layer.as_deref().unwrap_or("")),
            attributes::text("candle_meter.message", message),
        ];
        self.store.record(FINDING, &labels, 1.0);
    }

    fn record_forecast(&mut self, elapsed: Nanos) {
        let (energy_j, kg_co2e) = (self.forecast.energy_j, self.forecast.kg_co2e);
        let remaining_s = self.forecast.remaining_s(elapsed);
        let usd = |seconds, joules| self.run.usd(seconds, joules);
        let cost_usd = final_cost(elapsed.as_secs(), remaining_s, energy_j, usd);
        for (instrument, estimate) in [
            (REMAINING, remaining_s),
            (FINAL_COST, cost_usd),
            (FINAL_ENERGY, energy_j),
            (FINAL_EMISSIONS, kg_co2e.map(|kg| kg.map(|kg| 1e3 * kg))),
        ] {
            let values = estimate.map(|estimate| [estimate.value, estimate.low, estimate.high]);
            for (index, bound) in ["value", "low", "high"].into_iter().enumerate() {
                let bound = [KeyValue::new("candle_meter.bound", bound)];
                self.store
                    .record_or_remove(instrument, &bound, values.map(|values| values[index]));
            }
        }
        self.store
            .record_or_remove(STEP_ERROR, &[], self.forecast.score.mean_error());
    }
}
