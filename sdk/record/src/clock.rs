//! The host's clock, as every part of a live run reads it.

pub use quanta::Instant;

/// The time now.
#[inline]
pub fn now() -> Instant {
    Instant::now()
}
