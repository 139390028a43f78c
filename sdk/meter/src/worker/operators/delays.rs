//! Finds the tasks that ran while a sample was held back.
//!
//! When a matrix product takes every core, the scheduler may not run the sampling thread until well
//! after it. The tasks in that time had no chance of a sample, which is no sign that they are short.

use std::ops::Range;
use std::time::Duration;

use candle_meter_record::clock::Instant;
use rustc_hash::FxHashSet;

use super::tasks::Task;
use crate::capture::{IdSample, Trace};

/// Linux lets a timer be this late.
const TIMER_SLACK: Duration = Duration::from_micros(50);
/// Each sample moves the estimate of the usual lateness by a multiple of this.
const LATENESS_STEP: Duration = Duration::from_micros(1);

pub(super) struct DelayFinder {
    /// How late a sample is when a core is free: the lower quartile of all so far.
    usual_lateness: Duration,
}

/// The delays of one trace.
pub(super) struct Delays {
    /// The ids of the samples that end them, and so were not taken at a random time.
    pub(super) samples: FxHashSet<usize>,
    pub(super) by_task: Vec<Overlap>,
}

/// The delays during one task.
#[derive(Clone, Copy)]
pub(super) struct Overlap {
    /// How many began in it. Each stands for a sample that it would have had.
    pub(super) begun: usize,
    /// The share of its time that they cover.
    pub(super) share: f64,
}

/// A time in which no random sample could be taken.
struct Delay {
    /// In nanoseconds since the trace began.
    time: Range<f64>,
    /// Whether a sample was due at its start. If not, the thread had yet to wake for the pass, or
    /// was in a burst.
    was_due: bool,
}

impl Default for DelayFinder {
    fn default() -> Self {
        Self {
            usual_lateness: TIMER_SLACK,
        }
    }
}

impl DelayFinder {
    /// `times` are the tasks' estimated nanoseconds.
    pub(super) fn find(
        &mut self,
        trace: &Trace,
        samples: &[IdSample],
        tasks: &[Task],
        times: &[f64],
    ) -> Delays {
        let ns = |at: Instant| at.saturating_duration_since(trace.marks[0].at).as_nanos() as f64;
        let (mut mark, mut end) = (None, 0.0);
        let span = |(task, time): (&Task, &f64)| {
            let start = match mark.replace(task.mark) == Some(task.mark) {
                true => end,
                false => ns(trace.marks[task.mark].at),
            };
            end = start + time.max(1.0);
            start..end
        };
        let spans: Vec<_> = tasks.iter().zip(times).map(span).collect();
        let (mut delays, mut not_random) = (Vec::<Delay>::new(), FxHashSet::default());
        for sample in samples {
            let delay = match (sample.deadline, self.overdue_since(sample)) {
                (Some(_), None) => continue,
                (Some(_), Some(since)) => Delay {
                    time: ns(since)..ns(sample.at),
                    was_due: true,
                },
                // The next sample comes no sooner than a timer can.
                (None, _) => {
                    let at = ns(sample.at);
                    let running = spans.get(spans.partition_point(|span| span.end <= at));
                    let start = running.map_or(at, |span| span.start.min(at));
                    Delay {
                        time: start..ns(sample.at + self.usual_lateness),
                        was_due: false,
                    }
                }
            };
            match delays.last_mut() {
                Some(last) if !delay.was_due && delay.time.start <= last.time.end => {
                    last.time.end = delay.time.end;
                }
                _ => delays.push(delay),
            }
            not_random.insert(sample.tensor_id);
        }
        let by_task = spans
            .into_iter()
            .map(|span| overlap(span, &delays))
            .collect();
        Delays {
            samples: not_random,
            by_task,
        }
    }

    /// When the sample would usually have been taken, if it was later. Updates what is usual.
    fn overdue_since(&mut self, sample: &IdSample) -> Option<Instant> {
        let since = Some(sample.deadline? + self.usual_lateness).filter(|&usual| usual < sample.at);
        self.usual_lateness = match since {
            Some(_) => self.usual_lateness + LATENESS_STEP,
            None => self.usual_lateness.saturating_sub(3 * LATENESS_STEP),
        };
        since
    }
}

fn overlap(span: Range<f64>, delays: &[Delay]) -> Overlap {
    let later = &delays[delays.partition_point(|delay| delay.time.end <= span.start)..];
    let own = later.iter().take_while(|delay| delay.time.start < span.end);
    let has_begun = |delay: &&Delay| delay.was_due && delay.time.start >= span.start;
    let covered = |Delay { time, .. }: &Delay| time.end.min(span.end) - time.start.max(span.start);
    Overlap {
        begun: own.clone().filter(has_begun).count(),
        share: (own.map(covered).sum::<f64>() / (span.end - span.start)).min(1.0),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_delay_counts_as_a_sample_only_where_one_fell_due() {
        let delays = [(0.0..5.0, false), (10.0..30.0, true), (50.0..55.0, true)];
        let delays = delays.map(|(time, was_due)| Delay { time, was_due });
        let during = |span| {
            let Overlap { begun, share } = overlap(span, &delays);
            (begun, share)
        };
        let tasks = [0.0..20.0, 20.0..25.0, 25.0..65.0, 65.0..70.0];
        assert_eq!(
            tasks.map(during),
            [(1, 0.75), (0, 1.0), (1, 0.25), (0, 0.0)]
        );
    }
}
