//! The host's clock, as every part of a live run reads it and waits for it.
//!
//! A test process may put its own in its place. Time-outs that guard against a hang do not come
//! through here, as they must expire even when such a clock stands still.

use std::io;
use std::sync::OnceLock;
use std::thread::{self, JoinHandle, Thread};
use std::time::Duration;

pub use quanta::Instant;

static INSTALLED: OnceLock<&dyn TestClock> = OnceLock::new();

/// Stands in for the functions of this module that have the same names.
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

/// The time that has passed since `start`. [`Instant::elapsed`] would not ask an installed clock.
#[inline]
pub fn since(start: Instant) -> Duration {
    now().saturating_duration_since(start)
}

/// As [`thread::sleep`].
pub fn sleep(time: Duration) {
    match INSTALLED.get() {
        None => thread::sleep(time),
        Some(clock) => clock.sleep(time),
    }
}

/// As [`thread::park_timeout`], for a thread from [`spawn`]. It may return early.
pub fn park_timeout(time: Duration) {
    match INSTALLED.get() {
        None => thread::park_timeout(time),
        Some(clock) => clock.park_timeout(time),
    }
}

/// Starts a background thread that wakes by this clock.
pub fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> io::Result<JoinHandle<()>> {
    let thread = thread::Builder::new().name(name.into());
    match INSTALLED.get() {
        None => thread.spawn(work),
        Some(clock) => clock.spawn(thread, Box::new(work)),
    }
}

/// Wakes a thread from [`spawn`] that has been told to end. Its caller may now block until it has,
/// so an installed clock must let the thread's last sleeps pass by themselves.
pub fn unpark_to_end(thread: &Thread) {
    match INSTALLED.get() {
        None => thread.unpark(),
        Some(clock) => clock.unpark_to_end(thread),
    }
}
