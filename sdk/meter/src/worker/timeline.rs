//! Turns a trace's marks into durations. [`Timeline::split`] adds them up into a step's data,
//! forward, backward and optimizer time, and into each layer call's.
//!
//! [`Attribution`] only labels each mark with the part of the step and the layer call that the time
//! after it counts towards: for a mark of the backward pass, `Part::Backward` and the mark's call.

use candle_meter_record::{Interval, Nanos, Part, Parts, Times, clock};

use super::attribution::Attribution;
use crate::capture::{Activity, Trace};
use crate::device::{Event, Fault};

/// The longest gap between two events that counts as event overhead.
const MAX_EVENT_COST: Nanos = Nanos(5000);

/// Whether the device has finished the trace's work. A stream runs in order, so the last event
/// decides.
pub(super) fn is_ready(trace: &mut Trace) -> bool {
    let (now, last) = (clock::now(), trace.events.iter().flatten().next_back());
    let is_pending = last.is_some_and(Event::is_pending);
    if is_pending {
        trace.pending_at = Some(now);
    }
    !is_pending
}

/// The time of each of a trace's marks, on one clock.
pub(super) struct Timeline {
    times: Vec<Nanos>,
    /// How much of the time between two events is the cost of the second event itself.
    event_cost: Nanos,
}

/// A trace's time, divided up.
pub(super) struct TimeSplit {
    pub(super) parts: Parts,
    /// Each call's own time, by its id.
    pub(super) calls: Vec<Times>,
}

impl Timeline {
    pub(super) fn on_host(trace: &Trace) -> Self {
        let start = trace.marks[0].at;
        let times = trace.marks.iter().map(|mark| (mark.at - start).into());
        Self {
            times: times.collect(),
            event_cost: Nanos::ZERO,
        }
    }

    /// `None` if the run is on the host's clock.
    pub(super) fn on_device(trace: &Trace) -> Result<Option<Self>, Fault> {
        if let Some(fault) = &trace.fault {
            return Err(fault.clone());
        }
        let (mut now, mut previous) = (Nanos::ZERO, None);
        let mut times = Vec::with_capacity(trace.events.len());
        for event in &trace.events {
            // The driver gives an `f32`, which loses precision over long spans, so short gaps are summed. A mark with no
            // event was made during a graph capture, which runs nothing.
            if let Some(event) = event
                && let Some(previous) = previous.replace(event)
            {
                now += event.since(previous)?;
            }
            times.push(now);
        }
        // Among a detailed step's events, some follow each other with no kernel between them.
        let gaps = times.windows(2).map(|pair| pair[1] - pair[0]);
        let event_cost = (gaps.filter(|&gap| gap > Nanos::ZERO).min())
            .filter(|&gap| trace.has_detail() && gap <= MAX_EVENT_COST)
            .unwrap_or_default();
        Ok((!times.is_empty()).then_some(Self { times, event_cost }))
    }

    pub(super) fn between(&self, from_mark: usize, to_mark: usize) -> Nanos {
        self.times[to_mark] - self.times[from_mark]
    }

    /// The intervals of the trace's own time, if its first mark was at `start`.
    pub(super) fn intervals(&self, trace: &Trace, start: Nanos) -> Vec<Interval> {
        let mut intervals = Vec::<Interval>::new();
        for (mark, times) in trace.marks.iter().zip(self.times.windows(2)) {
            let (start_ns, end_ns) = (start + times[0], start + times[1]);
            match intervals.last_mut() {
                _ if mark.activity == Activity::Suspended || start_ns == end_ns => {}
                Some(last) if last.end_ns == start_ns => last.end_ns = end_ns,
                _ => intervals.push(Interval { start_ns, end_ns }),
            }
        }
        intervals
    }

    /// Adds the time after each mark to its part of the step, and to its layer call.
    pub(super) fn split(&self, trace: &Trace, attribution: &Attribution) -> TimeSplit {
        let by_layer = trace.passes > 0 && trace.snapshots.len() == trace.passes as usize;
        let untouched = Times {
            forward_ns: Nanos::ZERO,
            backward_ns: by_layer.then_some(Nanos::ZERO),
            recompute_ns: None,
        };
        let mut calls = vec![untouched; trace.calls.len().max(1)];
        let mut parts = Parts::default();
        for (mark, &(part, call)) in attribution.by_mark.iter().enumerate() {
            let (whole, own) = (self.between(mark, mark + 1), &mut calls[call.index()]);
            let time = whole - self.event_cost;
            if part != Part::Away {
                parts.add(Part::Meter, whole - time);
            }
            parts.add(part, time);
            match (part, &mut own.backward_ns) {
                (Part::Forward, _) => own.forward_ns += time,
                (Part::Backward, Some(backward)) => *backward += time,
                _ => {}
            }
            if by_layer && matches!(trace.marks[mark].activity, Activity::Recompute(_)) {
                *own.recompute_ns.get_or_insert_default() += time;
            }
        }
        TimeSplit { parts, calls }
    }
}
