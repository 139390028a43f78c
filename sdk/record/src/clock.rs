//! The host clock that every part of a live run reads and sleeps on.
//!
//! A test process may install its own clock. Timeouts that guard against a hang do not use this
//! module, because they must expire even when a test clock stands still.

use std::io;
use std::sync::OnceLock;
use std::thread::{self, JoinHandle, Thread};
use std::time::Duration;

pub use quanta::Instant;

static INSTALLED: OnceLock<&dyn TestClock> = OnceLock::new();

/// A test's replacement for the functions of the same names in this module.
#[doc(hidden)]
pub trait TestClock: Sync {
    fn now(&self) -> Instant;
    fn sleep(&self, time: Duration);
    fn park_timeout(&self, time: Duration);
    fn spawn(
        &'static self,
        thread: thread::Builder,
        work: Box<dyn FnOnce() + Send>,
    ) -> io::Result<JoinHandle<()>>;
    fn unpark(&self, thread: &Thread) {
        thread.unpark();
    }
    fn unpark_to_end(&self, thread: &Thread);
}

/// Replaces the clock for the rest of the process. Returns `false` if it was replaced before.
#[doc(hidden)]
#[must_use]
pub fn install(clock: &'static dyn TestClock) -> bool {
    INSTALLED.set(clock).is_ok()
}

/// The time now.
#[inline]
pub fn now() -> Instant {
    match INSTALLED.get() {
        None => Instant::now(),
        Some(clock) => clock.now(),
    }
}

/// The time since `start`. [`Instant::elapsed`] would bypass a test clock.
#[inline]
pub fn since(start: Instant) -> Duration {
    now().saturating_duration_since(start)
}

/// Like [`thread::sleep`].
pub fn sleep(time: Duration) {
    match INSTALLED.get() {
        None => thread::sleep(time),
        Some(clock) => clock.sleep(time),
    }
}

/// Like [`thread::park_timeout`], for a thread started by [`spawn`]. It may return early.
pub fn park_timeout(time: Duration) {
    match INSTALLED.get() {
        None => thread::park_timeout(time),
        Some(clock) => clock.park_timeout(time),
    }
}

/// Starts a background thread that wakes by this clock.
pub fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> io::Result<JoinHandle<()>> {
    spawn_boxed(name, Box::new(work))
}

/// Not generic, so that the standard library's thread code is compiled only once.
fn spawn_boxed(name: &str, work: Box<dyn FnOnce() + Send>) -> io::Result<JoinHandle<()>> {
    let thread = thread::Builder::new().name(name.into());
    match INSTALLED.get() {
        None => thread.spawn(work),
        Some(clock) => clock.spawn(thread, work),
    }
}

/// Wakes a thread from [`spawn`]. A test clock does not advance until that thread has parked again.
pub fn unpark(thread: &Thread) {
    match INSTALLED.get() {
        None => thread.unpark(),
        Some(clock) => clock.unpark(thread),
    }
}

/// Wakes a thread from [`spawn`] that has been told to exit. The caller may then block on joining
/// it, so a test clock must let the thread's remaining sleeps finish without being advanced.
pub fn unpark_to_end(thread: &Thread) {
    match INSTALLED.get() {
        None => thread.unpark(),
        Some(clock) => clock.unpark_to_end(thread),
    }
}
