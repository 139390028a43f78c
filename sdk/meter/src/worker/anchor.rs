//! Places a device's times on the host's clock, which is the sensors'.
//!
//! Events give only differences. But the device cannot reach a mark before the host has queued it,
//! and it reaches one at once whenever it has caught up, as after each reading of the loss. A
//! device that never catches up is placed by when the worker last saw it short of an event.

use candle_meter_record::Nanos;
use quanta::Instant;

use super::timeline::Timeline;
use crate::capture::Trace;
use crate::device::Event;

/// The two clocks' rates differ by less than one part in this many. Taking the device's as that much
/// slow keeps the estimate on the early side, from where each catching-up corrects it.
const DRIFT: u64 = 10_000;

/// The last event so far, and when the device reached it.
#[derive(Default)]
pub(super) struct Anchor(Option<(Event, Nanos)>);

impl Anchor {
    /// When the device reached the trace's first mark, from `started`.
    pub(super) fn place(&mut self, trace: &Trace, device: &Timeline, started: Instant) -> Nanos {
        let events = trace.events.iter().enumerate();
        let mut events = events.filter_map(|(mark, event)| Some((mark, event.as_ref()?)));
        let not_before =
            |mark: usize| Nanos::from(trace.marks[mark].at - started) - device.between(0, mark);
        let mut start = (events.clone()).fold(not_before(0), |start, (mark, _)| {
            start.max(not_before(mark))
        });

        if let Some((mark, last)) = events.next_back() {
            let length = device.between(0, mark);
            if let Some(pending_at) = trace.pending_at {
                start = start.max(Nanos::from(pending_at - started) - length);
            }
            if let Some((earlier, reached)) = &self.0
                && let Ok(since) = last.since(earlier)
            {
                start = start.max(*reached + since - Nanos(since.0 / DRIFT) - length);
            }
            self.0 = trace.events[mark].clone().zip(Some(start + length));
        }
        start
    }
}
