//! From marks to durations.

use candle_meter_record::{Basis, Interval, Nanos, Parts, Times};

use crate::capture::{Activity, CallId, Trace};
use crate::device::{Event, Fault};

/// Whether the device has got through the trace. A stream runs in order, so its last event tells.
pub(super) fn is_ready(trace: &Trace) -> bool {
    !trace
        .events
        .iter()
        .flatten()
        .next_back()
        .is_some_and(Event::is_pending)
}

/// The time of each of a trace's marks, on one clock.
pub(super) struct Timeline(Vec<Nanos>);

/// A trace's time, divided up.
pub(super) struct Split {
    pub(super) parts: Parts,
    pub(super) data_basis: Basis,
    /// Each call's own time, by [`CallId`].
    pub(super) calls: Vec<Times>,
}

impl Split {
    /// The parts of time outside steps that belong to the next step: marked loading and updates.
    pub(super) fn for_next_step(&self) -> Parts {
        let is_marked = self.data_basis == Basis::Measured;
        Parts {
            data_ns: if is_marked {
                self.parts.data_ns
            } else {
                Nanos::ZERO
            },
            optimizer_ns: self.parts.optimizer_ns,
            ..Parts::default()
        }
    }

    pub(super) fn include(&mut self, earlier: Parts) {
        if earlier.data_ns > Nanos::ZERO && self.data_basis != Basis::Measured {
            self.parts.other_ns += std::mem::take(&mut self.parts.data_ns);
            self.data_basis = Basis::Measured;
        }
        self.parts += earlier;
    }
}

impl Timeline {
    pub(super) fn on_host(trace: &Trace) -> Self {
        let start = trace.marks[0].at;
        Self(
            trace
                .marks
                .iter()
                .map(|mark| (mark.at - start).into())
                .collect(),
        )
    }

    /// `None` if the run is on the host's clock.
    pub(super) fn on_device(trace: &Trace) -> Result<Option<Self>, Fault> {
        if let Some(fault) = &trace.fault {
            return Err(fault.clone());
        }
        let (mut now, mut previous) = (Nanos::ZERO, None);
        let mut times = Vec::with_capacity(trace.events.len());
        for event in &trace.events {
            // The driver gives an `f32`, so only neighbouring events are exact. A mark with no
            // event was made during a graph capture, which runs nothing.
            if let Some(event) = event
                && let Some(previous) = previous.replace(event)
            {
                now += event.since(previous)?;
            }
            times.push(now);
        }
        Ok((!times.is_empty()).then_some(Self(times)))
    }

    pub(super) fn between(&self, from_mark: usize, to_mark: usize) -> Nanos {
        self.0[to_mark] - self.0[from_mark]
    }

    /// The stretches of the trace's own time, if its first mark was at `start`.
    pub(super) fn intervals(&self, trace: &Trace, start: Nanos) -> Vec<Interval> {
        let mut intervals = Vec::<Interval>::new();
        for (mark, times) in trace.marks.iter().zip(self.0.windows(2)) {
            let (start_ns, end_ns) = (start + times[0], start + times[1]);
            match intervals.last_mut() {
                _ if mark.activity == Activity::Away => {}
                Some(last) if last.end_ns == start_ns => last.end_ns = end_ns,
                _ => intervals.push(Interval { start_ns, end_ns }),
            }
        }
        intervals
    }

    pub(super) fn split(&self, trace: &Trace) -> Split {
        let by_layer = trace.passes > 0 && trace.surveys.len() == trace.passes as usize;
        let untouched = Times {
            forward_ns: Nanos::ZERO,
            backward_ns: by_layer.then_some(Nanos::ZERO),
        };
        let mut calls = vec![untouched; trace.calls.len().max(1)];
        let mut parts = Parts::default();
        // Time in a step but outside its layers is forward time if it leads up to a layer or a
        // backward pass, as computing a loss does, and otherwise is "other". In a step with no
        // metered pass it may hide a plain one, so there it is all "other".
        let (mut undecided, mut gap, mut data) = (Nanos::ZERO, Nanos::ZERO, None);

        for (index, mark) in trace.marks[..trace.marks.len() - 1].iter().enumerate() {
            let time = self.between(index, index + 1);
            let mut forward = |call: CallId, time: Nanos| {
                *parts.forward_ns.get_or_insert_default() += time;
                calls[call.index()].forward_ns += time;
            };
            match mark.activity {
                Activity::Away => {}
                Activity::Gap => gap += time,
                Activity::Forward(CallId::UNOWNED) if trace.passes == 0 => parts.other_ns += time,
                Activity::Forward(CallId::UNOWNED) => undecided += time,
                Activity::Forward(call) => {
                    forward(CallId::UNOWNED, std::mem::take(&mut undecided));
                    forward(call, time);
                }
                Activity::Meter => parts.meter_ns += time,
                Activity::Backward(call) => {
                    forward(CallId::UNOWNED, std::mem::take(&mut undecided));
                    *parts.backward_ns.get_or_insert_default() += time;
                    if let Some(backward) = &mut calls[call.index()].backward_ns {
                        *backward += time;
                    }
                }
                Activity::Data => {
                    parts.other_ns += std::mem::take(&mut undecided);
                    *data.get_or_insert_default() += time;
                }
                Activity::Optimizer => {
                    parts.other_ns += std::mem::take(&mut undecided);
                    *parts.optimizer_ns.get_or_insert_default() += time;
                }
            }
        }

        parts.other_ns += undecided + data.map_or(Nanos::ZERO, |_| gap);
        parts.data_ns = data.unwrap_or(gap);
        Split {
            parts,
            data_basis: data.map_or(Basis::Apportioned, |_| Basis::Measured),
            calls,
        }
    }
}
