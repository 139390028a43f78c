//! Splits the time in which threads are in different phases equally among those phases, so that its
//! energy counts only once.

use std::sync::Arc;

use candle_meter_record::{Interval, Nanos, sort};

use super::bucket::BucketId;
use super::curve::{MIN_SEGMENTS_TO_DOWNSAMPLE, is_old};

/// The buckets that contain an instant, each with its phase. Sorted, and without duplicates.
type Active = Vec<(BucketId, Arc<str>)>;

/// Which buckets and phases were active at each time in the run.
#[derive(Default)]
pub(super) struct PhaseOverlaps {
    /// From the start of the run, with no gaps.
    segments: Vec<Segment>,
    length_after_downsampling: usize,
}

#[derive(Clone)]
struct Segment {
    span: Interval,
    /// How long each set of buckets was active. There are several only where old segments were
    /// merged, which loses their order.
    parts: Vec<(Active, Nanos)>,
}

impl PhaseOverlaps {
    pub(super) fn add(&mut self, bucket: BucketId, phase: &Arc<str>, interval: Interval) {
        for end_ns in [interval.start_ns, interval.end_ns] {
            if end_ns > self.end() {
                let span = Interval::lasting(self.end(), end_ns - self.end());
                self.segments.push(Segment::new(span, Active::new()));
            }
        }
        let added = (bucket, phase.clone());
        // Nearly every interval is the latest segment, which needs no search.
        if let Some(last) = self
            .segments
            .last_mut()
            .filter(|last| last.span == interval)
            && let [(active, _)] = &mut last.parts[..]
        {
            insert(active, &added);
        } else {
            self.add_earlier(&added, interval);
        }
        if self.segments.len() > MIN_SEGMENTS_TO_DOWNSAMPLE.max(2 * self.length_after_downsampling)
        {
            self.downsample();
        }
    }

    fn add_earlier(&mut self, added: &(BucketId, Arc<str>), interval: Interval) {
        self.split_at(interval.start_ns);
        self.split_at(interval.end_ns);
        let first =
            (self.segments).partition_point(|segment| segment.span.start_ns < interval.start_ns);
        let later = self.segments[first..].iter_mut();
        for segment in later.take_while(|segment| segment.span.end_ns <= interval.end_ns) {
            for (mut active, time) in std::mem::take(&mut segment.parts) {
                insert(&mut active, added);
                *sort::entry(&mut segment.parts, active) += time;
            }
        }
    }

    /// The spans in which some of `bucket`'s time belongs to other phases, each with that time in
    /// seconds.
    pub(super) fn of_others(&self, bucket: BucketId) -> impl Iterator<Item = (Interval, f64)> {
        self.segments.iter().filter_map(move |segment| {
            let parts = segment.parts.iter();
            let seconds: f64 = parts
                .map(|(active, time)| share_of_others(active, bucket) * time.as_secs())
                .sum();
            (seconds > 0.0).then_some((segment.span, seconds))
        })
    }

    fn end(&self) -> Nanos {
        (self.segments.last()).map_or(Nanos::ZERO, |last| last.span.end_ns)
    }

    /// Splits the segment that contains `at`. A merged segment stays whole, so that phases that
    /// followed one another never seem to overlap.
    fn split_at(&mut self, at: Nanos) {
        let index = (self.segments).partition_point(|segment| segment.span.end_ns <= at);
        if let Some(Segment { span, parts }) = self.segments.get(index)
            && span.start_ns < at
            && let [(active, _)] = &parts[..]
        {
            let halves = [(span.start_ns, at), (at, span.end_ns)]
                .map(|(start_ns, end_ns)| Interval { start_ns, end_ns })
                .map(|span| Segment::new(span, active.clone()));
            self.segments.splice(index..=index, halves);
        }
    }

    fn downsample(&mut self) {
        let now = self.end();
        self.segments.dedup_by(|next, segment| {
            let both = Interval {
                end_ns: next.span.end_ns,
                ..segment.span
            };
            let is_same =
                matches!((&segment.parts[..], &next.parts[..]), ([(a, _)], [(b, _)]) if a == b);
            let merges = is_same || is_old(both, now);
            if merges {
                segment.span = both;
                for (active, time) in std::mem::take(&mut next.parts) {
                    *sort::entry(&mut segment.parts, active) += time;
                }
            }
            merges
        });
        self.length_after_downsampling = self.segments.len();
    }
}

impl Segment {
    fn new(span: Interval, active: Active) -> Self {
        let parts = vec![(active, span.duration())];
        Self { span, parts }
    }
}

fn insert(active: &mut Active, added: &(BucketId, Arc<str>)) {
    if let Err(index) = active.binary_search(added) {
        active.insert(index, added.clone());
    }
}

/// The share of an instant that does not belong to `bucket`. Each innermost phase gets an equal
/// share, which also counts for the phases that enclose it.
fn share_of_others(active: &Active, bucket: BucketId) -> f64 {
    let own = || active.iter().filter(|(id, _)| *id == bucket);
    if own().next().is_none() {
        return 0.0;
    }
    let mut phases: Vec<&str> = active.iter().map(|(_, phase)| &**phase).collect();
    sort::by(&mut phases, Ord::cmp);
    phases.dedup();
    let innermost =
        (phases.iter()).filter(|outer| !phases.iter().any(|phase| is_inside(phase, outer)));
    let is_own = |phase: &str| own().any(|(_, own)| phase == &**own || is_inside(phase, own));
    let others = innermost.clone().filter(|phase| !is_own(phase)).count();
    others as f64 / innermost.count() as f64
}

fn is_inside(phase: &str, outer: &str) -> bool {
    (phase.strip_prefix(outer)).is_some_and(|rest| rest.starts_with('/'))
}

#[cfg(test)]
mod tests {
    use super::*;

    const MILLISECOND: u64 = 1_000_000;

    fn add(overlaps: &mut PhaseOverlaps, (bucket, phase): (usize, &str), start: u64, length: u64) {
        let interval = Interval::lasting(Nanos(start * MILLISECOND), Nanos(length * MILLISECOND));
        overlaps.add(BucketId(bucket), &phase.into(), interval);
    }

    fn seconds_of_others(overlaps: &PhaseOverlaps, bucket: usize) -> f64 {
        let spans = overlaps.of_others(BucketId(bucket));
        spans.map(|(_, seconds)| seconds).sum()
    }

    #[test]
    fn each_instant_is_divided_among_its_innermost_phases() {
        let mut overlaps = PhaseOverlaps::default();
        add(&mut overlaps, (0, "epoch/a"), 0, 6000);
        add(&mut overlaps, (1, "epoch/b"), 3000, 3000);
        add(&mut overlaps, (2, "epochs"), 0, 9000);
        add(&mut overlaps, (3, "epoch"), 0, 6000);
        let others = [0, 1, 2, 3].map(|bucket| seconds_of_others(&overlaps, bucket));
        assert_eq!(others, [3.5, 2.0, 3.5, 2.5]);
    }

    #[test]
    fn a_long_visit_overlaps_what_ran_beside_it_and_nothing_that_ran_before() {
        let mut overlaps = PhaseOverlaps::default();
        for turn in 0..60_000 {
            let phase = [(0, "before"), (1, "beside")][usize::from(turn >= 20_001)];
            add(&mut overlaps, phase, 10 * turn, 4);
        }
        add(&mut overlaps, (2, "long"), 200_005, 399_995);
        assert!(overlaps.segments.len() < 20_000);
        assert_eq!(seconds_of_others(&overlaps, 0), 0.0);
        for bucket in [1, 2] {
            assert!((seconds_of_others(&overlaps, bucket) / 80.0 - 1.0).abs() < 1e-3);
        }
    }
}
