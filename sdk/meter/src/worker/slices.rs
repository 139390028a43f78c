//! A trace's time as *slices*: the time after one mark, or one operator's part of that. The times of
//! calls, the stored timeline and the operators' sums are all made from them.

use candle_meter_record::{Call, Nanos, Part, Segment, Times};

use super::attribution::Attribution;
use super::timelines::Timelines;
use crate::capture::{Activity, Trace};

#[derive(Clone, Copy)]
pub(super) struct Slice {
    pub(super) mark: usize,
    pub(super) part: Part,
    /// The index of its call among those that are stored.
    pub(super) slot: usize,
    pub(super) content: Content,
    /// Its time on the run's clock, without that of any event.
    pub(super) time: Nanos,
    /// The time of the event that ends it.
    pub(super) event_time: Nanos,
    pub(super) host_time: Option<Nanos>,
}

#[derive(Clone, Copy)]
pub(super) enum Content {
    /// The node with this index in the step's graph.
    Node(usize),
    /// Anything else, which made so many tensors.
    Untracked(usize),
}

/// One slice for each mark. `slot_of_call` is empty if the trace has no detail.
pub(super) fn of_marks(
    timelines: &Timelines,
    attribution: &Attribution,
    slot_of_call: &[usize],
) -> Vec<Slice> {
    let marks = attribution.by_mark.iter().enumerate();
    let slices = marks.map(|(mark, &(part, call))| {
        let time = timelines.run.after(mark);
        Slice {
            mark,
            part,
            slot: slot_of_call.get(call.index()).copied().unwrap_or(0),
            content: Content::Untracked(0),
            time,
            event_time: timelines.run.between(mark, mark + 1) - time,
            host_time: timelines.host.as_ref().map(|host| host.after(mark)),
        }
    });
    slices.collect()
}

/// Gives each call its own time.
pub(super) fn add_times(trace: &Trace, slices: &[Slice], calls: &mut [Call]) {
    let is_split = trace.is_split();
    let untouched = Times {
        backward_ns: is_split.then_some(Nanos::ZERO),
        ..Times::default()
    };
    let has_host = slices.iter().any(|slice| slice.host_time.is_some());
    for call in calls.iter_mut() {
        (call.own, call.host) = (untouched, has_host.then_some(untouched));
    }
    for slice in slices {
        let is_recomputed = matches!(trace.marks[slice.mark].activity, Activity::Recompute(_));
        let add = |own: &mut Times, time: Nanos| match (slice.part, &mut own.backward_ns) {
            (Part::Forward, _) => own.forward_ns += time,
            (Part::Backward, Some(backward)) => {
                *backward += time;
                if is_recomputed {
                    *own.recompute_ns.get_or_insert_default() += time;
                }
            }
            _ => {}
        };
        let call = &mut calls[slice.slot];
        add(&mut call.own, slice.time);
        if let (Some(host), Some(time)) = (&mut call.host, slice.host_time) {
            add(host, time);
        }
    }
}

/// The trace's own time as consecutive segments, and the index of each slice's segment.
pub(super) fn segments(slices: &[Slice]) -> (Vec<Segment>, Vec<usize>) {
    let (mut segments, mut indices) = (Vec::<Segment>::new(), Vec::with_capacity(slices.len()));
    for slice in slices {
        let next = Segment {
            part: slice.part,
            call: if slice.is_in_a_pass() { slice.slot } else { 0 },
            duration_ns: slice.time + slice.event_time,
            host_ns: slice.host_time,
        };
        match segments.last_mut() {
            None if next.part == Part::Away => {}
            Some(last) if (last.part, last.call) == (next.part, next.call) => {
                last.duration_ns += next.duration_ns;
                last.host_ns = last.host_ns.zip(next.host_ns).map(|(a, b)| a + b);
            }
            _ => segments.push(next),
        }
        indices.push(segments.len().saturating_sub(1));
    }
    segments.pop_if(|last| last.part == Part::Away);
    (segments, indices)
}

impl Slice {
    pub(super) fn is_in_a_pass(&self) -> bool {
        matches!(self.part, Part::Forward | Part::Backward)
    }
}
