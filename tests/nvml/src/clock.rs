//! The time that the simulated cards keep.

use std::sync::OnceLock;
use std::time::Instant;

static CLOCK: OnceLock<fn() -> Instant> = OnceLock::new();

/// Has the cards that this program makes keep this time, and not the real one.
///
/// # Panics
///
/// If it was set before.
pub fn set_clock(now: fn() -> Instant) {
    assert!(CLOCK.set(now).is_ok(), "the clock is set already");
}

/// The cards' time now.
pub fn now() -> Instant {
    CLOCK.get().map_or_else(Instant::now, |now| now())
}
