//! A trace in Chrome's JSON format, which Perfetto opens.

mod tracks;

use std::io::Write;

use candle_meter_analysis::{Span, Traced};
use candle_meter_record::{Clock, Interval, Nanos, Phase, Record, Sensor, Step, Window};
use candle_meter_report::{StoredRank, StoredRun, Visit};
use serde_json::{Value, json};

use self::tracks::{Events, Process, Track};
use crate::WriteError;

const GIB: f64 = (1_u64 << 30) as f64;

/// When a span ran, on one of the two clocks.
type TimeOfSpan = fn(&Span) -> Option<Interval>;

/// Writes each rank as a process. Every run starts at 0, so that several can be compared.
pub fn write(runs: &[StoredRun], output: &mut dyn Write) -> Result<(), WriteError> {
    let mut events = Events::begin(output)?;
    for run in runs {
        for rank in run.ranks() {
            let late = rank
                .run
                .started
                .duration_since(run.started())
                .unsigned_abs();
            let mut writer = Rank {
                process: events.process(&title(rank), late.into())?,
                work: (rank.run.clock == Clock::Device).then_some(Track::Device),
                sensors: Vec::new(),
            };
            rank.visit(|visit| match visit {
                Visit::Step(traced) => writer.step(&traced),
                Visit::Record(record) => writer.record(record),
            })?;
        }
    }
    Ok(events.end()?)
}

fn title(StoredRank { run, .. }: &StoredRank) -> String {
    let rank = (run.job.ranks > 1).then(|| format!(", rank {}", run.job.rank));
    let host = run.host.name.as_ref().map(|host| format!(" of {host}"));
    let [rank, host] = [rank, host].map(Option::unwrap_or_default);
    format!("{}{rank}, on {}{host}", run.label(), run.device)
}

struct Rank<'a, 'w> {
    process: Process<'a, 'w>,
    /// The device's track, if the run has its times.
    work: Option<Track>,
    sensors: Vec<Sensor>,
}

impl Rank<'_, '_> {
    fn record(&mut self, record: &Record) -> Result<(), WriteError> {
        match record {
            Record::Sensor(sensor) => self.sensors.push(sensor.clone()),
            Record::Window(window) => self.window(window)?,
            Record::Phase(stay) => self.phase(stay)?,
            _ => {}
        }
        Ok(())
    }

    fn phase(&mut self, stay: &Phase) -> Result<(), WriteError> {
        let track = Track::Phases(stay.path.matches('/').count());
        let lane = self.process.lane(track, stay.interval())?;
        Ok(self
            .process
            .slice(lane, &stay.path, "phase", stay.interval(), json!({}))?)
    }

    fn step(&mut self, traced: &Traced<'_>) -> Result<(), WriteError> {
        let (step, spans) = (&traced.step, traced.spans());
        let on_host = self.work.and(host_extent(step));
        let clocks: [(_, _, TimeOfSpan); 2] = [
            (
                self.work.unwrap_or(Track::Host),
                Some(step.extent()),
                |span| Some(span.ran),
            ),
            (Track::Host, on_host, |span| span.host),
        ];
        for (track, extent, time_of) in clocks {
            let Some(extent) = extent else { continue };
            let lane = self.process.lane(track, extent)?;
            self.process
                .slice(lane, "step", step.sort().kind(), extent, of_step(traced))?;
            for span in &spans {
                // Only a damaged file has a span outside its step.
                if let Some(time) = time_of(span).filter(|time| time.end_ns <= extent.end_ns) {
                    self.process.slice(
                        lane,
                        span.name(),
                        span.part.name(),
                        time,
                        of_span(span, step),
                    )?;
                }
            }
        }
        let loss = step.values.loss.map(|loss| loss.0);
        Ok(self
            .process
            .counter(&step.phase, "loss", step.extent().end_ns, loss)?)
    }

    fn window(&mut self, window: &Window) -> Result<(), WriteError> {
        let Self {
            process, sensors, ..
        } = self;
        let whole = Interval::lasting(window.start_ns, window.duration());
        for (Sensor { name, basis, .. }, reading) in sensors.iter().zip(&window.readings) {
            let Some(reading) = reading else {
                // A counter cannot be unknown, but holds its last value.
                let lane = process.lane(Track::Gaps, whole)?;
                process.slice(
                    lane,
                    &format!("no reading of {name}"),
                    "gap",
                    whole,
                    json!({}),
                )?;
                continue;
            };
            let power = format!("{name} power, {}", basis.name());
            if reading.watts.is_empty() {
                process.counter(
                    &power,
                    "W",
                    whole.start_ns,
                    Some(reading.joules / whole.duration().as_secs()),
                )?;
            }
            let mut time = window.start_ns;
            for (&watts, &tick) in reading.watts.iter().zip(&window.ticks_ns) {
                process.counter(&power, "W", time, Some(watts.into()))?;
                time += tick;
            }
            let Some(gpu) = &reading.gpu else { continue };
            for (what, unit, figure) in [
                ("utilization", "%", gpu.utilization_percent.map(f64::from)),
                ("memory", "GiB", gpu.memory_used_bytes.map(gib)),
                ("temperature", "°C", gpu.temperature_c.map(f64::from)),
                ("SM clock", "MHz", gpu.sm_clock_mhz.map(f64::from)),
            ] {
                process.counter(&format!("{name} {what}"), unit, whole.end_ns, figure)?;
            }
        }
        Ok(process.counter(
            "resident memory",
            "GiB",
            whole.end_ns,
            window.resident_bytes.map(gib),
        )?)
    }
}

fn gib(bytes: u64) -> f64 {
    bytes as f64 / GIB
}

/// Only the timeline has the host's time in a phase inside the step.
fn host_extent(step: &Step) -> Option<Interval> {
    let stretches = step.timeline.iter().filter_map(|stretch| stretch.host_ns);
    let duration = stretches.sum::<Nanos>().max(step.host?.total());
    Some(Interval::lasting(step.start_ns, duration))
}

fn of_step(traced: &Traced<'_>) -> Value {
    let (step, energy) = (&traced.step, traced.energy());
    let mut arguments = json!({
        "index": step.index,
        "phase": step.phase,
        "slow": step.slow,
        "energy_j": energy.map(|(joules, _)| joules),
        "energy_basis": energy.map(|(_, basis)| basis),
        "samples": step.values.samples,
        "tokens": step.values.tokens,
        "loss": step.values.loss,
    });
    for (part, time) in step.parts.each() {
        arguments[format!("{}_ms", part.name())] = time.map(Nanos::as_millis).into();
    }
    for (name, value) in &step.values.named {
        arguments[format!("value.{name}")] = json!(value);
    }
    arguments
}

fn of_span(span: &Span, step: &Step) -> Value {
    let call = span.call.as_ref();
    let graph = call.and_then(|call| step.calls.get(call.index)?.graph.as_ref());
    let graph = graph.filter(|graph| !graph.dtype.is_empty());
    json!({
        "apportioned_energy_j": span.joules,
        "kind": call.map(|call| &call.layer.kind),
        "activation_bytes": call.and_then(|call| call.activation_bytes),
        "shape": graph.map(|graph| format!("{}{:?}", graph.dtype, graph.shape)),
    })
}
