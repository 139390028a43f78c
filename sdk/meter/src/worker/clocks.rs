use candle_meter_record::{Nanos, Part, Segment};

use super::timeline::{Split, Timeline};
use super::uses::Uses;
use crate::capture::Trace;

/// A trace's timelines: on the run's clock, and on the host's if that is another.
pub(super) struct Clocks {
    pub(super) run: Timeline,
    pub(super) host: Option<Timeline>,
    /// When the work began, from the start of the run.
    pub(super) start: Nanos,
}

impl Clocks {
    pub(super) fn split(&self, trace: &Trace, uses: &Uses) -> (Split, Option<Split>) {
        let split = |timeline: &Timeline| timeline.split(trace, uses);
        (split(&self.run), self.host.as_ref().map(split))
    }

    /// The trace's own time in order. `slot_of_call` is empty if it has no detail.
    pub(super) fn stretches(&self, uses: &Uses, slot_of_call: &[usize]) -> Vec<Segment> {
        let mut stretches = Vec::<Segment>::with_capacity(uses.by_mark.len());
        let marks = uses.by_mark.iter().enumerate();
        for (mark, &(part, call)) in marks.skip_while(|(_, (part, _))| *part == Part::Away) {
            let length = |timeline: &Timeline| timeline.between(mark, mark + 1);
            let next = Segment {
                part,
                call: slot_of_call.get(call.index()).copied().unwrap_or(0),
                duration_ns: length(&self.run),
                host_ns: self.host.as_ref().map(length),
            };
            match stretches.last_mut() {
                Some(last) if (last.part, last.call) == (next.part, next.call) => {
                    last.duration_ns += next.duration_ns;
                    last.host_ns = last.host_ns.zip(next.host_ns).map(|(a, b)| a + b);
                }
                _ => stretches.push(next),
            }
        }
        stretches.pop_if(|last| last.part == Part::Away);
        stretches
    }
}
