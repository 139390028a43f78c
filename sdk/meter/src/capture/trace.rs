//! A trace: one step, or another interval of one thread's time, as a list of marks. Each mark says
//! what the thread does from then until the next mark, so every instant has exactly one activity.

use std::sync::Arc;
use std::time::Duration;

use candle_core::Tensor;
use candle_meter_record::Reference;
use candle_meter_record::clock::{self, Instant};
use rustc_hash::FxHashSet;

use super::calls::Calls;
use super::coverage::GradientCoverage;
use super::mark::{Activity, Mark, Position};
use super::scope_id::ScopeId;
use super::site::Site;
use super::step::StepInfo;
use crate::device::{DeviceClock, Event, Fault};
use crate::graph::{
    CallId, IdSource, ObservedUses, Role, SnapshotList, SnapshotView, VariableNames,
};
use crate::memory::MemorySnapshot;
use crate::warning::Warning;

const MAX_CALLS: usize = 100_000;
const MAX_MARKS: usize = 1_000_000;
/// Beyond this many marks, a probe writes one only where the layer changes.
const MAX_NODE_MARKS: usize = 200_000;
/// The host cannot launch a kernel in less time than this.
const MIN_LAUNCH_TIME: Duration = Duration::from_micros(1);

/// A node that has a probe.
#[derive(Clone, Copy)]
pub(super) struct ProbedNode {
    pub(super) tensor_id: usize,
    pub(super) owner: CallId,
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
    at: Instant,
    event: Option<Event>,
}

/// An activity that has begun. A [`SpanGuard`](super::local::SpanGuard) ends it on drop.
#[must_use]
pub(super) struct OpenSpan {
    trace: ScopeId,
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
    /// The period of the id samples, if their thread was awake when the step began.
    pub(crate) first_sample_period: Option<Duration>,
    /// The variables behind layers' results, where no backward pass was expected.
    pub(crate) observed: Option<Box<ObservedUses>>,
    /// Set if the step had the largest backward pass so far.
    pub(crate) memory: Option<Box<MemorySnapshot>>,
    /// Set in the first training step.
    pub(crate) coverage: Option<Box<GradientCoverage>>,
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
    /// Whether the latest backward pass has probes on its nodes.
    pub(super) pass_is_probed: bool,
    /// Whether the latest backward pass has reached its first probe.
    pub(super) pass_has_started: bool,
    /// How long candle takes to sort the graph of a pass that an optimizer has yet to start.
    pub(super) sort_time: Option<Duration>,
    pub(super) id_source: Option<IdSource>,
    clock: Option<DeviceClock>,
    /// What layer detail has cost outside [`Activity::Meter`], not counting the marks themselves.
    pub(super) untimed_cost: Duration,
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
        16 + values + self.marks.len() + self.calls.len() + nodes + observed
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
        let probing = probing.saturating_sub(self.launch_time);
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
        observed.add(result, &self.calls.owners);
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

    /// Writes a mark: from now on, the thread does `activity`.
    #[inline]
    pub(super) fn switch(&mut self, activity: Activity) {
        self.write_mark(activity, self.boundary(), false);
    }

    #[inline]
    fn boundary(&self) -> Position {
        (self.id_source.as_ref()).map_or(Position::Unknown, |ids| Position::Boundary(ids.next()))
    }

    /// Writes the mark of a probe.
    pub(super) fn start_next_node(&mut self) {
        let Some(ProbedNode { tensor_id, owner }) = self.pending_nodes.pop() else {
            return;
        };
        self.lacks_node_marks |= self.marks.len() >= MAX_NODE_MARKS;
        if !self.lacks_node_marks || self.activity != Activity::Backward(owner) {
            self.write_mark(
                Activity::Backward(owner),
                Position::Backward(tensor_id),
                false,
            );
        }
    }

    /// Puts `rerun` between two marks. It returns whether it launched the node's kernels.
    pub(super) fn time_rerun(&mut self, tensor_id: usize, rerun: impl FnOnce() -> bool) {
        self.write_mark(Activity::Meter, Position::Rerun(tensor_id), false);
        let start = clock::now();
        if let (false, Some(mark)) = (rerun(), self.marks.last_mut()) {
            mark.position = Position::Unknown;
        }
        self.launch_time += clock::since(start);
        self.write_mark(Activity::Meter, Position::Unknown, false);
    }

    /// With `may_reuse_event`, the mark shares the last device event if no kernel can have been
    /// launched since.
    #[inline]
    fn write_mark(&mut self, activity: Activity, position: Position, may_reuse_event: bool) {
        let mut reading = ClockReading::on_host();
        if let Some(clock) = &self.clock {
            let last = self.last_reading();
            if may_reuse_event && reading.at - last.at < MIN_LAUNCH_TIME {
                reading.event = last.event;
            } else {
                let before = reading.at;
                let event = clock.record().map_err(|fault| self.fault = Some(fault));
                reading = ClockReading {
                    at: clock::now(),
                    event: event.ok().flatten(),
                };
                if reading.event.is_some() {
                    self.untimed_cost += clock.cost_of_event(reading.at - before);
                }
                if self.activity == Activity::Meter {
                    self.launch_time += reading.at - before;
                }
            }
        }
        self.push_mark(reading, activity, position);
    }

    /// Like [`switch`](Self::switch), at an instant that was read already.
    #[inline]
    pub(super) fn switch_at(&mut self, reading: ClockReading, activity: Activity) {
        self.push_mark(reading, activity, self.boundary());
    }

    #[inline]
    fn push_mark(&mut self, reading: ClockReading, activity: Activity, position: Position) {
        self.activity = activity;
        self.marks.push(Mark {
            at: reading.at,
            activity,
            position,
        });
        if self.clock.is_some() {
            self.events.push(reading.event);
        }
    }

    /// Like [`switch`](Self::switch), and gives the tensors from now on to the layer call in `to`.
    #[inline]
    pub(super) fn cross_layer_boundary(&mut self, to: Activity) {
        let position = self.boundary();
        let no_new_tensor = matches!(position, Position::Boundary(id) if self.calls.owners.start_range(id, to.call()));
        self.write_mark(to, position, no_new_tensor);
    }

    /// Begins an activity that is not a layer call.
    pub(super) fn begin(&mut self, activity: Activity) -> Option<OpenSpan> {
        if self.marks.len() >= MAX_MARKS {
            self.warn(Warning::Limit("1,000,000 marks in one step"));
            return None;
        }
        let span = self.open_span();
        self.switch(activity);
        Some(span)
    }

    /// Begins a layer call.
    #[inline]
    pub(super) fn enter(&mut self, site: &Site<'_>) -> Option<OpenSpan> {
        if let Activity::Recompute(_) = self.activity {
            return self.enter_replayed();
        }
        if self.calls.len() > MAX_CALLS {
            self.warn(Warning::Limit("100,000 layer calls in one step"));
            return None;
        }
        let (span, parent) = (self.open_span(), self.activity.call());
        // The call is stored last: taking a tensor id is an atomic operation, which would wait for
        // that store, and the store usually misses the cache.
        self.cross_layer_boundary(Activity::Forward(self.calls.next_id()));
        self.calls.add(site, parent, self.passes);
        Some(span)
    }

    /// Begins a layer call in a block's second run, as a repeat of a call in its first.
    fn enter_replayed(&mut self) -> Option<OpenSpan> {
        let call = self.calls.id_at(self.next_replayed_call)?;
        self.next_replayed_call += 1;
        let span = self.open_span();
        self.cross_layer_boundary(Activity::Recompute(call));
        Some(span)
    }

    /// Ends `span` if it belongs to this trace, and returns whether it does.
    #[inline]
    pub(super) fn end(&mut self, span: &OpenSpan) -> bool {
        match self.activity {
            _ if span.trace != self.id => return false,
            Activity::Forward(_) | Activity::Recompute(_) => {
                self.cross_layer_boundary(span.interrupted)
            }
            _ => self.switch(span.interrupted),
        }
        true
    }

    #[inline]
    fn open_span(&self) -> OpenSpan {
        OpenSpan {
            trace: self.id,
            interrupted: self.activity,
        }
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
