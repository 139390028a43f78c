//! Estimates the times of a forward pass's tasks on a GPU, from nodes that were run again.

use candle_meter_record::Nanos;
use rustc_hash::FxHashMap;

use super::tasks::Task;
use crate::capture::{Position, Trace};
use crate::worker::slices::{Content, Slice};
use crate::worker::step_graph::StepGraph;

/// With more signatures than this, the times start again.
const MAX_SIGNATURES: usize = 1 << 17;

/// The quickest rerun of each signature. A slower one was waiting for its launch.
#[derive(Default)]
pub(super) struct RerunTimes(FxHashMap<u64, Nanos>);

impl RerunTimes {
    /// The nanoseconds of each task.
    pub(super) fn estimate(
        &mut self,
        trace: &Trace,
        graph: &StepGraph<'_>,
        tasks: &[Task],
        by_mark: &[Slice],
    ) -> Vec<f64> {
        if self.0.len() > MAX_SIGNATURES {
            self.0.clear();
        }
        let signature = |index: usize| {
            let node = &graph.nodes[index];
            graph.view(node).signature(node)
        };
        for (mark, slice) in trace.marks.iter().zip(by_mark) {
            if let Position::Rerun(id) = mark.position
                && let Some(node) = graph.find(id)
            {
                let quickest = self.0.entry(signature(node)).or_insert(slice.time);
                *quickest = slice.time.min(*quickest);
            }
        }
        let known = |task: &Task| match task.content {
            Content::Node(node) if graph.nodes[node].is_view => Some(0.0),
            Content::Node(node) => self.0.get(&signature(node)).map(|time| time.0 as f64),
            Content::Untracked(0) => Some(0.0),
            Content::Untracked(_) => None,
        };
        let mut times = Vec::with_capacity(tasks.len());
        for own in tasks.chunk_by(|a, b| a.mark == b.mark) {
            let known: Vec<_> = own.iter().map(known).collect();
            times.extend(fill_in(own, &known, by_mark[own[0].mark].time.0 as f64));
        }
        times
    }
}

/// Gives what the `known` times leave of `total_ns` to the tasks that cannot be run again, in
/// proportion to their modelled times. Indices and views get none if anything else could have
/// taken it.
fn fill_in(tasks: &[Task], known: &[Option<f64>], total_ns: f64) -> Vec<f64> {
    let unknown =
        || (tasks.iter().zip(known)).filter_map(|(task, time)| time.is_none().then_some(task));
    let any_made_values = unknown().any(|task| task.made_values);
    let weight = |task: &Task| match task.made_values || !any_made_values {
        true => task.modelled_ns,
        false => 0.0,
    };
    let rest_ns = (total_ns - known.iter().flatten().sum::<f64>()).max(0.0);
    let per_weight = rest_ns / unknown().map(weight).sum::<f64>();
    let time =
        |(task, time): (&Task, &Option<f64>)| time.unwrap_or_else(|| per_weight * weight(task));
    tasks.iter().zip(known).map(time).collect()
}
