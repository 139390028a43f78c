//! Unions of time intervals, so that time in which several threads' steps overlap counts once.

use std::collections::VecDeque;

use candle_meter_record::{Interval, Nanos, Step};

/// The most intervals that are remembered. Records arrive nearly in order, so all earlier time
/// counts as covered.
const MAX_INTERVALS: usize = 256;

/// A union of intervals.
#[derive(Clone, Default)]
pub(crate) struct Coverage {
    /// Sorted and disjoint.
    intervals: VecDeque<Interval>,
    forgotten_until: Nanos,
}

impl Coverage {
    /// Adds `interval`, and calls `on_new` with each part of it that was not covered yet, in order.
    pub(crate) fn add(&mut self, mut interval: Interval, mut on_new: impl FnMut(Interval)) {
        interval.start_ns = interval.start_ns.max(self.forgotten_until);
        if interval.start_ns >= interval.end_ns {
            return;
        }
        let intervals = &mut self.intervals;
        let first = intervals.partition_point(|known| known.end_ns < interval.start_ns);
        let end = intervals.partition_point(|known| known.start_ns <= interval.end_ns);
        let (mut joined, mut start_ns) = (interval, interval.start_ns);
        let mut uncovered = |start_ns, end_ns| {
            if start_ns < end_ns {
                on_new(Interval { start_ns, end_ns });
            }
        };
        for known in intervals.drain(first..end) {
            uncovered(start_ns, known.start_ns);
            start_ns = known.end_ns;
            joined.start_ns = joined.start_ns.min(known.start_ns);
            joined.end_ns = joined.end_ns.max(known.end_ns);
        }
        uncovered(start_ns, interval.end_ns);
        intervals.insert(first, joined);
        if intervals.len() > MAX_INTERVALS {
            self.forgotten_until = intervals.pop_front().unwrap_or_default().end_ns;
        }
    }
}

/// The total time in which at least one of a set of steps or phase visits was running.
#[derive(Default)]
pub(crate) struct Elapsed {
    coverage: Coverage,
    pub(crate) time: Nanos,
}

impl Elapsed {
    pub(crate) fn add(&mut self, interval: Interval) {
        self.coverage
            .add(interval, |new| self.time += new.duration());
    }

    pub(crate) fn add_step(&mut self, step: &Step) {
        // Data that was fetched before some other work counts towards the step's time, but is in
        // none of its intervals.
        let mut unplaced = step.parts.total();
        for interval in step.intervals() {
            unplaced = unplaced - interval.duration();
            self.add(interval);
        }
        self.time += unplaced;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_instant_is_new_exactly_once_in_any_order() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..200 {
            let (mut coverage, mut covered, mut given) = (Coverage::default(), [0; 230], [0; 230]);
            for _ in 0..20 {
                let (start, length) = (random.u64(..200), random.u64(..30));
                covered[start as usize..][..length as usize].fill(1);
                coverage.add(Interval::lasting(Nanos(start), Nanos(length)), |new| {
                    (new.start_ns.0..new.end_ns.0).for_each(|at| given[at as usize] += 1);
                });
            }
            assert_eq!(given, covered);
        }
    }

    #[test]
    fn endless_intervals_take_bounded_memory() {
        let mut elapsed = Elapsed::default();
        (0..10_000).for_each(|index| elapsed.add(Interval::lasting(Nanos(3 * index), Nanos(2))));
        assert_eq!(elapsed.time, Nanos(20_000));
        assert_eq!(elapsed.coverage.intervals.len(), MAX_INTERVALS);
    }
}
