//! The bounded queue between the exporter and one signal's sending thread. It also counts what was
//! delivered and what was lost.

use std::collections::VecDeque;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use crate::problem::ExportError;

/// An item to send.
pub(crate) trait QueueItem {
    /// Its number of spans or data points.
    fn size(&self) -> usize;
}

pub(crate) struct Queue<T> {
    state: Mutex<State<T>>,
    changed: Condvar,
    /// The capacity, in spans or data points.
    limit: usize,
}

struct State<T> {
    items: VecDeque<T>,
    /// The sum of the items' sizes.
    size: usize,
    stage: Stage,
    /// How long after the deadline the end of a run still waits for the sending thread.
    grace: Duration,
    counts: Counts,
    /// The first reason why data was lost, or is likely to be.
    problem: Option<ExportError>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    Open,
    /// No more items will come. Those in the queue may be sent until the deadline, if there is one.
    Closing(Option<Instant>),
    /// The sending thread has exited, or nobody is waiting for it any more.
    Ended,
}

/// Numbers of spans or data points.
#[derive(Clone, Copy, Default)]
pub(crate) struct Counts {
    /// Everything that was put in the queue.
    pub(crate) accepted: u64,
    pub(crate) delivered: u64,
    pub(crate) lost: u64,
}

/// Creates a queue, and starts the thread that runs `send` on it.
pub(crate) fn spawn<T: QueueItem + Send + 'static>(
    limit: usize,
    send: impl FnOnce(&Queue<T>) + Send + 'static,
) -> Arc<Queue<T>> {
    /// Ends the queue when the thread returns, panics or fails to start.
    struct EndGuard<T: QueueItem>(Arc<Queue<T>>);

    impl<T: QueueItem> Drop for EndGuard<T> {
        fn drop(&mut self) {
            if std::thread::panicking() {
                self.0.report(ExportError::Panicked);
            }
            self.0.end();
        }
    }

    let queue = Arc::new(Queue::new(limit));
    let guard = EndGuard(queue.clone());
    let thread = std::thread::Builder::new().name("candle-meter-otlp".into());
    let spawned = thread.spawn(move || {
        send(&guard.0);
        drop(guard);
    });
    if let Err(error) = spawned {
        queue.report(ExportError::NoThread(error.to_string()));
    }
    queue
}

impl<T: QueueItem> Queue<T> {
    fn new(limit: usize) -> Self {
        let state = State {
            items: VecDeque::new(),
            size: 0,
            stage: Stage::Open,
            grace: Duration::ZERO,
            counts: Counts::default(),
            problem: None,
        };
        Self {
            state: state.into(),
            changed: Condvar::new(),
            limit,
        }
    }

    /// Never blocks. A full queue drops its oldest items, as the newest matter most in a live run.
    pub(crate) fn push(&self, item: T) {
        let mut state = self.lock();
        while state.size + item.size() > self.limit
            && let Some(oldest) = state.items.pop_front()
        {
            state.size -= oldest.size();
            state.counts.lost += oldest.size() as u64;
            state.problem.get_or_insert(ExportError::Behind);
        }
        state.size += item.size();
        state.counts.accepted += item.size() as u64;
        state.items.push_back(item);
        self.changed.notify_all();
    }

    /// Blocks until `item` fits, so that nothing is lost while the sending thread is running.
    pub(crate) fn push_blocking(&self, item: T) {
        let is_full = |state: &State<T>| state.size > 0 && state.size + item.size() > self.limit;
        drop(self.wait_while(None, |state| state.stage != Stage::Ended && is_full(state)));
        self.push(item);
    }

    /// Takes about `batch` spans or points, waiting at most `delay` after the first item for more.
    /// Returns `None` when no more will come.
    pub(crate) fn take(&self, batch: usize, delay: Duration) -> Option<Vec<T>> {
        let is_short = |min| move |state: &State<T>| state.stage == Stage::Open && state.size < min;
        drop(self.wait_while(None, is_short(1)));
        let mut state = self.wait_while(Some(delay), is_short(batch.min(self.limit / 2)));
        let (mut items, mut size) = (Vec::new(), 0);
        while size < batch
            && let Some(item) = state.items.pop_front()
        {
            size += item.size();
            items.push(item);
        }
        state.size -= size;
        self.changed.notify_all();
        Some(items).filter(|items| !items.is_empty() && state.stage != Stage::Ended)
    }

    /// Waits for `max`, but at least `min`, before a retry. Once the run has ended it waits only
    /// for `min`. Returns whether there is still time for the retry.
    pub(crate) fn wait_for_retry(&self, min: Duration, max: Duration) -> bool {
        let earliest = Instant::now() + min;
        drop(self.wait_while(Some(max), |state| !state.stage.has_deadline()));
        let rest = earliest.saturating_duration_since(Instant::now());
        let in_time = |state: &State<T>| state.stage.allows_until(earliest);
        in_time(&self.wait_while(Some(rest), in_time))
    }

    pub(crate) fn count_sent(&self, delivered: u64, lost: u64) {
        let counts = &mut self.lock().counts;
        counts.delivered += delivered;
        counts.lost += lost;
    }

    pub(crate) fn report(&self, problem: ExportError) {
        self.lock().problem.get_or_insert(problem);
    }

    pub(crate) fn status(&self) -> (Counts, Option<ExportError>) {
        let state = self.lock();
        (state.counts, state.problem.clone())
    }

    /// Says that no more items will come.
    pub(crate) fn close(&self, deadline: Option<Instant>) {
        let mut state = self.lock();
        if state.stage == Stage::Open {
            state.stage = Stage::Closing(deadline);
        }
        self.changed.notify_all();
    }

    /// Waits for the sending thread to finish, until the deadline plus the grace period.
    pub(crate) fn wait_until_sent(&self, deadline: Option<Instant>) {
        let time = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
        let is_sending = |state: &State<T>| state.stage != Stage::Ended;
        let grace = self.wait_while(time, is_sending).grace;
        drop(self.wait_while(Some(grace), is_sending));
        self.end();
    }

    pub(crate) fn set_grace(&self, grace: Duration) {
        self.lock().grace = grace;
    }

    /// Moves `count` from lost to delivered, after a late retry has succeeded.
    pub(crate) fn count_recovered(&self, count: u64) {
        let State {
            counts, problem, ..
        } = &mut *self.lock();
        counts.delivered += count;
        counts.lost -= count;
        problem.take_if(|_| counts.lost == 0);
    }

    /// Stops the sending thread, and wakes anything that waits for it.
    pub(crate) fn end(&self) {
        self.lock().stage = Stage::Ended;
        self.changed.notify_all();
    }

    fn lock(&self) -> MutexGuard<'_, State<T>> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn wait_while(
        &self,
        timeout: Option<Duration>,
        condition: impl Fn(&State<T>) -> bool,
    ) -> MutexGuard<'_, State<T>> {
        let time = timeout.unwrap_or(Duration::MAX);
        let woken = self
            .changed
            .wait_timeout_while(self.lock(), time, |state| condition(state));
        woken.unwrap_or_else(PoisonError::into_inner).0
    }
}

impl Stage {
    fn has_deadline(self) -> bool {
        matches!(self, Self::Closing(Some(_)) | Self::Ended)
    }

    fn allows_until(self, until: Instant) -> bool {
        match self {
            Self::Open => true,
            Self::Closing(deadline) => deadline.is_none_or(|deadline| until < deadline),
            Self::Ended => false,
        }
    }
}
