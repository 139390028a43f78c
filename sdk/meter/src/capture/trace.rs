//! A stretch of one thread's time, as a list of marks. Each mark says what the thread does from
//! then until the next, so every instant belongs to exactly one activity.

use std::marker::PhantomData;
use std::sync::Arc;
use std::time::Duration;

use candle_meter_record::Reference;
use candle_meter_record::clock::{self, Instant};

use super::calls::{CallId, Calls};
use super::observed::Observed;
use super::surveys::{SurveyView, Surveys};
use super::watermark::Mint;
use super::{Census, LoaderId, Session, Site, Span, StepFacts, Token, Weighing};
use crate::device::{DeviceClock, Event, Fault};
use crate::warning::Warning;

const MAX_CALLS: usize = 100_000;
const MAX_MARKS: usize = 1_000_000;
/// Too short for the host to launch a kernel in.
const NO_LAUNCH_WITHIN: Duration = Duration::from_micros(1);

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum Activity {
    /// Not this trace's time: before its phase's first step, or in an inner phase.
    #[default]
    Away,
    /// Between two steps.
    Gap,
    Data(LoaderId),
    Forward(CallId),
    Backward(CallId),
    /// A layer's forward work again, in a backward pass.
    Recompute(CallId),
    Optimizer,
    /// Setting up or removing probes, or calibrating.
    Meter,
}

pub(crate) struct Mark {
    pub(crate) at: Instant,
    pub(crate) activity: Activity,
}

/// What a finished trace covers.
#[derive(Default)]
pub(crate) enum Subject {
    /// A step and the gap before it.
    Step(StepFacts),
    /// Time outside steps, which may have layer calls.
    #[default]
    OutOfStepCalls,
    /// A whole stay in a phase, in two marks.
    Phase(Option<Reference>),
}

/// One instant on both clocks.
#[derive(Clone)]
pub(super) struct Stamp {
    pub(super) at: Instant,
    event: Option<Event>,
}

#[derive(Default)]
pub(crate) struct Trace {
    pub(crate) phase: Arc<str>,
    pub(crate) subject: Subject,
    /// Never empty once it has started. The last mark of a finished trace is its end.
    pub(crate) marks: Vec<Mark>,
    /// On a device clock, one for each mark; `None` while a CUDA graph was being captured.
    pub(crate) events: Vec<Option<Event>>,
    /// When the device was last seen not to have reached the last event.
    pub(crate) pending_at: Option<Instant>,
    pub(crate) calls: Calls,
    /// One for each backward pass that was split by layer.
    pub(crate) surveys: Surveys,
    /// One for each call of a recomputed block.
    pub(crate) dropped_surveys: Surveys,
    /// What the results of layers showed, where no backward pass was expected.
    pub(crate) observed: Option<Box<Observed>>,
    pub(crate) weighing: Option<Box<Weighing>>,
    /// In the first training step.
    pub(crate) census: Option<Box<Census>>,
    pub(crate) passes: u32,
    /// Whether a backward pass ran with no step or phase to record it in.
    pub(crate) missed_a_pass: bool,
    /// Whether layers ran between the steps and were not timed, so that the gap is no wait for data.
    pub(crate) gap_has_layers: bool,
    pub(crate) warnings: Vec<Warning>,
    pub(crate) fault: Option<Fault>,
    pub(super) token: Token,
    /// While a block runs again, the call that its next layer was at first.
    pub(super) next_replayed: usize,
    pub(super) activity: Activity,
    /// The owners of the runs that the current backward pass has yet to reach, the next one last.
    pub(super) runs_ahead: Vec<CallId>,
    /// Whether the last backward pass that was begun has reached its first probe.
    pub(super) pass_has_started: bool,
    /// How long candle takes to sort the graph of a pass that an optimizer has yet to start.
    pub(super) sort_time: Option<Duration>,
    pub(super) mint: Option<Mint>,
    clock: Option<DeviceClock>,
    /// What detail has cost outside [`Activity::Meter`], beside the marks themselves.
    pub(super) spread_cost: Duration,
    /// The time in [`Activity::Meter`] that went on calls which a full launch queue can block.
    pub(super) queueing: Duration,
}

impl Trace {
    pub(super) fn start(
        session: &Session,
        phase: Arc<str>,
        at: Stamp,
        activity: Activity,
    ) -> Box<Self> {
        let mut trace = session.outbox.blank();
        trace.phase = phase;
        trace.token = Token::new();
        trace.clock.clone_from(&session.clock);
        trace.switch_at(at, activity);
        trace
    }

    /// Leaves a trace that starts where this one is now in its place, and returns this one.
    pub(super) fn cut(self: &mut Box<Self>, session: &Session, next: Activity) -> Box<Self> {
        let next = Self::start(session, self.phase.clone(), self.last_stamp(), next);
        std::mem::replace(self, next)
    }

    /// Makes it blank again, and keeps its buffers.
    pub(crate) fn erase(&mut self) {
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

    pub(super) fn add_detail(&mut self, mint: Option<Mint>) {
        self.calls.add_unowned();
        self.mint = mint;
    }

    #[inline]
    pub(crate) fn has_detail(&self) -> bool {
        !self.calls.is_empty()
    }

    pub(crate) fn is_step(&self) -> bool {
        matches!(self.subject, Subject::Step(_))
    }

    /// Those of recomputed blocks come first, as they show which layer uses a variable.
    pub(crate) fn graphs(&self) -> impl Iterator<Item = SurveyView<'_>> {
        self.dropped_surveys.iter().chain(self.surveys.iter())
    }

    /// Its size, for the queue's bound.
    pub(crate) fn entries(&self) -> usize {
        let graph = |survey: SurveyView<'_>| survey.nodes.len() + survey.uses.len();
        let values = match &self.subject {
            Subject::Step(step) => step.values.named.len(),
            _ => 0,
        };
        let observed = self.observed.as_ref().map_or(0, |seen| seen.entries());
        let graphs: usize = self.graphs().map(graph).sum();
        16 + values + self.marks.len() + self.calls.len() + graphs + observed
    }

    #[inline]
    pub(super) fn activity(&self) -> Activity {
        self.activity
    }

    pub(super) fn age(&self) -> Duration {
        self.marks[self.marks.len() - 1].at - self.marks[0].at
    }

    pub(super) fn last_stamp(&self) -> Stamp {
        Stamp {
            at: self.marks[self.marks.len() - 1].at,
            event: self.events.last().cloned().flatten(),
        }
    }

    /// The host's time in this trace, and an estimate of how much of it went on layer detail.
    pub(super) fn time_and_cost(&self, mark_cost: Duration) -> (Duration, Option<Duration>) {
        let (mut time, mut probing) = (Duration::ZERO, Duration::ZERO);
        for (mark, next) in self.marks.iter().zip(&self.marks[1..]) {
            match mark.activity {
                Activity::Away => {}
                Activity::Meter => probing += next.at - mark.at,
                _ => time += next.at - mark.at,
            }
        }
        let probing = probing.saturating_sub(self.queueing);
        let cost = probing + mark_cost * 2 * self.calls.len() as u32 + self.spread_cost;
        (time, self.has_detail().then_some(cost))
    }

    pub(crate) fn warn(&mut self, warning: Warning) {
        if self
            .warnings
            .iter()
            .all(|given| given.key() != warning.key())
        {
            self.warnings.push(warning);
        }
    }

    #[inline]
    pub(crate) fn switch(&mut self, activity: Activity) {
        self.switch_unless_idle(activity, false);
    }

    /// With `maybe_idle`, the last event serves again if nothing can have been launched since.
    #[inline]
    fn switch_unless_idle(&mut self, activity: Activity, maybe_idle: bool) {
        let mut stamp = Stamp::on_host();
        if let Some(clock) = &self.clock {
            let last = self.last_stamp();
            if maybe_idle && stamp.at - last.at < NO_LAUNCH_WITHIN {
                stamp.event = last.event;
            } else {
                let before = stamp.at;
                let event = clock.record().map_err(|fault| self.fault = Some(fault));
                stamp = Stamp {
                    at: clock::now(),
                    event: event.ok().flatten(),
                };
                if stamp.event.is_some() {
                    self.spread_cost += clock.cost_of_event(stamp.at - before);
                }
                if self.activity == Activity::Meter {
                    self.queueing += stamp.at - before;
                }
            }
        }
        self.switch_at(stamp, activity);
    }

    #[inline]
    pub(super) fn switch_at(&mut self, Stamp { at, event }: Stamp, activity: Activity) {
        self.activity = activity;
        self.marks.push(Mark { at, activity });
        if self.clock.is_some() {
            self.events.push(event);
        }
    }

    pub(super) fn begin(&mut self, activity: Activity) -> Option<Span> {
        if self.marks.len() >= MAX_MARKS {
            self.warn(Warning::Limit("1,000,000 marks in one step"));
            return None;
        }
        let span = self.span();
        self.switch(activity);
        Some(span)
    }

    #[inline]
    pub(super) fn enter(&mut self, site: &Site<'_>) -> Option<Span> {
        if let Activity::Recompute(_) = self.activity {
            return self.enter_replayed();
        }
        if self.calls.len() > MAX_CALLS {
            self.warn(Warning::Limit("100,000 layer calls in one step"));
            return None;
        }
        let (span, parent) = (self.span(), self.activity.call());
        // Minting waits for all earlier stores, and the call's goes to memory that is seldom cached.
        self.cross_boundary(Activity::Forward(self.calls.next_id()));
        self.calls.add(site, parent, self.passes);
        Some(span)
    }

    /// Returns whether the span was this trace's.
    #[inline]
    pub(super) fn end(&mut self, span: &Span) -> bool {
        match self.activity {
            _ if span.trace != self.token => return false,
            Activity::Forward(_) | Activity::Recompute(_) => self.cross_boundary(span.interrupted),
            _ => self.switch(span.interrupted),
        }
        true
    }

    #[inline]
    pub(super) fn span(&self) -> Span {
        Span {
            trace: self.token,
            interrupted: self.activity,
            not_send: PhantomData,
        }
    }

    #[inline]
    pub(super) fn cross_boundary(&mut self, to: Activity) {
        let no_new_tensor = (self.mint.as_ref())
            .is_some_and(|mint| self.calls.owners.hand_over(mint.next(), to.call()));
        self.switch_unless_idle(to, no_new_tensor);
    }
}

impl Activity {
    /// The layer call that new tensors belong to.
    #[inline]
    fn call(self) -> CallId {
        match self {
            Self::Forward(call) | Self::Recompute(call) => call,
            _ => CallId::UNOWNED,
        }
    }

    #[inline]
    pub(super) fn is_outside_steps(self) -> bool {
        matches!(self, Self::Away | Self::Gap)
    }
}

impl Stamp {
    #[inline]
    pub(super) fn on_host() -> Self {
        Self {
            at: clock::now(),
            event: None,
        }
    }
}
