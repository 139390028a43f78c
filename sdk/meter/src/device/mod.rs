//! A CUDA device's own clock, of events that are stamped when the device reaches them, and its
//! memory pool.

#[cfg(not(feature = "cuda"))]
mod absent;
#[cfg(feature = "cuda")]
mod cuda;
#[cfg(feature = "cuda")]
mod memory_pool;

#[cfg(not(feature = "cuda"))]
pub(crate) use absent::{DeviceClock, Event, HeldPool, forget_pool_peaks, pool_bytes};
#[cfg(feature = "cuda")]
pub(crate) use cuda::{DeviceClock, Event};
#[cfg(feature = "cuda")]
pub(crate) use memory_pool::{HeldPool, forget_pool_peaks, pool_bytes};

/// Why the device could not be timed, in words for the user.
pub(crate) type Fault = String;
