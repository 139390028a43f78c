//! Writes stored runs as a trace in Chrome's JSON format, which Perfetto opens. Phases, steps,
//! layers and operators become slices, and sensor readings become counters.

mod memory;
mod tracks;

use std::io::{self, Write};

use candle_meter_analysis::{OperatorCall, Span, Traced};
use candle_meter_record::{Clock, Interval, Nanos, Phase, Record, Sensor, Step, Window};
use candle_meter_report::{StoredRank, StoredRun, Visit};
use serde_json::{Value, json};

use self::tracks::{Events, Process, ThreadId, Track};
use crate::WriteError;

const GIB: f64 = (1_u64 << 30) as f64;

/// Returns when a span ran, by either the host's clock or the device's.
type TimeOfSpan = fn(&Span) -> Option<Interval>;

/// Writes each rank as a process. Every run starts at 0, so that several can be compared.
pub fn write(runs: &[StoredRun], output: &mut dyn Write) -> Result<(), WriteError> {
    let mut events = Events::begin(output)?;
    for run in runs {
        for rank in run.ranks() {
            let delay = rank.run.started.duration_since(run.started());
            let mut writer = RankWriter {
                process: events.process(&title(rank), delay.unsigned_abs().into())?,
                device_track: (rank.run.clock == Clock::Device).then_some(Track::Device),
                sensors: Vec::new(),
            };
            rank.visit(|visit| match visit {
                Visit::Step(traced) => Ok(writer.step(&traced)?),
                Visit::Record(record) => writer.record(record),
            })?;
            memory::write(&mut writer.process, rank)?;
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

/// Writes the records of one rank.
struct RankWriter<'a, 'w> {
    process: Process<'a, 'w>,
    /// The device's track, if the run was timed on the device.
    device_track: Option<Track>,
    sensors: Vec<Sensor>,
}

impl RankWriter<'_, '_> {
    fn record(&mut self, record: &Record) -> Result<(), WriteError> {
        match record {
            Record::Sensor(sensor) => self.sensors.push(sensor.clone()),
            Record::Window(window) => self.window(window)?,
            Record::Phase(phase) => self.phase(phase)?,
            _ => {}
        }
        Ok(())
    }

    fn phase(&mut self, phase: &Phase) -> io::Result<()> {
        let (process, time) = (&mut self.process, phase.interval());
        let thread =
            process.reserve_thread(Track::Phases(phase.path.matches('/').count()), time)?;
        process.slice(thread, &phase.path, "phase", time, json!({}))
    }

    fn step(&mut self, traced: &Traced<'_>) -> io::Result<()> {
        let (process, step, spans) = (&mut self.process, &traced.step, traced.spans());
        let main_track = self.device_track.unwrap_or(Track::Host);
        let on_host = self.device_track.and(host_extent(step));
        // Operators are timed only on the run's clock.
        let calls = traced.operator_calls();
        let clocks: [(_, _, TimeOfSpan, &[_]); 2] = [
            (
                main_track,
                Some(step.extent()),
                |span| Some(span.ran),
                &calls,
            ),
            (Track::Host, on_host, |span| span.host, &[]),
        ];
        for (track, extent, time_of, calls) in clocks {
            let Some(extent) = extent else { continue };
            let thread = process.reserve_thread(track, extent)?;
            let arguments = step_arguments(traced);
            process.slice(thread, "step", step.group().kind(), extent, arguments)?;
            // Only a damaged file has a span outside its step.
            let is_inside = |time: &Interval| time.end_ns <= extent.end_ns;
            let mut calls = calls.iter().filter(|call| is_inside(&call.ran)).peekable();
            for span in &spans {
                let Some(time) = time_of(span).filter(is_inside) else {
                    continue;
                };
                // Of two slices that start together, a reader takes the first as the parent.
                while let Some(call) = calls.next_if(|call| call.ran.start_ns < time.start_ns) {
                    operator(process, thread, call)?;
                }
                let arguments = span_arguments(span, step);
                process.slice(thread, span.name(), span.part.name(), time, arguments)?;
            }
            calls.try_for_each(|call| operator(process, thread, call))?;
        }
        let loss = step.values.loss.map(|loss| loss.0);
        process.counter(&step.phase, "loss", step.extent().end_ns, loss)
    }

    fn window(&mut self, window: &Window) -> io::Result<()> {
        let process = &mut self.process;
        let whole = Interval::lasting(window.start_ns, window.duration());
        for (Sensor { name, basis, .. }, reading) in self.sensors.iter().zip(&window.readings) {
            let Some(reading) = reading else {
                // A counter keeps showing its last value, so a missing reading gets a slice.
                let thread = process.reserve_thread(Track::Gaps, whole)?;
                let title = format!("no reading of {name}");
                process.slice(thread, &title, "gap", whole, json!({}))?;
                continue;
            };
            let power = format!("{name} power, {}", basis.name());
            if reading.watts.is_empty() {
                let mean_watts = reading.joules / whole.duration().as_secs();
                process.counter(&power, "W", whole.start_ns, Some(mean_watts))?;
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
        let resident = window.resident_bytes.map(gib);
        process.counter("resident memory", "GiB", whole.end_ns, resident)
    }
}

fn operator(
    process: &mut Process<'_, '_>,
    thread: ThreadId,
    call: &OperatorCall<'_>,
) -> io::Result<()> {
    let arguments = json!({"shape": call.shape, "basis": call.basis});
    process.slice(thread, call.op, "operator", call.ran, arguments)
}

fn gib(bytes: u64) -> f64 {
    bytes as f64 / GIB
}

/// The step's interval on the host. Only the timeline includes phases inside the step.
fn host_extent(step: &Step) -> Option<Interval> {
    let segments = step.timeline.iter().filter_map(|segment| segment.host_ns);
    let duration = segments.sum::<Nanos>().max(step.host?.total());
    Some(Interval::lasting(step.start_ns, duration))
}

fn step_arguments(traced: &Traced<'_>) -> Value {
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

fn span_arguments(span: &Span, step: &Step) -> Value {
    let call = span.call.as_ref();
    let graph = call.and_then(|call| step.calls.get(call.index)?.graph.as_ref());
    let graph = graph.filter(|graph| !graph.dtype.is_empty());
    json!({
        "apportioned_energy_j": span.joules,
        "kind": call.map(|call| &call.layer.kind),
        "inferred": call.and_then(|call| call.layer.inferred.then_some(true)),
        "activation_bytes": call.and_then(|call| call.activation_bytes),
        "shape": graph.map(|graph| format!("{}{:?}", graph.dtype, graph.shape)),
    })
}
