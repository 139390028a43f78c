//! Aligns a device's times with the host's clock, which the sensors use.
//!
//! Events give only differences. But the device cannot reach a mark before the host has queued it,
//! and it reaches one at once whenever it has caught up, as after each reading of the loss. For a
//! device that never catches up, the bound is when the worker last saw an event still pending.

use candle_meter_record::Nanos;
use candle_meter_record::clock::Instant;

use super::timeline::Timeline;
use crate::capture::Trace;
use crate::device::Event;

/// The two clocks' rates differ by less than one part in this many. Assuming that the device's is
/// that much slower keeps the estimate early, and it is corrected whenever the device catches up.
const DRIFT: u64 = 10_000;

/// The last event so far, and when the device reached it.
#[derive(Default)]
pub(super) struct ClockAligner(Option<(Event, Nanos)>);

impl ClockAligner {
    /// When the device reached the trace's first mark, measured from `started`.
    pub(super) fn start_of(&mut self, trace: &Trace, device: &Timeline, started: Instant) -> Nanos {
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
