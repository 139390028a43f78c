//! Divides the time in which threads are in different phases equally among those phases.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use candle_meter_record::{Interval, Nanos};

use super::AccountId;
use super::curve::{FIRST_THINNING_AT, is_old};

/// The accounts that an instant was charged to, each with the phase in which that happened.
type Charged = BTreeSet<(AccountId, Arc<str>)>;

#[derive(Default)]
pub(super) struct Overlaps {
    /// From the start of the run, with no gaps.
    segments: Vec<Segment>,
    length_when_thinned: usize,
}

#[derive(Clone)]
struct Segment {
    span: Interval,
    /// Several only where old segments were merged, which loses their order.
    parts: BTreeMap<Charged, Nanos>,
}

impl Overlaps {
    pub(super) fn add(&mut self, account: AccountId, phase: &Arc<str>, interval: Interval) {
        if interval.end_ns > self.end() {
            let span = Interval::lasting(self.end(), interval.end_ns - self.end());
            self.segments.push(Segment::new(span, Charged::new()));
        }
        self.split_at(interval.start_ns);
        self.split_at(interval.end_ns);
        let first = (self.segments).partition_point(|it| it.span.start_ns < interval.start_ns);
        let later = self.segments[first..].iter_mut();
        for segment in later.take_while(|segment| segment.span.end_ns <= interval.end_ns) {
            for (mut charged, time) in std::mem::take(&mut segment.parts) {
                charged.insert((account, phase.clone()));
                *segment.parts.entry(charged).or_default() += time;
            }
        }
        if self.segments.len() > FIRST_THINNING_AT.max(2 * self.length_when_thinned) {
            self.thin();
        }
    }

    /// The spans in which some of `account`'s time belongs to other phases, each with that time.
    pub(super) fn of_others(&self, account: AccountId) -> impl Iterator<Item = (Interval, f64)> {
        self.segments.iter().filter_map(move |segment| {
            let parts = segment.parts.iter();
            let seconds: f64 = parts
                .map(|(charged, time)| share_of_others(charged, account) * time.as_secs())
                .sum();
            (seconds > 0.0).then_some((segment.span, seconds))
        })
    }

    fn end(&self) -> Nanos {
        (self.segments.last()).map_or(Nanos::ZERO, |last| last.span.end_ns)
    }

    /// A merged segment stays whole, so that phases that followed one another never seem to overlap.
    fn split_at(&mut self, at: Nanos) {
        let index = (self.segments).partition_point(|segment| segment.span.end_ns <= at);
        if let Some(Segment { span, parts }) = self.segments.get(index)
            && span.start_ns < at
            && let (1, Some(charged)) = (parts.len(), parts.keys().next())
        {
            let halves = [(span.start_ns, at), (at, span.end_ns)]
                .map(|(start_ns, end_ns)| Interval { start_ns, end_ns })
                .map(|span| Segment::new(span, charged.clone()));
            self.segments.splice(index..=index, halves);
        }
    }

    fn thin(&mut self) {
        let now = self.end();
        self.segments.dedup_by(|next, segment| {
            let both = Interval {
                end_ns: next.span.end_ns,
                ..segment.span
            };
            let is_same = segment.parts.len() == 1 && segment.parts.keys().eq(next.parts.keys());
            let merges = is_same || is_old(both, now);
            if merges {
                segment.span = both;
                for (charged, time) in std::mem::take(&mut next.parts) {
                    *segment.parts.entry(charged).or_default() += time;
                }
            }
            merges
        });
        self.length_when_thinned = self.segments.len();
    }
}

impl Segment {
    fn new(span: Interval, charged: Charged) -> Self {
        let parts = BTreeMap::from([(charged, span.duration())]);
        Self { span, parts }
    }
}

/// Each innermost phase has an equal share, which is also that of the phases around it.
fn share_of_others(charged: &Charged, account: AccountId) -> f64 {
    let own = || charged.iter().filter(|(id, _)| *id == account);
    if own().next().is_none() {
        return 0.0;
    }
    let phases: BTreeSet<&str> = charged.iter().map(|(_, phase)| &**phase).collect();
    let innermost = (phases.iter()).filter(|outer| !phases.iter().any(|it| is_inside(it, outer)));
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

    fn add(overlaps: &mut Overlaps, (account, phase): (usize, &str), start: u64, length: u64) {
        let interval = Interval::lasting(Nanos(start * MILLISECOND), Nanos(length * MILLISECOND));
        overlaps.add(AccountId(account), &phase.into(), interval);
    }

    fn seconds_of_others(overlaps: &Overlaps, account: usize) -> f64 {
        let spans = overlaps.of_others(AccountId(account));
        spans.map(|(_, seconds)| seconds).sum()
    }

    #[test]
    fn each_instant_is_divided_among_its_innermost_phases() {
        let mut overlaps = Overlaps::default();
        add(&mut overlaps, (0, "epoch/a"), 0, 6000);
        add(&mut overlaps, (1, "epoch/b"), 3000, 3000);
        add(&mut overlaps, (2, "epochs"), 0, 9000);
        add(&mut overlaps, (3, "epoch"), 0, 6000);
        let others = [0, 1, 2, 3].map(|account| seconds_of_others(&overlaps, account));
        assert_eq!(others, [3.5, 2.0, 3.5, 2.5]);
    }

    #[test]
    fn a_long_stay_overlaps_what_ran_beside_it_and_nothing_that_ran_before() {
        let mut overlaps = Overlaps::default();
        for turn in 0..60_000 {
            let phase = [(0, "before"), (1, "beside")][usize::from(turn >= 20_001)];
            add(&mut overlaps, phase, 10 * turn, 4);
        }
        add(&mut overlaps, (2, "long"), 200_005, 399_995);
        assert!(overlaps.segments.len() < 20_000);
        assert_eq!(seconds_of_others(&overlaps, 0), 0.0);
        for account in [1, 2] {
            assert!((seconds_of_others(&overlaps, account) / 80.0 - 1.0).abs() < 1e-3);
        }
    }
}
