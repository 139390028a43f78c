//! A trace: one step, or another interval of one thread's time, as a list of marks. Each mark says
//! what the thread does from then until the next mark, so every instant has exactly one activity.

use std::sync::Arc;
use std::time::Duration;

use candle_core::Tensor;
use candle_meter_record::clock::{self, Instant};
use candle_meter_record::{OutOfMemory, Reference, ThreadUsage};
use rustc_hash::FxHashSet;

use super::burst::Burst;
use super::calls::Calls;
use super::coverage::GradientCoverage;
use super::health_notes::Sample;
use super::id_sampler::PassStart;
use super::mark::{Activity, Mark};
use super::scope_id::ScopeId;
use super::step::StepInfo;
use crate::device::{DeviceClock, Event, Fault, Readback};
use crate::graph::{
    CallId, IdSource, ObservedUses, Role, SnapshotList, SnapshotView, VariableNames,
};
use crate::health::{Origin, Suspect};
use crate::memory::{MemorySnapshot, RunningWork};
use crate::warning::Warning;

/// A node that has a probe.
#[derive(Clone, Copy)]
pub(super) struct ProbedNode {
    pub(super) tensor_id: usize,
    pub(super) owner: CallId,
    /// The tensor id of the last variable before it in the forward pass.
    pub(super) variable: Option<usize>,
}

/// The thread's page faults so far, just before the mark with this index.
pub(crate) struct FaultCount {
    pub(crate) mark: usize,
    pub(super) at: Instant,
    pub(crate) faults: u64,
}

/// What a finished trace covers.
#[derive(Default)]
pub(crate) enum TraceKind {
    /// A step and the gap before it.
    Step(StepInfo),
    /// Time outside steps, which may have layer calls.
    #[default]
    OutOfStepCalls,
    /// A whole visit to a phase, as two marks.
    Phase(Option<Reference>),
}

/// One instant on the host's clock and, if the run uses it, on the device's.
#[derive(Clone)]
pub(super) struct ClockReading {
    pub(super) at: Instant,
    pub(super) event: Option<Event>,
}

/// An activity that has begun. A [`SpanGuard`](super::local::SpanGuard) ends it on drop.
#[must_use]
pub(super) struct OpenSpan {
    pub(super) trace: ScopeId,
    pub(super) interrupted: Activity,
}

#[derive(Default)]
pub(crate) struct Trace {
    /// The path of its phase.
    pub(crate) phase: Arc<str>,
    pub(crate) kind: TraceKind,
    /// Never empty once the trace has started. The last mark of a finished trace is its end.
    pub(crate) marks: Vec<Mark>,
    /// On a device clock, one for each mark; `None` while a CUDA graph was being captured.
    pub(crate) events: Vec<Option<Event>>,
    /// The last time that the worker saw that the device had not reached the last event.
    pub(crate) pending_at: Option<Instant>,
    pub(crate) calls: Calls,
    /// The kernel's work for its thread.
    pub(crate) usage: Option<ThreadUsage>,
    pub(crate) is_off_main_thread: bool,
    /// Only a detailed trace on the host's clock has any.
    pub(crate) fault_counts: Vec<FaultCount>,
    /// The graph of each backward pass that was split by layer.
    pub(crate) snapshots: SnapshotList,
    /// The graph of each call of a recomputed block.
    pub(crate) dropped_snapshots: SnapshotList,
    /// The graph of each such block's own backward pass.
    pub(crate) rebuilt_snapshots: SnapshotList,
    /// The names of the variables in those graphs.
    pub(crate) names: Arc<VariableNames>,
    /// Whether some nodes have no mark of their own, because there were too many.
    pub(crate) lacks_node_marks: bool,
    /// Set if the thread that samples ids was awake when the step began.
    pub(crate) pass_start: Option<PassStart>,
    /// The variables behind layers' results, where no backward pass was expected.
    pub(crate) observed: Option<Box<ObservedUses>>,
    /// Set if the step had the largest backward pass so far.
    pub(crate) memory: Option<Box<MemorySnapshot>>,
    /// Where a GPU's memory ran out, or may have.
    pub(crate) out_of_memory: Option<Box<OutOfMemory>>,
    /// Set in the first training steps, and in those with a sample of norms.
    pub(crate) coverage: Option<Box<GradientCoverage>>,
    pub(crate) sample: Option<Box<Sample>>,
    /// Where NaN or an infinity began, if this step is the first to show that.
    pub(crate) origins: Vec<Origin>,
    /// Whether its graphs are searched for cuts and wrong gradients.
    pub(crate) is_inspected: bool,
    /// Whether that search could read values, and the constants that it would have tested.
    pub(crate) has_read_values: bool,
    pub(crate) suspects: Vec<Suspect>,
    /// Set if it has a `conv1d` on a GPU.
    pub(crate) conv1d_error: Option<Readback>,
    /// How many metered backward passes it has.
    pub(crate) passes: u32,
    /// Whether a backward pass ran with no step or phase to record it in.
    pub(crate) missed_a_pass: bool,
    /// Whether untimed layers ran before the step, so that the gap is not a wait for data.
    pub(crate) gap_has_layers: bool,
    pub(crate) warnings: Vec<Warning>,
    pub(crate) fault: Option<Fault>,
    pub(super) id: ScopeId,
    /// During a block's second run, the index of the call that its next layer repeats.
    pub(super) next_replayed_call: usize,
    pub(super) activity: Activity,
    /// The nodes that the backward pass has yet to reach, the next one last.
    pub(super) pending_nodes: Vec<ProbedNode>,
    /// The variable of the node that it has reached.
    pub(super) last_variable: Option<usize>,
    /// Whether the latest backward pass has probes on its nodes.
    pub(super) pass_is_probed: bool,
    /// Whether the latest backward pass has reached its first probe.
    pub(super) pass_has_started: bool,
    /// How long candle takes to sort the graph of a pass that an optimizer has yet to start.
    pub(super) sort_time: Option<Duration>,
    pub(super) id_source: Option<IdSource>,
    pub(super) clock: Option<DeviceClock>,
    /// Where it publishes each change of activity.
    pub(super) running: Option<Arc<RunningWork>>,
    /// What layer detail has cost outside [`Activity::Meter`], not counting the marks themselves.
    pub(super) untimed_cost: Duration,
    /// The part of [`Activity::Meter`] spent on the step's health, which is no cost of its detail.
    pub(super) health_time: Duration,
    /// The part of [`Activity::Meter`] spent in driver calls, which a full launch queue can block.
    pub(super) launch_time: Duration,
}

impl Trace {
    /// Gives an empty trace its first mark.
    pub(super) fn start(
        &mut self,
        phase: Arc<str>,
        clock: Option<DeviceClock>,
        at: ClockReading,
        activity: Activity,
    ) {
        (self.phase, self.id, self.clock) = (phase, ScopeId::unique(), clock);
        self.switch_at(at, activity);
    }

    /// Empties the trace, and keeps its buffers for reuse.
    pub(super) fn clear(&mut self) {
        let Self {
            mut marks,
            mut events,
            mut calls,
            ..
        } = std::mem::take(self);
        marks.clear();
        events.clear();
        calls.clear();
        (self.marks, self.events, self.calls) = (marks, events, calls);
    }

    /// Starts to record layer calls.
    pub(super) fn enable_detail(&mut self, id_source: Option<IdSource>) {
        self.calls.add_unowned();
        self.id_source = id_source;
    }

    #[inline]
    pub(crate) fn has_detail(&self) -> bool {
        !self.calls.is_empty()
    }

    /// Whether it has backward passes, and all of them were split by layer.
    pub(crate) fn is_split(&self) -> bool {
        self.passes > 0 && self.snapshots.len() == self.passes as usize
    }

    pub(crate) fn is_step(&self) -> bool {
        matches!(self.kind, TraceKind::Step(_))
    }

    /// The graphs of its forward passes. Those of recomputed blocks come first, as they show which layer uses a
    /// variable.
    pub(crate) fn graphs(&self) -> impl Iterator<Item = SnapshotView<'_>> {
        self.dropped_snapshots.iter().chain(self.snapshots.iter())
    }

    /// Its size, in the unit of the queue's limits.
    pub(super) fn entries(&self) -> usize {
        let values = match &self.kind {
            TraceKind::Step(step) => step.values.named.len(),
            _ => 0,
        };
        let observed = self.observed.as_ref().map_or(0, |uses| uses.entries());
        let lists = [
            &self.snapshots,
            &self.dropped_snapshots,
            &self.rebuilt_snapshots,
        ];
        let nodes: usize = lists.map(SnapshotList::node_count).iter().sum();
        let samples = self.pass_start.as_ref().map_or(0, |_| Burst::SAMPLES);
        16 + samples + values + self.marks.len() + self.calls.len() + nodes + observed
    }

    /// Whether its last mark has an event. None has on a CPU, or while a CUDA graph is captured.
    pub(super) fn has_device_time(&self) -> bool {
        matches!(self.events.last(), Some(Some(_)))
    }

    #[inline]
    pub(super) fn activity(&self) -> Activity {
        self.activity
    }

    /// The time from its first mark to its last.
    pub(super) fn age(&self) -> Duration {
        self.marks[self.marks.len() - 1].at - self.marks[0].at
    }

    pub(super) fn last_reading(&self) -> ClockReading {
        ClockReading {
            at: self.marks[self.marks.len() - 1].at,
            event: self.events.last().cloned().flatten(),
        }
    }

    /// The host's time in the step before and between its backward passes.
    pub(super) fn forward_time(&self) -> Duration {
        let is_backward = |mark: &Mark| matches!(mark.activity, Activity::Backward(_));
        let end = self.marks.iter().rposition(is_backward).unwrap_or(0);
        let pairs = self.marks[..=end].windows(2);
        let forward = pairs.filter(|pair| matches!(pair[0].activity, Activity::Forward(_)));
        forward.map(|pair| pair[1].at - pair[0].at).sum()
    }

    /// The host's time in this trace, without the meter's.
    pub(crate) fn own_time(&self) -> Duration {
        self.time_and_cost(Duration::ZERO).0
    }

    /// The host's time in this trace, and an estimate of what its layer detail cost, if it has any.
    pub(super) fn time_and_cost(&self, mark_cost: Duration) -> (Duration, Option<Duration>) {
        let (mut time, mut probing) = (Duration::ZERO, Duration::ZERO);
        for (mark, next) in self.marks.iter().zip(&self.marks[1..]) {
            match mark.activity {
                Activity::Suspended => {}
                Activity::Meter => probing += next.at - mark.at,
                _ => time += next.at - mark.at,
            }
        }
        let probing = probing.saturating_sub(self.launch_time + self.health_time);
        let cost = probing + mark_cost * 2 * self.calls.len() as u32 + self.untimed_cost;
        (time, self.has_detail().then_some(cost))
    }

    pub(super) fn warn(&mut self, warning: Warning) {
        let is_same = |known: &Warning| known.key() == warning.key();
        if !self.warnings.iter().any(is_same) {
            self.warnings.push(warning);
        }
    }

    /// Notes which variables a layer's result depends on.
    pub(super) fn observe(&mut self, result: &Tensor, names: impl FnOnce() -> Arc<VariableNames>) {
        let start = clock::now();
        if self.observed.is_none() {
            self.names = names();
        }
        let observed = self.observed.get_or_insert_default();
        let (call, known) = (self.activity.call(), observed.uses.len());
        observed.add(result, &self.calls.owners);
        let variable = observed.uses.get(known).map(|used| used.variable);
        let bytes = observed.bytes_of_call.get(&call.index()).copied();
        self.running.iter().for_each(|running| {
            running.update(|work| {
                (work.variable, work.names) = (variable.or(work.variable), self.names.clone());
                work.retain(bytes.unwrap_or(0));
            })
        });
        self.untimed_cost += clock::now() - start;
    }

    /// Whether an observed layer was in no backward pass, like the teacher in distillation.
    pub(super) fn has_uses_outside_graphs(&self) -> bool {
        self.observed.as_ref().is_some_and(|observed| {
            let reached: FxHashSet<_> = self
                .graphs()
                .flat_map(|graph| graph.nodes)
                .filter(|node| matches!(node.role, Role::Variable | Role::Proxy))
                .map(|variable| variable.tensor_id)
                .collect();
            (observed.uses.iter()).any(|used| !reached.contains(&used.variable))
        })
    }
}

impl ClockReading {
    #[inline]
    pub(super) fn on_host() -> Self {
        Self {
            at: clock::now(),
            event: None,
        }
    }
}
