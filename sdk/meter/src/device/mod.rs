//! A GPU's own clock: events that are stamped when the device reaches them.

#[cfg(not(feature = "cuda"))]
mod absent;
#[cfg(feature = "cuda")]
mod cuda;

#[cfg(not(feature = "cuda"))]
pub(crate) use absent::{DeviceClock, Event, forget_pool_peaks, pool_bytes};
#[cfg(feature = "cuda")]
pub(crate) use cuda::{DeviceClock, Event, forget_pool_peaks, pool_bytes};

/// Why the device could not be timed, in words for the user.
pub(crate) type Fault = String;
