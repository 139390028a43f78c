//! What waits to be sent, and the count of what never arrived.

use std::collections::VecDeque;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use crate::Problem;

/// Something to send, which weighs as much as it has spans or points.
pub(crate) trait Load {
    fn weight(&self) -> usize;
}

pub(crate) struct Queue<T> {
    state: Mutex<State<T>>,
    changed: Condvar,
    limit: usize,
}

struct State<T> {
    items: VecDeque<T>,
    weight: usize,
    stage: Stage,
    /// How long past the deadline the courier is waited for.
    grace: Duration,
    tally: Tally,
    /// The first reason why something was lost, or looks like being lost.
    problem: Option<Problem>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    Open,
    /// Nothing more will come, and what is there has until then.
    Closing(Option<Instant>),
    /// The courier has gone, or nobody waits for it.
    Over,
}

/// In spans or points.
#[derive(Clone, Copy, Default)]
pub(crate) struct Tally {
    pub(crate) accepted: u64,
    pub(crate) delivered: u64,
    pub(crate) lost: u64,
}

impl<T: Load> Queue<T> {
    pub(crate) fn new(limit: usize) -> Self {
        let state = State {
            items: VecDeque::new(),
            weight: 0,
            stage: Stage::Open,
            grace: Duration::ZERO,
            tally: Tally::default(),
            problem: None,
        };
        Self {
            state: state.into(),
            changed: Condvar::new(),
            limit,
        }
    }

    /// Never waits. The oldest items make room, as whoever watches a run wants its latest.
    pub(crate) fn push(&self, item: T) {
        let mut state = self.lock();
        while state.weight + item.weight() > self.limit
            && let Some(oldest) = state.items.pop_front()
        {
            state.weight -= oldest.weight();
            state.tally.lost += oldest.weight() as u64;
            state.problem.get_or_insert(Problem::Behind);
        }
        state.weight += item.weight();
        state.tally.accepted += item.weight() as u64;
        state.items.push_back(item);
        self.changed.notify_all();
    }

    /// Waits until `item` fits, so that nothing is lost while the courier is at work.
    pub(crate) fn push_patiently(&self, item: T) {
        let is_full =
            |state: &State<T>| state.weight > 0 && state.weight + item.weight() > self.limit;
        drop(self.wait_while(None, |state| state.stage != Stage::Over && is_full(state)));
        self.push(item);
    }

    /// Items of about `batch` in weight, or those that have come `delay` after the first. `None`
    /// when no more will come.
    pub(crate) fn take(&self, batch: usize, delay: Duration) -> Option<Vec<T>> {
        let is_short =
            |least| move |state: &State<T>| state.stage == Stage::Open && state.weight < least;
        drop(self.wait_while(None, is_short(1)));
        let mut state = self.wait_while(Some(delay), is_short(batch.min(self.limit / 2)));
        let (mut items, mut weight) = (Vec::new(), 0);
        while weight < batch
            && let Some(item) = state.items.pop_front()
        {
            weight += item.weight();
            items.push(item);
        }
        state.weight -= weight;
        self.changed.notify_all();
        Some(items).filter(|items| !items.is_empty() && state.stage != Stage::Over)
    }

    /// Waits from `least` to `most` before another try, and tells whether there is time for one.
    /// Once the run has ended, the least has to do.
    pub(crate) fn pause(&self, least: Duration, most: Duration) -> bool {
        let earliest = Instant::now() + least;
        drop(self.wait_while(Some(most), |state| !state.stage.is_hurried()));
        let rest = earliest.saturating_duration_since(Instant::now());
        let in_time = |state: &State<T>| state.stage.lasts(earliest);
        in_time(&self.wait_while(Some(rest), in_time))
    }

    pub(crate) fn settle(&self, delivered: u64, lost: u64) {
        let tally = &mut self.lock().tally;
        tally.delivered += delivered;
        tally.lost += lost;
    }

    pub(crate) fn report(&self, problem: Problem) {
        self.lock().problem.get_or_insert(problem);
    }

    pub(crate) fn status(&self) -> (Tally, Option<Problem>) {
        let state = self.lock();
        (state.tally, state.problem.clone())
    }

    pub(crate) fn close(&self, deadline: Option<Instant>) {
        let mut state = self.lock();
        if state.stage == Stage::Open {
            state.stage = Stage::Closing(deadline);
        }
        self.changed.notify_all();
    }

    /// Waits for the courier to be done, up to the deadline.
    pub(crate) fn drain(&self, deadline: Option<Instant>) {
        let time = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
        let is_at_work = |state: &State<T>| state.stage != Stage::Over;
        let grace = self.wait_while(time, is_at_work).grace;
        drop(self.wait_while(Some(grace), is_at_work));
        self.end();
    }

    pub(crate) fn set_grace(&self, grace: Duration) {
        self.lock().grace = grace;
    }

    /// Counts as delivered what was counted as lost.
    pub(crate) fn recover(&self, count: u64) {
        let State { tally, problem, .. } = &mut *self.lock();
        tally.delivered += count;
        tally.lost -= count;
        problem.take_if(|_| tally.lost == 0);
    }

    pub(crate) fn end(&self) {
        self.lock().stage = Stage::Over;
        self.changed.notify_all();
    }

    fn lock(&self) -> MutexGuard<'_, State<T>> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn wait_while(
        &self,
        at_most: Option<Duration>,
        condition: impl Fn(&State<T>) -> bool,
    ) -> MutexGuard<'_, State<T>> {
        let time = at_most.unwrap_or(Duration::MAX);
        let woken = self
            .changed
            .wait_timeout_while(self.lock(), time, |state| condition(state));
        woken.unwrap_or_else(PoisonError::into_inner).0
    }
}

impl Stage {
    fn is_hurried(self) -> bool {
        matches!(self, Self::Closing(Some(_)) | Self::Over)
    }

    fn lasts(self, until: Instant) -> bool {
        match self {
            Self::Open => true,
            Self::Closing(deadline) => deadline.is_none_or(|deadline| until < deadline),
            Self::Over => false,
        }
    }
}
