//! From records to metrics.

mod delta;
mod hardware;
mod instruments;
mod schedule;
mod steps;
mod store;

use candle_meter_analysis::at_the_end;
use candle_meter_record::{Finding, Forecast, Nanos, Record, Run, Sink};
use jiff::Timestamp;
use opentelemetry::KeyValue;
use opentelemetry::metrics::Meter;

pub(crate) use self::delta::Delivered;
use self::hardware::Device;
use self::instruments::*;
pub(crate) use self::instruments::{BUCKETS_S, Kind};
pub(crate) use self::schedule::Schedule;
use self::steps::Steps;
use self::store::Store;
pub(crate) use self::store::{Point, Snapshot, Value};
use crate::attributes;

/// Hosted stores refuse a label of over 2 kB, and some of over 1 kB.
const MAX_MESSAGE_BYTES: usize = 1000;

/// What has become of the process.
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
    steps: Steps,
    devices: Vec<Device>,
    forecast: Forecast,
    /// The time that the rent has been counted for.
    rented_s: f64,
}

impl Sink for Metrics {
    fn record(&mut self, record: &Record) {
        match record {
            Record::Layer(layer) => self.steps.declare(layer),
            Record::Step(step) => {
                self.steps.add(step, &mut self.store);
                self.count_overhead("training", step.detail_cost_ns);
            }
            Record::AggregatedDetail(folded) => {
                self.steps.add_folded(folded, &mut self.store);
                self.count_overhead("training", Some(folded.sums.detail_cost_ns));
            }
            Record::Sensor(sensor) => self.devices.push(Device::new(sensor, &self.run)),
            Record::Window(window) => {
                for (index, device) in self.devices.iter_mut().enumerate() {
                    device.add(window, index, &self.run, &mut self.store);
                }
                if let Some(cpu) = window.process_cpu_ns {
                    self.store.measure(PROCESS_CPU, &[], cpu.as_secs());
                }
                self.store.update(
                    PROCESS_MEMORY,
                    &[],
                    window.resident_bytes.map(|bytes| bytes as f64),
                );
                self.count_overhead("sensors", window.sampler_cpu_ns);
            }
            Record::Forecast(forecast) => self.forecast = *forecast,
            Record::Finding(finding) => self.show_finding(finding),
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
            steps: Steps::default(),
            devices: Vec::new(),
            forecast: Forecast::default(),
            rented_s: 0.0,
        };
        metrics.store.update(
            STEPS_PLANNED,
            &[],
            run.total_steps.map(|steps| steps as f64),
        );
        // A query sees no rise in a counter that first appears above zero.
        for what in ["steps", "layer_calls", "spans", "metric_points"] {
            metrics.count_dropped(what, 0);
        }
        metrics
    }

    pub(crate) fn count_overhead(&mut self, thread: &'static str, time: Option<Nanos>) {
        if let Some(time) = time {
            let thread = [KeyValue::new("candle_meter.thread", thread)];
            self.store.measure(OVERHEAD, &thread, time.as_secs());
        }
    }

    pub(crate) fn count_dropped(&mut self, what: &'static str, count: u64) {
        self.store.measure(
            DROPPED,
            &[KeyValue::new("candle_meter.what", what)],
            count as f64,
        );
    }

    pub(crate) fn count_skipped(&mut self, traces: u64) {
        self.store.measure(SKIPPED, &[], traces as f64);
    }

    pub(crate) fn snapshot(&mut self, time: Timestamp, elapsed: Nanos, state: State) -> Snapshot {
        self.devices
            .iter_mut()
            .for_each(|device| device.settle_power(&mut self.store));
        self.store.measure(ELAPSED, &[], elapsed.as_secs());
        self.store
            .measure(INTERVAL, &[], self.schedule.interval(elapsed).as_secs());
        self.store.measure(
            SILENT_AFTER,
            &[],
            time.as_second() as f64 + self.schedule.silence_s(),
        );
        for (instrument, shown) in [(ACTIVE, State::Active), (FAILED, State::Failed)] {
            self.store
                .measure(instrument, &[], u8::from(state == shown).into());
        }
        self.count_rent(elapsed.as_secs());
        self.show_forecast(elapsed);
        self.store.snapshot(time)
    }

    /// Ranks on one machine give it one id, so that a query can count it once.
    fn count_rent(&mut self, elapsed_s: f64) {
        let more_s = (elapsed_s - self.rented_s).max(0.0);
        if let Some(usd) = self
            .run
            .tariff
            .as_ref()
            .and_then(|it| it.machine_usd(more_s))
        {
            let id = format!("host-{}", self.run.host.name.as_deref().unwrap_or_default());
            let about = [
                attributes::text("hw.id", &id),
                KeyValue::new("hw.type", "enclosure"),
            ];
            self.store.measure(COST, &about, usd);
            self.rented_s += more_s;
        }
    }

    fn show_finding(&mut self, finding: &Finding) {
        let message = &finding.message[..finding.message.floor_char_boundary(MAX_MESSAGE_BYTES)];
        let about = [
            attributes::text("candle_meter.code", &finding.code),
            attributes::text(attributes::LAYER, finding.layer.as_deref().unwrap_or("")),
            attributes::text("candle_meter.message", message),
        ];
        self.store.measure(FINDING, &about, 1.0);
    }

    fn show_forecast(&mut self, elapsed: Nanos) {
        let Forecast {
            energy_j,
            kg_co2e,
            score,
            ..
        } = self.forecast;
        let remaining_s = self.forecast.remaining_s(elapsed);
        let usd = |seconds, joules| self.run.usd(seconds, joules);
        for (instrument, estimate) in [
            (REMAINING, remaining_s),
            (
                FINAL_COST,
                at_the_end(elapsed.as_secs(), remaining_s, energy_j, usd),
            ),
            (FINAL_ENERGY, energy_j),
            (FINAL_EMISSIONS, kg_co2e.map(|kg| kg.map(|kg| 1e3 * kg))),
        ] {
            let figures = estimate.map(|it| [it.value, it.low, it.high]);
            for (index, bound) in ["value", "low", "high"].into_iter().enumerate() {
                let bound = [KeyValue::new("candle_meter.bound", bound)];
                self.store
                    .update(instrument, &bound, figures.map(|figures| figures[index]));
            }
        }
        self.store.update(STEP_ERROR, &[], score.mean_error());
    }
}
