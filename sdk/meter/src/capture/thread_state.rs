//! One thread's open phases and steps, for one meter. It starts a [`Trace`] for each phase, and
//! [`steps`](super::steps) one for each step.

use std::sync::Arc;
use std::time::Duration;

use candle_core::Tensor;
use candle_meter_record::{DEFAULT_PHASE, Reference};
use rustc_hash::FxHashMap;

use super::health_notes::HealthState;
use super::id_sampler::IdSampler;
use super::loaders::LoaderId;
use super::mark::Activity;
use super::phase::{OpenPhase, PhaseFrame, PhaseHistory};
use super::reruns::Reruns;
use super::scope_id::ScopeId;
use super::session::Session;
use super::site::{Site, truncate_name};
use super::trace::{ClockReading, OpenSpan, Trace, TraceKind};
use crate::graph::IdSource;
use crate::memory::MemoryProfiler;
use crate::usage::UsageTimer;
use crate::warning::Warning;

/// A trace of the time outside steps is sent when it is older than this.
const MAX_OUT_OF_STEP_AGE: Duration = Duration::from_millis(500);
/// A trace of the time outside steps is also sent when it has more marks than this.
const MAX_OUT_OF_STEP_MARKS: usize = 1 << 14;
/// Memory is read often from the start of each phase's first visits.
const WATCHED_VISITS: u64 = 2;
/// The name that phases share once there are too many.
const MORE_PHASES: &str = "(more phases)";

/// What a thread's active state wants done about a layer call.
#[derive(Clone, Copy)]
pub(super) enum Interest {
    /// The thread has no state, so the call is counted as a stray.
    NoState,
    Ignore,
    /// Only note that a layer was called between two steps.
    Note,
    Record,
}

pub(crate) struct ThreadState {
    pub(super) session: Arc<Session>,
    /// The innermost phase.
    pub(super) frame: PhaseFrame,
    /// The phases around it, outermost first.
    pub(super) outer_frames: Vec<PhaseFrame>,
    pub(super) histories: Vec<PhaseHistory>,
    history_by_path: FxHashMap<Arc<str>, usize>,
    /// `None` if this version of candle has tensor ids that cannot be read.
    pub(super) id_source: Option<IdSource>,
    pub(super) memory: MemoryProfiler,
    pub(super) reruns: Reruns,
    pub(super) health: HealthState,
    pub(super) usage: UsageTimer,
    /// Whether a metered backward pass ran after the last metered update.
    pub(super) has_fresh_gradients: bool,
}

impl ThreadState {
    pub(super) fn new(session: Arc<Session>) -> Self {
        let path = Arc::<str>::from(DEFAULT_PHASE);
        let trace = session.start_trace(path.clone(), ClockReading::on_host(), Activity::Suspended);
        Self {
            frame: PhaseFrame::new(trace, 0, None),
            outer_frames: Vec::new(),
            histories: vec![PhaseHistory::default()],
            history_by_path: [(path, 0)].into_iter().collect(),
            id_source: IdSource::new(),
            memory: MemoryProfiler::new(),
            reruns: Reruns::default(),
            health: HealthState::default(),
            usage: UsageTimer::default(),
            has_fresh_gradients: false,
            session,
        }
    }

    pub(super) fn belongs_to(&self, session: &Arc<Session>) -> bool {
        Arc::ptr_eq(&self.session, session)
    }

    pub(super) fn is_running(&self) -> bool {
        self.session.is_running()
    }

    pub(super) fn has_open_scope(&self) -> bool {
        self.frame.step.is_some() || self.frame.phase.is_some()
    }

    pub(super) fn is_in_step(&self) -> bool {
        self.frame.step.is_some() && self.is_running()
    }

    #[inline]
    pub(super) fn trace_mut(&mut self) -> &mut Trace {
        &mut self.frame.trace
    }

    /// How many tensors the process has made, or always 0 if ids cannot be read.
    pub(super) fn tensors_so_far(&self) -> usize {
        let ids = self.id_source.as_ref().map_or(0, IdSource::next);
        ids.saturating_sub(
            self.session
                .id_sampler
                .as_ref()
                .map_or(0, IdSampler::ids_taken),
        )
    }

    pub(super) fn close_all(&mut self) {
        while self.end_phase().is_some() {}
        self.end_step();
        self.send_out_of_step();
    }
}

/// Layer calls and data fetches.
impl ThreadState {
    /// A layer that is called by a data loader, a backward pass or an optimizer is ignored, so that
    /// its time counts towards its caller.
    #[inline]
    pub(super) fn interest(&self) -> Interest {
        let frame = &self.frame;
        match frame.trace.activity() {
            Activity::Forward(_) | Activity::Recompute(_) if frame.trace.has_detail() => {
                Interest::Record
            }
            Activity::Suspended | Activity::Gap if frame.phase.is_some() => Interest::Record,
            Activity::Suspended | Activity::Gap if !frame.loaders.layer_has_run => Interest::Note,
            _ => Interest::Ignore,
        }
    }

    #[inline]
    pub(super) fn enter(&mut self, site: &Site<'_>) -> Option<OpenSpan> {
        if !self.frame.trace.has_detail() {
            self.frame.trace.enable_detail(self.id_source.clone());
        }
        self.frame.loaders.layer_has_run |= self.frame.step.is_none();
        self.frame.trace.enter(site)
    }

    /// Notes a layer call outside steps that is not timed.
    pub(super) fn note_layer_outside_steps(&mut self) {
        self.frame.loaders.layer_has_run = true;
        self.frame.trace.gap_has_layers = true;
    }

    /// Notes which variables a layer's result depends on, unless a backward pass is likely to
    /// show that anyway.
    pub(super) fn observe(&mut self, result: &Tensor) -> Option<()> {
        let (frame, history) = (&self.frame, &self.histories[self.frame.history]);
        let expects_backward =
            frame.step.is_some() && history.last_was_training && !history.has_detached_layers;
        let is_forward = matches!(frame.trace.activity(), Activity::Forward(_));
        let names = || self.session.variables().names();
        (is_forward && !expects_backward).then(|| self.frame.trace.observe(result, names))
    }

    pub(super) fn begin_fetch(&mut self, loader: LoaderId) -> Option<OpenSpan> {
        let loader = match self.frame.trace.activity() {
            // A loader that another loader reads from counts as part of that one.
            Activity::Data(outer) => outer,
            activity if activity.is_outside_steps() => {
                self.frame.loaders.credit_latest(self.tensors_so_far());
                loader
            }
            _ => LoaderId::IN_STEP,
        };
        self.frame.loaders.fetch(loader);
        self.frame.trace.begin(Activity::Data(loader))
    }

    pub(crate) fn note_loader_dropped(&mut self, loader: LoaderId) {
        if self.frame.step.is_none() {
            self.frame.loaders.note_dropped(loader);
        }
    }

    /// Ends `span` if it belongs to this state, and returns whether it does.
    #[inline]
    pub(super) fn end(&mut self, span: &OpenSpan) -> bool {
        let was_fetching = matches!(self.frame.trace.activity(), Activity::Data(_));
        let found = self.frame.trace.end(span);
        if found && span.interrupted.is_outside_steps() {
            if was_fetching {
                self.frame.loaders.end_fetch(self.tensors_so_far());
            }
            self.send_out_of_step_if_due();
        }
        found
    }

    fn send_out_of_step_if_due(&mut self) {
        let PhaseFrame { trace, phase, .. } = &self.frame;
        let is_due = match phase {
            Some(phase) if phase.has_out_of_step_backward => trace.passes > 0,
            _ => trace.has_detail() && trace.age() > MAX_OUT_OF_STEP_AGE,
        };
        if is_due || trace.marks.len() > MAX_OUT_OF_STEP_MARKS {
            self.send_out_of_step();
        }
    }

    /// Sends the trace so far. Time with layer calls in it is not a wait for data, so the gap
    /// before the next step starts again here. The worker adds marked loading to that step.
    pub(super) fn send_out_of_step(&mut self) {
        self.usage.add_to(&mut self.frame.trace.usage);
        let trace = self
            .session
            .cut_trace(&mut self.frame.trace, Activity::Suspended);
        self.session.queue.send(trace);
    }
}

/// Phases.
impl ThreadState {
    pub(crate) fn open_phase(&mut self, name: &str, reference: Option<Reference>) -> ScopeId {
        let id = ScopeId::unique();
        self.start_phase(id, truncate_name(name).to_owned(), reference);
        id
    }

    pub(crate) fn close_phase(&mut self, id: ScopeId) {
        let is_phase = |frame: &PhaseFrame| frame.phase.as_ref().is_some_and(|open| open.id == id);
        self.close_in_frame(is_phase, |state| drop(state.end_phase()));
    }

    /// Runs `close` with the target as the innermost frame. Guards may be dropped in any order, as
    /// in `phase = meter.phase("next")`, so phases inside the target are ended and then restarted.
    pub(super) fn close_in_frame(
        &mut self,
        is_target: impl Fn(&PhaseFrame) -> bool,
        close: impl FnOnce(&mut Self),
    ) {
        if !is_target(&self.frame) && !self.outer_frames.iter().any(&is_target) {
            return;
        }
        let mut inner = Vec::new();
        while !is_target(&self.frame) {
            inner.extend(self.end_phase());
        }
        close(self);
        for phase in inner.into_iter().rev() {
            self.start_phase(phase.id, phase.name, phase.reference);
        }
    }

    fn start_phase(&mut self, id: ScopeId, name: String, reference: Option<Reference>) {
        let mut path: Arc<str> = match self.frame.phase {
            Some(_) => format!("{}/{name}", self.frame.trace.phase).into(),
            None => name.as_str().into(),
        };
        if !self.history_by_path.contains_key(&path) && !self.session.admits_phase(&path) {
            // It stays inside the enclosing phase, whose time and energy include its own.
            path = match (&self.frame.phase, &self.frame.trace.phase) {
                (None, _) => MORE_PHASES.into(),
                (_, outer) if outer.ends_with(MORE_PHASES) => outer.clone(),
                (_, outer) => format!("{outer}/{MORE_PHASES}").into(),
            };
        }
        let history = *self.history_by_path.entry(path.clone()).or_insert_with(|| {
            self.histories.push(PhaseHistory::default());
            self.histories.len() - 1
        });

        self.session.memory.end_of_work();
        let visits = &mut self.histories[history].visits;
        *visits += 1;
        if *visits <= WATCHED_VISITS {
            self.session.memory.expect_rise();
        }
        self.usage.add_to(&mut self.frame.trace.usage);
        let interrupted = self.frame.trace.activity();
        self.frame.trace.switch(Activity::Suspended);
        let opened = self.frame.trace.last_reading();
        let trace = self
            .session
            .start_trace(path, opened.clone(), Activity::Suspended);
        let phase = OpenPhase {
            id,
            name,
            reference,
            opened,
            interrupted,
            has_out_of_step_backward: false,
        };
        let frame = PhaseFrame::new(trace, history, Some(phase));
        self.outer_frames
            .push(std::mem::replace(&mut self.frame, frame));
    }

    /// Ends the innermost named phase, if there is one.
    fn end_phase(&mut self) -> Option<OpenPhase> {
        self.frame.phase.as_ref()?;
        self.end_step();
        self.session.memory.end_of_work();
        self.usage.add_to(&mut self.frame.trace.usage);
        self.frame.trace.switch(Activity::Suspended);
        let outer = self.outer_frames.pop()?;
        let PhaseFrame { trace, phase, .. } = std::mem::replace(&mut self.frame, outer);
        let (phase, closed) = (phase?, trace.last_reading());

        let (path, opened) = (trace.phase.clone(), phase.opened.clone());
        let mut visit = self.session.start_trace(path, opened, Activity::Gap);
        visit.switch_at(closed.clone(), Activity::Suspended);
        visit.kind = TraceKind::Phase(phase.reference.clone());
        visit.fault.clone_from(&trace.fault);
        if trace.phase.ends_with(MORE_PHASES) {
            visit.warn(Warning::PhaseLimit);
        }
        match trace.has_detail() || trace.out_of_memory.is_some() {
            true => self.session.queue.send(trace),
            false => self.session.queue.discard(trace),
        }
        self.session.queue.send(visit);

        self.frame.trace.switch_at(closed, phase.interrupted);
        if phase.interrupted.is_outside_steps() {
            self.send_out_of_step_if_due();
        }
        Some(phase)
    }
}
