//! A set of time intervals, such as all visits to one phase, and the energy used in them.

use candle_meter_record::{Interval, Nanos};

use super::curve::{Consumption, EnergyCurve};
use crate::coverage::Coverage;

/// Device times are mapped to the host's clock with this accuracy. Intervals that are closer count
/// as one span.
const CLOCK_TOLERANCE: Nanos = Nanos(1_000_000);
/// The most intervals that may wait for readings. If the sensors stop, any more are dropped.
const MAX_WAITING: usize = 1 << 12;

/// The index of a bucket in its tracker.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct BucketId(pub(super) usize);

/// The energy of a set of intervals. They may arrive before or after the readings that cover them.
#[derive(Clone, Default)]
pub(super) struct Bucket {
    pub(super) consumption: Consumption,
    /// The total length of the intervals, whether or not readings cover them.
    time: Nanos,
    /// The part of that time that belongs to other threads' phases. `consumption` excludes it.
    seconds_of_others: f64,
    /// How many contiguous spans the intervals form.
    span_count: u64,
    last_span: Interval,
    coverage: Coverage,
    /// The intervals that the curve has not reached yet, each with the start of its span.
    waiting: Vec<(Interval, Nanos)>,
}

impl Bucket {
    pub(super) fn add_interval(&mut self, interval: Interval) {
        // Steps on two threads may overlap, and the overlap's energy must count only once.
        let mut coverage = std::mem::take(&mut self.coverage);
        coverage.add(interval, |new| self.add_uncovered(new));
        self.coverage = coverage;
    }

    fn add_uncovered(&mut self, interval: Interval) {
        if self.span_count == 0 || interval.start_ns - self.last_span.end_ns > CLOCK_TOLERANCE {
            self.span_count += 1;
            self.last_span.start_ns = interval.start_ns;
        }
        self.last_span.start_ns = self.last_span.start_ns.min(interval.start_ns);
        self.last_span.end_ns = self.last_span.end_ns.max(interval.end_ns);
        self.time += interval.duration();

        let has_room = self.waiting.len() < MAX_WAITING;
        match self.waiting.last_mut() {
            Some((last, _)) if last.end_ns == interval.start_ns => last.end_ns = interval.end_ns,
            _ if has_room => {
                let waiting = &mut self.waiting;
                let place =
                    waiting.partition_point(|(known, _)| known.start_ns < interval.start_ns);
                waiting.insert(place, (interval, self.last_span.start_ns));
            }
            _ => {}
        }
    }

    /// Adds the energy of the waiting intervals, as far as `curve` reaches. The sensors respond
    /// `lag` late.
    pub(super) fn read_from(&mut self, curve: &EnergyCurve, lag: Nanos) {
        let reached = curve.end();
        let oldest = self.waiting.first();
        if oldest.is_none_or(|(first, _)| first.start_ns >= reached) {
            return;
        }
        self.waiting.retain_mut(|(interval, span_start)| {
            curve.read(*interval, *span_start + lag, &mut self.consumption);
            interval.start_ns = interval.start_ns.max(reached);
            interval.start_ns < interval.end_ns
        });
    }

    pub(super) fn is_waiting(&self) -> bool {
        !self.waiting.is_empty()
    }

    /// Sums several buckets. Their spans are assumed to be the same ones.
    pub(super) fn merge<'a>(buckets: impl Iterator<Item = &'a Self>) -> Self {
        buckets.fold(Self::default(), |mut sum, bucket| {
            sum.consumption.add(&bucket.consumption);
            sum.time += bucket.time;
            sum.span_count = sum.span_count.max(bucket.span_count);
            sum
        })
    }

    /// Subtracts the energy of the given seconds in each span, unless they are within the clocks'
    /// tolerance.
    pub(super) fn subtract_overlaps(&mut self, spans: &[(Interval, f64)], curve: &EnergyCurve) {
        let all_seconds: f64 = spans.iter().map(|(_, seconds)| seconds).sum();
        if all_seconds < CLOCK_TOLERANCE.as_secs() {
            return;
        }
        for &(span, seconds) in spans {
            let mut whole = Consumption::default();
            curve.read(span, span.end_ns, &mut whole);
            (self.consumption).add_part(&whole, -seconds / span.duration().as_secs());
        }
        self.seconds_of_others += all_seconds;
    }

    /// The time whose energy belongs to this bucket.
    pub(super) fn own_seconds(&self) -> f64 {
        self.time.as_secs() - self.seconds_of_others
    }

    pub(super) fn own_share(&self) -> f64 {
        1.0 - self.seconds_of_others / self.time.as_secs().max(f64::EPSILON)
    }

    pub(super) fn mean_span(&self) -> Nanos {
        Nanos(self.time.0 / self.span_count.max(1))
    }
}
