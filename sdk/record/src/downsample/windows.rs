//! Merges consecutive sensor windows as a run gets longer.
//!
//! A merged window has the joules of all its parts, and no more ticks than one of them. Ticks of
//! similar power are merged first, which keeps each phase's energy the same, and the tick with the
//! highest power is never merged.

use crate::{GpuState, Nanos, Reading, Record, RecordSink, Window};

/// A merged window lasts the run so far divided by this, so the first hour keeps every second.
const RUN_TO_WINDOW: u64 = 3600;
/// The longest that a merged window may last.
const MAX_LENGTH: Nanos = Nanos(60_000_000_000);
/// A window also ends after this many steps and phases, because a reader holds those in memory
/// until the window arrives.
const MAX_INTERVALS: u32 = 200;
const MAX_TICKS: usize = 10;

#[derive(Default)]
pub(super) struct WindowMerger {
    held: Option<Window>,
    intervals: u32,
}

impl WindowMerger {
    pub(super) fn count_interval(&mut self) {
        self.intervals = self.intervals.saturating_add(1);
    }

    pub(super) fn add(&mut self, window: &Window, sink: &mut impl RecordSink) {
        match self.held.as_mut().filter(|held| can_merge(held, window)) {
            Some(held) => merge(held, window.clone()),
            None => {
                self.flush(sink);
                self.held = Some(window.clone());
            }
        }
        let is_due = |held: &Window| {
            held.duration() >= Nanos(held.start_ns.0 / RUN_TO_WINDOW).min(MAX_LENGTH)
        };
        if self.intervals >= MAX_INTERVALS || self.held.as_ref().is_some_and(is_due) {
            self.flush(sink);
        }
    }

    pub(super) fn flush(&mut self, sink: &mut impl RecordSink) {
        if let Some(window) = self.held.take() {
            self.intervals = 0;
            sink.record(&Record::Window(window));
        }
    }
}

/// A gap in the readings, or a change in how a sensor is read, starts a new window.
fn can_merge(held: &Window, next: &Window) -> bool {
    let method = |reading: &Option<Reading>| {
        let lacks_power = |reading: &Reading| reading.gpu.is_some() && reading.watts.is_empty();
        reading
            .as_ref()
            .map(|reading| (reading.integrated, lacks_power(reading)))
    };
    held.start_ns + held.duration() == next.start_ns
        && (held.readings.iter().map(method)).eq(next.readings.iter().map(method))
}

fn merge(held: &mut Window, mut next: Window) {
    fill_in_power(held);
    fill_in_power(&mut next);
    let weight = next.duration().as_secs() / (held.duration() + next.duration()).as_secs();
    let pairs = held.readings.iter_mut().zip(next.readings);
    for (held, next) in pairs.filter_map(|(held, next)| held.as_mut().zip(next)) {
        held.joules += next.joules;
        held.watts.extend(next.watts);
        let [before, now] = [held.share, next.share].map(|share| share.unwrap_or(1.0));
        held.share = (held.share.or(next.share)).map(|_| before + (now - before) * weight as f32);
        held.gpu = next
            .gpu
            .map(|state| merge_gpu_states(held.gpu.take(), state));
    }
    let sum = |a: Option<Nanos>, b: Option<Nanos>| Some(a? + b?);
    held.ticks_ns.extend(next.ticks_ns);
    held.process_cpu_ns = sum(held.process_cpu_ns, next.process_cpu_ns);
    held.sampler_cpu_ns = sum(held.sampler_cpu_ns, next.sampler_cpu_ns);
    held.resident_bytes = next.resident_bytes;
    while held.ticks_ns.len() > MAX_TICKS {
        merge_ticks(held, most_similar_ticks(held));
    }
}

/// Gives a reading that has only joules its mean power in every tick. GPUs are skipped: their power
/// is a check on their energy counter, so it must not be derived from that counter.
fn fill_in_power(window: &mut Window) {
    let (seconds, ticks) = (window.duration().as_secs(), window.ticks_ns.len());
    for reading in window.readings.iter_mut().flatten() {
        if reading.watts.is_empty() && reading.gpu.is_none() && seconds > 0.0 {
            reading.watts = vec![(reading.joules / seconds) as f32; ticks];
        }
    }
}

/// Keeps the latest state, except for the figures whose maximum the report shows.
fn merge_gpu_states(before: Option<GpuState>, now: GpuState) -> GpuState {
    let before = before.unwrap_or_default();
    GpuState {
        memory_used_bytes: now.memory_used_bytes.max(before.memory_used_bytes),
        temperature_c: now.temperature_c.max(before.temperature_c),
        shared: now.shared.max(before.shared),
        ..now
    }
}

/// The first of the two neighbouring ticks whose merging adds the least squared error.
fn most_similar_ticks(window: &Window) -> usize {
    let watts = |tick: usize| {
        let readings = window.readings.iter().flatten();
        readings.filter_map(move |reading| reading.watts.get(tick).copied().map(f64::from))
    };
    let ticks = 0..window.ticks_ns.len();
    let total = |tick: &usize| watts(*tick).sum::<f64>();
    let highest = ticks.clone().max_by(|a, b| total(a).total_cmp(&total(b)));
    let error = |&first: &usize| {
        let [a, b] = [first, first + 1].map(|tick| window.ticks_ns[tick].as_secs());
        let differences = watts(first).zip(watts(first + 1)).map(|(a, b)| a - b);
        differences
            .map(|difference| difference * difference)
            .sum::<f64>()
            * a
            * b
            / (a + b)
    };
    (0..ticks.end - 1)
        .filter(|&first| highest != Some(first) && highest != Some(first + 1))
        .min_by(|a, b| error(a).total_cmp(&error(b)))
        .unwrap_or(0)
}

fn merge_ticks(window: &mut Window, first: usize) {
    let second = window.ticks_ns.remove(first + 1);
    window.ticks_ns[first] += second;
    let weight = second.0 as f64 / window.ticks_ns[first].0.max(1) as f64;
    let readings = window.readings.iter_mut().flatten();
    for Reading { watts, .. } in readings.filter(|reading| reading.watts.len() > first + 1) {
        let rise = watts.remove(first + 1) - watts[first];
        watts[first] += rise * weight as f32;
    }
}
