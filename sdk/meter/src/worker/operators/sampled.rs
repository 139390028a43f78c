//! Estimates the times of a forward pass's tasks from samples of the id counter.
//!
//! Each sample shows which task was running at an instant, so a long task is timed by the samples
//! around it. Short tasks share the time between two samples by their expected times. Those are
//! learnt over the run from how often each is sampled, so their means are right too.

use std::hash::{BuildHasher, Hash};

use candle_meter_record::clock::Instant;
use candle_meter_record::{Call, UNTRACKED};
use rustc_hash::{FxBuildHasher, FxHashMap};

use super::delays::{DelayFinder, Delays, Overlap};
use super::tasks::Task;
use crate::capture::{Activity, IdSample, Trace};
use crate::worker::slices::Content;
use crate::worker::step_graph::StepGraph;

/// How much the speed of all tasks together varies from one moment to the next.
const SPEED_DEVIATION: f64 = 0.15;
/// So much time in a burst has the weight of one random sample.
const BURST_NS_PER_SAMPLE: f64 = 2000.0;
/// With more ratios than this, the learning starts again.
const MAX_RATIOS: usize = 1 << 18;

/// How many samples some tasks had, and how many their modelled times would have given them.
#[derive(Clone, Copy, Default)]
struct Ratio {
    samples: f64,
    modelled_samples: f64,
}

impl Ratio {
    /// The ratio, with `prior` given the weight of one sample.
    fn with_prior(self, prior: f64) -> f64 {
        (self.samples + 1.0) / (self.modelled_samples + 1.0 / prior)
    }
}

#[derive(Default)]
pub(super) struct SampledTimes {
    /// Of all tasks.
    overall: Ratio,
    /// Of each operator, and of each operator of about one size in one layer.
    ratios: FxHashMap<u64, Ratio>,
    delays: DelayFinder,
}

/// A sample, or the start or end of a mark's time.
#[derive(Clone, Copy)]
struct Fix {
    at_ns: f64,
    /// The index of the task that was running, which is the first or the last for a mark.
    task: usize,
    is_sample: bool,
}

impl SampledTimes {
    /// The nanoseconds of each task.
    pub(super) fn estimate(
        &mut self,
        trace: &Trace,
        graph: &StepGraph<'_>,
        calls: &[Call],
        tasks: &[Task],
        samples: &[IdSample],
    ) -> Vec<f64> {
        let keys: Vec<_> = tasks.iter().map(|task| keys(task, graph, calls)).collect();
        let by_mark = locate(trace, tasks, samples);
        let times = self.divide(trace, tasks, &keys, &by_mark);
        let delays = self.delays.find(trace, samples, tasks, &times);
        self.learn(trace, tasks, &keys, &by_mark, &delays);
        self.learn_from_burst(trace, tasks, &keys, &times);
        self.divide(trace, tasks, &keys, &by_mark)
    }

    fn divide(
        &self,
        trace: &Trace,
        tasks: &[Task],
        keys: &[[u64; 2]],
        by_mark: &[MarkSamples],
    ) -> Vec<f64> {
        let overall = self.overall.with_prior(1.0);
        let refine = |prior, key| {
            self.ratios
                .get(key)
                .map_or(prior, |own| own.with_prior(prior))
        };
        let expected: Vec<_> = (tasks.iter().zip(keys))
            .map(|(task, keys)| task.modelled_ns * keys.iter().fold(overall, refine))
            .collect();
        let mut times = vec![0.0; tasks.len()];
        for MarkSamples { first, last, hits } in by_mark {
            let marks = &trace.marks[tasks[*first].mark..];
            let since_mark = |at: Instant| {
                at.min(marks[1].at)
                    .saturating_duration_since(marks[0].at)
                    .as_nanos() as f64
            };
            let fix = |at, task, is_sample| Fix {
                at_ns: since_mark(at),
                task,
                is_sample,
            };
            let mut from = fix(marks[0].at, *first, false);
            let inside = hits
                .iter()
                .map(|&(task, sample)| fix(sample.at, task, true));
            for to in inside.chain([fix(marks[1].at, *last, false)]) {
                share(from, to, &expected, &mut times);
                from = to;
            }
        }
        times
    }

    /// A task counts as observed only while it could have been sampled: once the sampling thread has
    /// woken, and outside its delays.
    fn learn(
        &mut self,
        trace: &Trace,
        tasks: &[Task],
        keys: &[[u64; 2]],
        by_mark: &[MarkSamples],
        delays: &Delays,
    ) {
        if self.ratios.len() > MAX_RATIOS {
            self.ratios.clear();
        }
        let mut add = |task: usize, samples: f64, modelled_samples: f64| {
            let add_to = |ratio: &mut Ratio| {
                ratio.samples += samples;
                ratio.modelled_samples += modelled_samples;
            };
            add_to(&mut self.overall);
            for key in keys[task] {
                add_to(self.ratios.entry(key).or_default());
            }
        };
        let mut period = trace.pass_start.as_ref().map(|start| start.period);
        let mut last_mark = 0;
        for MarkSamples { first, last, hits } in by_mark {
            let mark = tasks[*first].mark;
            let mut between = trace.marks[std::mem::replace(&mut last_mark, mark)..mark].iter();
            if between.any(|mark| matches!(mark.activity, Activity::Backward(_))) {
                period = None;
            }
            let mut hits = hits.iter().peekable();
            for (task, own) in (*first..).zip(&tasks[*first..=*last]) {
                while let Some((_, sample)) = hits.next_if(|hit| hit.0 == task) {
                    let is_random = !delays.samples.contains(&sample.tensor_id);
                    add(task, f64::from(is_random), 0.0);
                    period = Some(sample.period);
                }
                if let Some(period) = period {
                    let Overlap { begun, share } = delays.by_task[task];
                    let observed_ns = own.modelled_ns * (1.0 - share);
                    add(task, begun as f64, observed_ns / period.as_nanos() as f64);
                }
            }
        }
    }

    /// The tasks that ended in a burst have their times. As they are the first of the pass and find
    /// cold caches, that says little about any others.
    fn learn_from_burst(
        &mut self,
        trace: &Trace,
        tasks: &[Task],
        keys: &[[u64; 2]],
        times: &[f64],
    ) {
        let last_id = (trace.pass_start.as_ref()).and_then(|start| start.burst.last_id());
        let timed = tasks.iter().take_while(|task| Some(task.last_id) < last_id);
        for ((task, [_, key]), time) in timed.zip(keys).zip(times) {
            let ratio = self.ratios.entry(*key).or_default();
            ratio.samples += time / BURST_NS_PER_SAMPLE;
            ratio.modelled_samples += task.modelled_ns / BURST_NS_PER_SAMPLE;
        }
    }
}

/// The keys of a task's ratios, the broader one first.
fn keys(task: &Task, graph: &StepGraph<'_>, calls: &[Call]) -> [u64; 2] {
    fn hash(key: impl Hash) -> u64 {
        FxBuildHasher.hash_one(key)
    }
    let operator = match task.content {
        Content::Node(node) => hash((&graph.nodes[node].op, graph.nodes[node].is_view)),
        Content::Untracked(tensors) => hash((UNTRACKED, tensors > 0)),
    };
    let size = (task.modelled_ns as u64).checked_ilog2();
    [operator, hash((operator, calls[task.slot].layer, size))]
}

/// The first and last task after one mark, and each sample among them with its task.
struct MarkSamples {
    first: usize,
    last: usize,
    hits: Vec<(usize, IdSample)>,
}

fn locate(trace: &Trace, tasks: &[Task], samples: &[IdSample]) -> Vec<MarkSamples> {
    let (mut all, mut first) = (Vec::new(), 0);
    for own in tasks.chunk_by(|a, b| a.mark == b.mark) {
        let start = trace.marks[own[0].mark].position.boundary();
        let later =
            samples[samples.partition_point(|sample| Some(sample.tensor_id) < start)..].iter();
        let hit = |sample: &IdSample| {
            let task = own.partition_point(|task| task.last_id < sample.tensor_id);
            (task < own.len()).then_some((first + task, *sample))
        };
        all.push(MarkSamples {
            first,
            last: first + own.len() - 1,
            hits: later.map_while(hit).collect(),
        });
        first += own.len();
    }
    all
}

/// Adds the time between two fixes to the tasks from one to the other. Each gets the time that it
/// is expected to have had. The rest goes to those that are least certain: a sampled task may have
/// been at any point of its work, while the others ran whole.
fn share(from: Fix, to: Fix, expected: &[f64], times: &mut [f64]) {
    let (tasks, length) = (from.task..=to.task, to.at_ns - from.at_ns);
    if length <= 0.0 {
        return;
    }
    let is_partial = |task| {
        [from, to]
            .iter()
            .any(|fix| fix.is_sample && fix.task == task)
    };
    let mean = |task: usize| expected[task].min(length) / if is_partial(task) { 2.0 } else { 1.0 };
    let whole: f64 = tasks
        .clone()
        .filter(|&task| !is_partial(task))
        .map(mean)
        .sum();
    let variance = |task: usize| match is_partial(task) {
        true => mean(task).powi(2) / 3.0,
        false => SPEED_DEVIATION.powi(2) * whole * mean(task),
    };
    let rest = length - tasks.clone().map(mean).sum::<f64>();
    let gain = rest / tasks.clone().map(variance).sum::<f64>();
    let estimate = |task: usize| (mean(task) + gain * variance(task)).max(0.0);
    let scale = length / tasks.clone().map(estimate).sum::<f64>();
    for task in tasks {
        times[task] += scale * estimate(task);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shared(from: (usize, bool), to: (usize, bool), expected: &[f64]) -> Vec<f64> {
        let fix = |at_ns, (task, is_sample)| Fix {
            at_ns,
            task,
            is_sample,
        };
        let mut times = vec![0.0; expected.len()];
        share(fix(0.0, from), fix(100.0, to), expected, &mut times);
        times.iter().map(|time| time.round()).collect()
    }

    #[test]
    fn a_short_task_between_two_long_ones_keeps_its_expected_time() {
        assert_eq!(
            shared((0, true), (2, true), &[1e3, 20., 1e3]),
            [40., 20., 40.]
        );
    }

    #[test]
    fn tasks_with_no_sample_share_in_proportion() {
        assert_eq!(
            shared((0, false), (2, false), &[1., 3., 6.]),
            [10., 30., 60.]
        );
    }

    #[test]
    fn a_task_that_is_sampled_twice_has_the_time_between_whatever_was_expected() {
        assert_eq!(
            shared((1, true), (1, true), &[1e3, 1., 1e3]),
            [0., 100., 0.]
        );
    }
}
