//! A trace's times on both clocks, where the run uses the device's.

use candle_meter_record::{Nanos, Part, Segment};

use super::attribution::Attribution;
use super::timeline::{TimeSplit, Timeline};
use crate::capture::Trace;

/// A trace's timeline on the run's clock and, if that is the device's, also on the host's.
pub(super) struct Timelines {
    pub(super) run: Timeline,
    pub(super) host: Option<Timeline>,
    /// When the work began, from the start of the run.
    pub(super) start: Nanos,
}

impl Timelines {
    pub(super) fn split(
        &self,
        trace: &Trace,
        attribution: &Attribution,
    ) -> (TimeSplit, Option<TimeSplit>) {
        let split = |timeline: &Timeline| timeline.split(trace, attribution);
        (split(&self.run), self.host.as_ref().map(split))
    }

    /// The trace's own time as consecutive segments. `slot_of_call` is empty if it has no detail.
    pub(super) fn segments(
        &self,
        attribution: &Attribution,
        slot_of_call: &[usize],
    ) -> Vec<Segment> {
        let mut segments = Vec::<Segment>::with_capacity(attribution.by_mark.len());
        let marks = attribution.by_mark.iter().enumerate();
        for (mark, &(part, call)) in marks.skip_while(|(_, (part, _))| *part == Part::Away) {
            let length = |timeline: &Timeline| timeline.between(mark, mark + 1);
            let next = Segment {
                part,
                call: slot_of_call.get(call.index()).copied().unwrap_or(0),
                duration_ns: length(&self.run),
                host_ns: self.host.as_ref().map(length),
            };
            match segments.last_mut() {
                Some(last) if (last.part, last.call) == (next.part, next.call) => {
                    last.duration_ns += next.duration_ns;
                    last.host_ns = last.host_ns.zip(next.host_ns).map(|(a, b)| a + b);
                }
                _ => segments.push(next),
            }
        }
        segments.pop_if(|last| last.part == Part::Away);
        segments
    }
}
