//! One thread's open phases and steps, for one meter.

mod phases;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use candle_core::Tensor;
use candle_core::backprop::GradStore;
use candle_meter_record::{DEFAULT_PHASE, Reference};
use rustc_hash::FxHashMap;

use super::budget::Budget;
use super::scales::Scales;
use super::trace::Stamp;
use super::watermark::Mint;
use super::{
    Activity, CallId, Census, OpenStep, Pace, Place, Session, Span, Subject, Token, Trace,
};
use crate::header::label;
use crate::recompute::Entry;
use crate::warning::Warning;

/// What happens outside steps is sent on when it is this old or has this many marks.
const LOOSE_AGE: Duration = Duration::from_millis(500);
const LOOSE_MARKS: usize = 1 << 14;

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
                history: 0,
                stay: None,
            },
            outer: Vec::new(),
            histories: vec![History::default()],
            history_of: FxHashMap::from_iter([(phase, 0)]),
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

    #[inline]
    pub(crate) fn trace_mut(&mut self) -> &mut Trace {
        &mut self.level.trace
    }

    /// Layers called while loading data, or from a backward pass or an optimizer, are part of that.
    #[inline]
    pub(super) fn records_layers(&self) -> bool {
        match self.level.trace.activity() {
            Activity::Forward(_) | Activity::Recompute(_) => self.level.trace.has_detail(),
            activity => activity.is_outside_steps() && self.level.stay.is_some(),
        }
    }

    #[inline]
    pub(super) fn enter(&mut self, site: &super::Site<'_>) -> Option<Span> {
        if !self.level.trace.has_detail() {
            self.level.trace.add_detail(self.mint.clone());
        }
        self.level.trace.enter(site)
    }

    /// Begins a wait for data or an optimizer's update.
    pub(crate) fn begin(&mut self, activity: Activity) -> Option<Span> {
        if activity == Activity::Optimizer {
            let fresh = std::mem::take(&mut self.has_fresh_gradients);
            if let Some(step) = &mut self.level.step {
                // An update right after another shares its gradients; after more layers, it cannot.
                let calls = self.level.trace.calls.len();
                let shares_gradients = step.calls_at_update.replace(calls) == Some(calls);
                step.facts.unmetered_backward |= !fresh && !shares_gradients;
            }
        }
        self.level.trace.begin(activity)
    }

    /// Also returns the tensor to run backward from, if this pass is to be split by layer.
    pub(crate) fn begin_backward(&mut self, loss: &Tensor) -> Option<(Span, Option<Tensor>)> {
        self.has_fresh_gradients = true;
        let Level {
            trace, step, stay, ..
        } = &mut self.level;
        match (trace.activity(), step, stay) {
            // A pass from inside another belongs to the layer that started it, and one from a
            // calibration to the meter.
            (Activity::Backward(_) | Activity::Recompute(_) | Activity::Meter, ..) => return None,
            (_, None, None) => {
                trace.missed_a_pass = true;
                return None;
            }
            (_, Some(step), _) => step.facts.backward = true,
            (_, None, Some(stay)) => stay.has_loose_backward = true,
        }
        let (declared, found) = (self.session.device.location(), loss.device().location());
        if declared != found && !loss.device().is_cpu() {
            let (declared, found) = (label(declared), label(found));
            trace.warn(Warning::OtherDevice { declared, found });
        }

        let whole = Activity::Backward(CallId::UNOWNED);
        trace.passes += 1;
        if !trace.has_detail() {
            return Some((trace.begin(whole)?, None));
        }
        let span = trace.begin(Activity::Meter)?;
        let names = self.session.variables().names();
        let probed = trace.attach_probes(loss, names);
        trace.switch(whole);
        Some((span, probed))
    }

    /// Notes which tensors have a gradient, if this is the first training step.
    pub(crate) fn count_gradients(&mut self, gradients: &GradStore) {
        let (session, trace) = (&self.session, &mut self.level.trace);
        if !session.wants_census.load(Relaxed) || self.level.step.is_none() || self.mint.is_none() {
            return;
        }
        if trace.census.is_none() {
            trace.census = (session.variables().parameters()).map(|all| Census::new(all).into());
        }
        trace
            .census
            .iter_mut()
            .for_each(|census| census.add(gradients));
    }

    pub(crate) fn count_memory(
        &mut self,
        loss: &Tensor,
        gradients: &GradStore,
        entries: Vec<Entry>,
    ) {
        let Level { trace, step, .. } = &mut self.level;
        if step.is_some()
            && let Some(weighing) =
                self.scales
                    .weigh((trace, &self.session), loss, gradients, entries)
        {
            trace.weighing = Some(weighing.into());
        }
    }

    /// Keeps the layers of a block that runs again from counting as new calls.
    pub(crate) fn begin_replay(&mut self, place: Option<Place>) -> Option<Span> {
        let is_seen = self.level.trace.has_detail() || self.records_layers();
        is_seen.then(|| self.level.trace.begin_replay(place))?
    }

    /// Returns whether the span was this lane's.
    #[inline]
    pub(super) fn end(&mut self, span: &Span) -> bool {
        let found = self.level.trace.end(span);
        if found && span.interrupted.is_outside_steps() {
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
        let Session {
            detail,
            warmup_steps,
            follows_slow_steps,
            outbox,
            ..
        } = &*self.session;
        let Level {
            trace,
            step,
            history,
            ..
        } = &mut self.level;
        let history = &self.histories[*history];
        let follows_up = *follows_slow_steps
            && (history.last_was_slow || outbox.take_slow_step())
            && history.budget.allows_extra();
        if (follows_up || history.budget.allows(*detail, *warmup_steps)) && !outbox.is_congested() {
            trace.add_detail(self.mint.clone());
        }
        trace.switch(Activity::Forward(CallId::UNOWNED));
        step.insert(OpenStep::new()).token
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
        history.budget.settle(time, cost, self.session.warmup_steps);
        facts.detail_cost = cost;
        facts.slow = is_warm
            && self.session.clock.is_none()
            && history
                .pace
                .is_slow(time.saturating_sub(cost.unwrap_or_default()));
        history.last_was_slow = facts.slow;

        if facts.is_training() || *trace.phase == *DEFAULT_PHASE {
            facts.index = self.session.next_step_index();
        } else {
            facts.index = history.other_steps;
            history.other_steps += 1;
        }
        trace.subject = Subject::Step(facts);
        self.session.outbox.send(trace);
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
