//! A trace's times on both clocks, where the run uses the device's.

use candle_meter_record::{Nanos, Parts};

use super::attribution::Attribution;
use super::timeline::Timeline;

/// A trace's timeline on the run's clock and, if that is the device's, also on the host's.
pub(super) struct Timelines {
    pub(super) run: Timeline,
    pub(super) host: Option<Timeline>,
    /// When the work began, from the start of the run.
    pub(super) start: Nanos,
}

impl Timelines {
    /// The parts of the step on the run's clock and, if that is the device's, on the host's.
    pub(super) fn split(&self, attribution: &Attribution) -> (Parts, Option<Parts>) {
        let split = |timeline: &Timeline| timeline.split(attribution);
        (split(&self.run), self.host.as_ref().map(split))
    }
}
