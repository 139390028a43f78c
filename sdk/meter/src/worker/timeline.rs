//! Turns a trace's marks into durations. [`Timeline::split`] adds them up into a step's data,
//! forward, backward and optimizer time. [`slices`](super::slices) adds them up by layer call.
//!
//! [`Attribution`] only labels each mark with the part of the step and the layer call that the time
//! after it counts towards: for a mark of the backward pass, `Part::Backward` and the mark's call.

use candle_meter_record::{Interval, Nanos, Part, Parts, clock};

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

    /// The time from a mark to the next, without what the next one's event took.
    pub(super) fn after(&self, mark: usize) -> Nanos {
        self.between(mark, mark + 1) - self.event_cost
    }

    /// Adds the time after each mark to its part of the step.
    pub(super) fn split(&self, attribution: &Attribution) -> Parts {
        let mut parts = Parts::default();
        for (mark, &(part, _)) in attribution.by_mark.iter().enumerate() {
            let (whole, time) = (self.between(mark, mark + 1), self.after(mark));
            if part != Part::Away {
                parts.add(Part::Meter, whole - time);
            }
            parts.add(part, time);
        }
        parts
    }
}
