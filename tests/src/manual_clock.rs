//! A clock that moves only when a test sleeps on it.
//!
//! A sleep on a test's own thread takes no real time. It moves the clock from one deadline of the
//! meter's background threads to the next, and lets each do its work before it goes on.

use std::io;
use std::sync::{Condvar, LazyLock, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle, Thread};
use std::time::Duration;

use candle_meter_record::clock::{self, Instant, TestClock};

/// In real time. Only a background thread that hangs takes this long.
const PATIENCE: Duration = Duration::from_secs(60);

static CLOCK: LazyLock<ManualClock> = LazyLock::new(|| ManualClock {
    origin: (Instant::now(), std::time::Instant::now()),
    state: Mutex::default(),
    changed: Condvar::new(),
});

/// Puts the meter and the simulated GPUs on the manual clock, for the rest of the process.
///
/// # Panics
///
/// If the process has replaced its clock before.
pub fn install() {
    assert!(clock::install(&*CLOCK), "a clock is installed already");
    simulated_nvml::set_clock(|| CLOCK.origin.1 + CLOCK.lock().elapsed);
}

struct ManualClock {
    origin: (Instant, std::time::Instant),
    state: Mutex<State>,
    /// Told when a background thread parks or leaves.
    changed: Condvar,
}

#[derive(Default)]
struct State {
    elapsed: Duration,
    /// In the order of their start, which settles equal deadlines.
    background: Vec<Background>,
}

struct Background {
    thread: Thread,
    /// `None` while it works.
    deadline: Option<Duration>,
}

impl State {
    /// Returns whether this thread is a background one.
    fn set_own_deadline(&mut self, deadline: Option<Duration>) -> bool {
        let id = thread::current().id();
        let mut threads = self.background.iter_mut();
        let own = threads.find(|other| other.thread.id() == id);
        own.map(|own| own.deadline = deadline).is_some()
    }
}

impl ManualClock {
    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn when_all_are_parked<'a>(&self, state: MutexGuard<'a, State>) -> MutexGuard<'a, State> {
        let one_works = |state: &mut State| {
            let mut threads = state.background.iter();
            threads.any(|thread| thread.deadline.is_none())
        };
        let waited = self.changed.wait_timeout_while(state, PATIENCE, one_works);
        let (state, wait) = waited.unwrap_or_else(PoisonError::into_inner);
        assert!(!wait.timed_out(), "a background thread hangs");
        state
    }

    fn advance_to(&self, end: Duration) {
        let mut state = self.lock();
        loop {
            state = self.when_all_are_parked(state);
            let State {
                elapsed,
                background,
            } = &mut *state;
            let first = background.iter_mut().min_by_key(|thread| thread.deadline);
            let due = first.filter(|first| first.deadline <= Some(end));
            let Some(due) = due else {
                *elapsed = end.max(*elapsed);
                return;
            };
            *elapsed = due.deadline.take().unwrap_or(end).max(*elapsed);
            due.thread.unpark();
        }
    }

    /// Returns `false` at once on any thread but a background one.
    fn park_until(&self, deadline: Duration) -> bool {
        if !self.lock().set_own_deadline(Some(deadline)) {
            return false;
        }
        self.changed.notify_all();
        thread::park();
        self.lock().set_own_deadline(None);
        true
    }

    fn forget(&self, thread: &Thread) {
        (self.lock().background).retain(|other| other.thread.id() != thread.id());
        self.changed.notify_all();
    }
}

impl TestClock for ManualClock {
    fn now(&self) -> Instant {
        self.origin.0 + self.lock().elapsed
    }

    fn sleep(&self, time: Duration) {
        let end = self.lock().elapsed + time;
        while self.lock().elapsed < end {
            if !self.park_until(end) {
                self.advance_to(end);
            }
        }
    }

    fn park_timeout(&self, time: Duration) {
        let end = self.lock().elapsed + time;
        self.park_until(end);
    }

    /// Returns when the thread first waits, so that all it does before then is in the past.
    fn spawn(
        &'static self,
        thread: thread::Builder,
        work: Box<dyn FnOnce() + Send>,
    ) -> io::Result<JoinHandle<()>> {
        /// Also on a panic.
        struct ForgetOnExit(&'static ManualClock);
        impl Drop for ForgetOnExit {
            fn drop(&mut self) {
                self.0.forget(&thread::current());
            }
        }
        // Held, so that the thread is listed before it can ask for the time.
        let mut state = self.lock();
        let handle = thread.spawn(move || {
            let _guard = ForgetOnExit(self);
            work();
        })?;
        state.background.push(Background {
            thread: handle.thread().clone(),
            deadline: None,
        });
        drop(self.when_all_are_parked(state));
        Ok(handle)
    }

    /// Returns when the thread waits again, so that what it does is done at this instant.
    fn unpark(&self, thread: &Thread) {
        let is_it = |other: &Background| other.thread.id() == thread.id();
        let when_parked = |state| {
            let works = |state: &mut State| {
                (state.background.iter()).any(|other| is_it(other) && other.deadline.is_none())
            };
            (self.changed.wait_while(state, works)).unwrap_or_else(PoisonError::into_inner)
        };
        let mut state = when_parked(self.lock());
        if let Some(woken) = state.background.iter_mut().find(|other| is_it(other)) {
            woken.deadline = None;
        }
        thread.unpark();
        drop(when_parked(state));
    }

    /// From here on the thread's sleeps move the clock, as those of a test do.
    fn unpark_to_end(&self, thread: &Thread) {
        self.forget(thread);
        thread.unpark();
    }
}
