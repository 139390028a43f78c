//! One thread's open phases and steps, for one meter.

mod passes;
mod phases;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use candle_core::Tensor;
use candle_meter_record::{DEFAULT_PHASE, Reference};
use rustc_hash::FxHashMap;

use super::budget::Budget;
use super::loaders::Loaders;
use super::scales::Scales;
use super::trace::Stamp;
use super::watermark::Mint;
use super::{
    Activity, CallId, Interest, LoaderId, OpenStep, Pace, Session, Span, Subject, Token, Trace,
};
use crate::export::current_traceparent;

/// What happens outside steps is sent on when it is this old or has this many marks.
const LOOSE_AGE: Duration = Duration::from_millis(500);
const LOOSE_MARKS: usize = 1 << 14;
/// The worker takes a phase's first steps at once, as each may change the forecast by much.
const PROMPT_STEPS: u64 = 32;

pub(crate) struct Lane {
    session: Arc<Session>,
    /// The innermost phase.
    level: Level,
    /// The phases around it, from the default phase inwards.
    outer: Vec<Level>,
    histories: Vec<History>,
    history_of: FxHashMap<Arc<str>, usize>,
    mint: Option<Mint>,
    scales: Scales,
    /// Whether a metered backward pass ran after the last metered update.
    has_fresh_gradients: bool,
}

/// One open phase.
struct Level {
    trace: Box<Trace>,
    step: Option<OpenStep>,
    loaders: Loaders,
    history: usize,
    /// `None` for the default phase.
    stay: Option<Stay>,
}

struct Stay {
    token: Token,
    name: String,
    reference: Option<Reference>,
    opened: Stamp,
    /// What the enclosing phase was doing.
    interrupted: Activity,
    /// If so, layer calls outside steps are kept until the backward pass that needs them.
    has_loose_backward: bool,
}

/// What a phase remembers from one stay to the next.
#[derive(Default)]
struct History {
    budget: Budget,
    pace: Pace,
    last_was_slow: bool,
    last_trained: bool,
    /// Whether any training step has had a layer whose result did not go backward.
    has_detached_layers: bool,
    other_steps: u64,
}

impl Lane {
    pub(super) fn new(session: Arc<Session>) -> Self {
        let phase = Arc::<str>::from(DEFAULT_PHASE);
        let trace = Trace::start(&session, phase.clone(), Stamp::on_host(), Activity::Away);
        Self {
            level: Level {
                trace,
                step: None,
                loaders: Loaders::default(),
                history: 0,
                stay: None,
            },
            outer: Vec::new(),
            histories: vec![History::default()],
            history_of: [(phase, 0)].into_iter().collect(),
            mint: Mint::new(),
            scales: Scales::default(),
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
        self.level.step.is_some() || self.level.stay.is_some()
    }

    pub(super) fn is_in_step(&self) -> bool {
        self.level.step.is_some() && self.is_running()
    }

    #[inline]
    pub(crate) fn trace_mut(&mut self) -> &mut Trace {
        &mut self.level.trace
    }

    /// Layers called while loading data, or from a backward pass or an optimizer, are part of that.
    #[inline]
    pub(super) fn interest(&self) -> Interest {
        let level = &self.level;
        match level.trace.activity() {
            Activity::Forward(_) | Activity::Recompute(_) if level.trace.has_detail() => {
                Interest::Record
            }
            Activity::Away | Activity::Gap if level.stay.is_some() => Interest::Record,
            Activity::Away | Activity::Gap if !level.loaders.layer_has_run => Interest::Note,
            _ => Interest::Ignore,
        }
    }

    #[inline]
    pub(super) fn enter(&mut self, site: &super::Site<'_>) -> Option<Span> {
        if !self.level.trace.has_detail() {
            self.level.trace.add_detail(self.mint.clone());
        }
        self.level.loaders.layer_has_run |= self.level.step.is_none();
        self.level.trace.enter(site)
    }

    /// A call outside steps that is not timed.
    pub(super) fn note_layer_outside_steps(&mut self) {
        self.level.loaders.layer_has_run = true;
        self.level.trace.gap_has_layers = true;
    }

    /// Looks at a layer's result, unless a backward pass is likely to show its graph.
    pub(super) fn observe(&mut self, result: &Tensor) -> Option<()> {
        let Level {
            trace,
            step,
            history,
            ..
        } = &mut self.level;
        let history = &self.histories[*history];
        let is_needless = step.is_some() && history.last_trained && !history.has_detached_layers;
        (!is_needless && matches!(trace.activity(), Activity::Forward(_)))
            .then(|| trace.observe(result, || self.session.variables().names()))
    }

    /// Begins an optimizer's update, or the meter's own work.
    pub(crate) fn begin(&mut self, activity: Activity) -> Option<Span> {
        self.level.trace.begin(activity)
    }

    pub(crate) fn begin_fetch(&mut self, loader: LoaderId) -> Option<Span> {
        let loader = match self.level.trace.activity() {
            // A loader that another reads from is part of that one.
            Activity::Data(outer) => outer,
            activity if activity.is_outside_steps() => {
                self.level.loaders.credit_latest(self.watermark());
                loader
            }
            _ => LoaderId::IN_STEP,
        };
        self.level.loaders.fetch(loader);
        self.level.trace.begin(Activity::Data(loader))
    }

    /// The number of the next tensor, or always 0 if tensors cannot be counted.
    fn watermark(&self) -> usize {
        self.mint.as_ref().map_or(0, Mint::next)
    }

    pub(crate) fn note_dropped(&mut self, loader: LoaderId) {
        if self.level.step.is_none() {
            self.level.loaders.note_dropped(loader);
        }
    }

    /// Returns whether the span was this lane's.
    #[inline]
    pub(super) fn end(&mut self, span: &Span) -> bool {
        let was_fetching = matches!(self.level.trace.activity(), Activity::Data(_));
        let found = self.level.trace.end(span);
        if found && span.interrupted.is_outside_steps() {
            if was_fetching {
                self.level.loaders.end_fetch(self.watermark());
            }
            self.send_loose_if_due();
        }
        found
    }

    pub(crate) fn open_step(&mut self) -> Token {
        self.end_step();
        self.scales.tare(&self.session);
        if self.level.trace.has_detail() {
            self.send_loose();
        }
        if self.level.loaders.is_in_doubt() {
            self.level.loaders.credit_latest(self.watermark());
        }
        let Session {
            detail,
            warmup_steps,
            sends_traces,
            outbox,
            ..
        } = &*self.session;
        let Level {
            trace,
            step,
            history,
            ..
        } = &mut self.level;
        let history = &mut self.histories[*history];
        let follows_up = *sends_traces
            && (history.last_was_slow || outbox.take_slow_step())
            && history.budget.allows_extra();
        let weight = history.budget.next_weight(*detail, *warmup_steps);
        if (follows_up || weight.is_some()) && !outbox.is_congested() {
            trace.add_detail(self.mint.clone());
        }
        let traceparent = sends_traces.then(current_traceparent).flatten();
        trace.switch(Activity::Forward(CallId::UNOWNED));
        step.insert(OpenStep::new(weight.unwrap_or(0), traceparent))
            .token
    }

    pub(crate) fn step_mut(&mut self, token: Token) -> Option<&mut OpenStep> {
        let levels = std::iter::once(&mut self.level).chain(&mut self.outer);
        let mut steps = levels.filter_map(|level| level.step.as_mut());
        steps.find(|step| step.token == token)
    }

    pub(crate) fn close_step(&mut self, token: Token) {
        let holds_it = |level: &Level| level.step.as_ref().is_some_and(|step| step.token == token);
        self.close_where(holds_it, Self::end_step);
    }

    pub(super) fn close_all(&mut self) {
        while self.end_phase().is_some() {}
        self.end_step();
        self.send_loose();
    }

    fn end_step(&mut self) {
        let Some(OpenStep { mut facts, .. }) = self.level.step.take() else {
            return;
        };
        self.level.trace.switch(Activity::Gap);
        let mut trace = self.level.trace.cut(&self.session, Activity::Gap);

        if trace.census.is_some() {
            self.session.wants_census.store(false, Relaxed);
        }
        let history = &mut self.histories[self.level.history];
        let (time, cost) = trace.time_and_cost(self.session.mark_cost);
        let is_warm = history.budget.steps() >= self.session.warmup_steps;
        // Either the host or the device may be the bottleneck, so the budget pays for both.
        let device_cost = self.session.outbox.device_cost();
        let detail = cost.map(|cost| (cost + device_cost, facts.detail_weight));
        history
            .budget
            .settle(time, detail, self.session.warmup_steps);
        facts.unrelated_loaders = self.level.loaders.end_step();
        facts.detail_cost = cost;
        facts.slow = is_warm
            && self.session.clock.is_none()
            && history
                .pace
                .is_slow(time.saturating_sub(cost.unwrap_or_default()));
        history.last_was_slow = facts.slow;
        history.last_trained = facts.is_training();
        history.has_detached_layers =
            history.has_detached_layers || (facts.is_training() && trace.has_uses_outside_graphs());

        if facts.is_training() || *trace.phase == *DEFAULT_PHASE {
            facts.index = self.session.next_step_index();
        } else {
            facts.index = history.other_steps;
            history.other_steps += 1;
        }
        trace.subject = Subject::Step(facts);
        self.session.outbox.send(trace);
        if history.budget.steps() <= PROMPT_STEPS {
            self.session.outbox.wake_worker();
        }
    }

    fn send_loose_if_due(&mut self) {
        let Level { trace, stay, .. } = &self.level;
        let due = match stay {
            Some(stay) if stay.has_loose_backward => trace.passes > 0,
            _ => trace.has_detail() && trace.age() > LOOSE_AGE,
        };
        if due || trace.marks.len() > LOOSE_MARKS {
            self.send_loose();
        }
    }

    /// Time with layer calls in it is no wait for data, so the next step's gap starts afresh. The
    /// worker carries what was marked as loading over to that step.
    fn send_loose(&mut self) {
        let trace = self.level.trace.cut(&self.session, Activity::Away);
        self.session.outbox.send(trace);
    }
}
