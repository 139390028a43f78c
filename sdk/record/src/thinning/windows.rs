//! Joins the sensors' windows as a run gets older.
//!
//! A joined window has all their joules and no more ticks than one of them. Its ticks end where the
//! power changes most, so a phase keeps its energy, and the highest stays as it was read.

use crate::{GpuState, Nanos, Reading, Record, Sink, Window};

/// A window lasts one part in so many of the run so far, so that the first hour has every second,
const AGE_OVER_LENGTH: u64 = 3600;
/// and no longer than this.
const MAX_LENGTH: Nanos = Nanos(60_000_000_000);
/// It also ends after so many steps and phases, which a reader holds until it comes.
const MAX_INTERVALS: u32 = 200;
const MAX_TICKS: usize = 10;

#[derive(Default)]
pub(super) struct Windows {
    held: Option<Window>,
    intervals: u32,
}

impl Windows {
    pub(super) fn count_interval(&mut self) {
        self.intervals = self.intervals.saturating_add(1);
    }

    pub(super) fn take(&mut self, window: &Window, sink: &mut impl Sink) {
        match self.held.as_mut().filter(|held| goes_on_with(held, window)) {
            Some(held) => join(held, window.clone()),
            None => {
                self.release(sink);
                self.held = Some(window.clone());
            }
        }
        let is_due = |held: &Window| {
            held.duration() >= Nanos(held.start_ns.0 / AGE_OVER_LENGTH).min(MAX_LENGTH)
        };
        if self.intervals >= MAX_INTERVALS || self.held.as_ref().is_some_and(is_due) {
            self.release(sink);
        }
    }

    pub(super) fn release(&mut self, sink: &mut impl Sink) {
        if let Some(window) = self.held.take() {
            self.intervals = 0;
            sink.record(&Record::Window(window));
        }
    }
}

/// A gap, or another way of reading a sensor, stays in a window of its own.
fn goes_on_with(held: &Window, next: &Window) -> bool {
    let manner = |reading: &Option<Reading>| {
        let lacks_power = |it: &Reading| it.gpu.is_some() && it.watts.is_empty();
        reading.as_ref().map(|it| (it.integrated, lacks_power(it)))
    };
    held.start_ns + held.duration() == next.start_ns
        && (held.readings.iter().map(manner)).eq(next.readings.iter().map(manner))
}

fn join(held: &mut Window, mut next: Window) {
    spell_out_power(held);
    spell_out_power(&mut next);
    let weight = next.duration().as_secs() / (held.duration() + next.duration()).as_secs();
    let pairs = held.readings.iter_mut().zip(next.readings);
    for (held, next) in pairs.filter_map(|(held, next)| held.as_mut().zip(next)) {
        held.joules += next.joules;
        held.watts.extend(next.watts);
        let [before, now] = [held.share, next.share].map(|share| share.unwrap_or(1.0));
        held.share = (held.share.or(next.share)).map(|_| before + (now - before) * weight as f32);
        held.gpu = next.gpu.map(|state| latest(held.gpu.take(), state));
    }
    let sum = |a: Option<Nanos>, b: Option<Nanos>| Some(a? + b?);
    held.ticks_ns.extend(next.ticks_ns);
    held.process_cpu_ns = sum(held.process_cpu_ns, next.process_cpu_ns);
    held.sampler_cpu_ns = sum(held.sampler_cpu_ns, next.sampler_cpu_ns);
    held.resident_bytes = next.resident_bytes;
    while held.ticks_ns.len() > MAX_TICKS {
        merge_ticks(held, most_alike(held));
    }
}

/// Gives a sensor that has only joules their mean power. A GPU's power is a check on its counter,
/// so that is never made up from it.
fn spell_out_power(window: &mut Window) {
    let (seconds, ticks) = (window.duration().as_secs(), window.ticks_ns.len());
    for reading in window.readings.iter_mut().flatten() {
        if reading.watts.is_empty() && reading.gpu.is_none() && seconds > 0.0 {
            reading.watts = vec![(reading.joules / seconds) as f32; ticks];
        }
    }
}

/// A state is a sample, so the last stands for the rest. What a report gives the most of is kept.
fn latest(before: Option<GpuState>, now: GpuState) -> GpuState {
    let before = before.unwrap_or_default();
    GpuState {
        memory_used_bytes: now.memory_used_bytes.max(before.memory_used_bytes),
        temperature_c: now.temperature_c.max(before.temperature_c),
        shared: now.shared.max(before.shared),
        ..now
    }
}

/// The first of the two neighbouring ticks whose merging adds the least squared error.
fn most_alike(window: &Window) -> usize {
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
        differences.map(|it| it * it).sum::<f64>() * a * b / (a + b)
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
    for Reading { watts, .. } in readings.filter(|it| it.watts.len() > first + 1) {
        let rise = watts.remove(first + 1) - watts[first];
        watts[first] += rise * weight as f32;
    }
}
