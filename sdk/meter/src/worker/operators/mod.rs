//! Divides a detailed step's time among its operators, and sums them up.
//!
//! A probe marks each node's backward pass. The forward pass has marks only at the program's layers,
//! so the time between two is apportioned among the [`tasks`] in it: by [`sampled`] tensor ids on
//! the host's clock, and by the times of [`reruns`] on a device's.

mod combined;
mod delays;
mod faults;
mod gaps;
mod graph_store;
mod limits;
mod reruns;
mod sampled;
mod sums;
mod tasks;

use candle_meter_record::{Call, DeviceLimits, Nanos, Run};

use self::gaps::GapHistory;
use self::graph_store::GraphStore;
use self::reruns::RerunTimes;
use self::sampled::SampledTimes;
use self::sums::OperatorSummer;
use self::tasks::Task;
use super::node_slots::NodeSlots;
use super::slices::{Content, Slice};
use super::step_graph::StepGraph;
use crate::capture::{Activity, IdSample, IdSampler, PassStart, Position, Trace};

/// A view runs no kernel. Any more time than this went on something else just before it.
const MAX_VIEW_TIME: Nanos = Nanos(20_000);

pub(super) struct OperatorProfiler {
    id_sampler: Option<IdSampler>,
    /// Those of the trace in hand.
    samples: Vec<IdSample>,
    gaps: GapHistory,
    sampled: SampledTimes,
    reruns: RerunTimes,
    pub(super) summer: OperatorSummer,
    pub(super) graphs: GraphStore,
}

impl OperatorProfiler {
    pub(super) fn new(id_sampler: Option<IdSampler>) -> Self {
        Self {
            id_sampler,
            samples: Vec::new(),
            gaps: GapHistory::default(),
            sampled: SampledTimes::default(),
            reruns: RerunTimes::default(),
            summer: OperatorSummer::default(),
            graphs: GraphStore::default(),
        }
    }

    pub(super) fn has_sampler(&self) -> bool {
        self.id_sampler.is_some()
    }

    /// Fetches a trace's samples, and tells it which of its tensor ids were the meter's own.
    pub(super) fn prepare(&mut self, trace: &mut Trace) {
        let ids = &mut trace.calls.meter_ids;
        ids.extend(
            trace
                .marks
                .iter()
                .filter_map(|mark| mark.position.boundary()),
        );
        self.samples = trace
            .pass_start
            .as_ref()
            .map(PassStart::samples)
            .unwrap_or_default();
        if let (Some(sampler), [first, .., last]) = (&self.id_sampler, &ids[..]) {
            self.samples.extend(sampler.samples(*first..*last));
            self.samples.sort_by_key(|sample| sample.tensor_id);
        }
        ids.extend(self.samples.iter().map(|sample| sample.tensor_id));
        ids.sort_unstable();
    }

    /// Divides `by_mark`, which has one slice for each mark, into one for each operator.
    pub(super) fn divide(
        &mut self,
        trace: &Trace,
        graph: &StepGraph<'_>,
        slots: &NodeSlots,
        calls: &[Call],
        by_mark: &[Slice],
    ) -> Vec<Slice> {
        let gaps = self.gaps.gaps(trace, graph);
        let tasks = tasks::find(trace, graph, slots, &gaps, by_mark);
        let times = match self.id_sampler {
            Some(_) => (self.sampled).estimate(trace, graph, calls, &tasks, &self.samples),
            None => self.reruns.estimate(trace, graph, &tasks, by_mark),
        };
        let mut slices = Vec::with_capacity(by_mark.len() + tasks.len());
        let mut start = 0;
        for (whole, mark) in by_mark.iter().zip(&trace.marks) {
            let count = tasks[start..].partition_point(|task| task.mark == whole.mark);
            let (own, own_times) = (&tasks[start..][..count], &times[start..][..count]);
            start += count;
            match (mark.activity, mark.position) {
                _ if count > 0 => apportion(whole, own, own_times, graph, slots, &mut slices),
                (Activity::Backward(_), Position::Backward(id))
                    if let Some(node) = graph.find(id) =>
                {
                    slices.push(Slice {
                        slot: slots.of_node[node],
                        content: Content::Node(node),
                        ..*whole
                    });
                }
                _ => slices.push(*whole),
            }
        }
        slices
    }

    /// What the run's device can reach, if any step had operators. On a CPU this takes some
    /// milliseconds of all cores, so it is for the end of the run.
    pub(super) fn limits(&self, run: &Run) -> Option<DeviceLimits> {
        limits::of_device(run, self.summer.product_dtype()?)
    }
}

/// Divides a mark's time among its `tasks` in proportion to their `times`, so that no nanosecond
/// is lost. The host's time is launching them, and is divided equally.
fn apportion(
    whole: &Slice,
    tasks: &[Task],
    times: &[f64],
    graph: &StepGraph<'_>,
    slots: &NodeSlots,
    slices: &mut Vec<Slice>,
) {
    let until = |time: Nanos, share: f64| Nanos((time.0 as f64 * share).round() as u64).min(time);
    let total: f64 = times.iter().sum();
    let (mut so_far, mut start, mut host_start) = (0.0, Nanos::ZERO, Nanos::ZERO);
    for (count, (task, time)) in (1..).zip(tasks.iter().zip(times)) {
        so_far += time;
        let is_last = count == tasks.len();
        let end = if is_last {
            whole.time
        } else {
            until(whole.time, so_far / total)
        };
        let host_end = (whole.host_time).map(|all| until(all, count as f64 / tasks.len() as f64));
        let mut slice = Slice {
            slot: task.slot,
            content: task.content,
            time: end - start,
            event_time: if is_last {
                whole.event_time
            } else {
                Nanos::ZERO
            },
            host_time: host_end.map(|end| end - host_start),
            ..*whole
        };
        (start, host_start) = (end, host_end.unwrap_or_default());
        if let Content::Node(node) = task.content
            && graph.nodes[node].is_view
            && slice.time > MAX_VIEW_TIME
        {
            slices.push(Slice {
                slot: slots.before_node[node],
                content: Content::Untracked(0),
                time: slice.time - MAX_VIEW_TIME,
                host_time: slice.host_time.and(Some(Nanos::ZERO)),
                ..slice
            });
            slice.time = MAX_VIEW_TIME;
        }
        slices.push(slice);
    }
}
