//! Reads a machine's power sensors, and finds the carbon intensity of a place.
//!
//! This crate is internal to `candle-meter`: its API may change in any release.

#![deny(unsafe_code)]
#![cfg_attr(
    not(test),
    warn(clippy::unwrap_used, clippy::expect_used, clippy::panic)
)]

mod carbon;
#[cfg(feature = "nvml")]
mod control;
mod notice;
#[cfg(feature = "nvml")]
mod raw_nvml;
mod sampler;
mod sensors;

pub use carbon::{GridChoice, GridError, Setting, is_region};
#[cfg(feature = "nvml")]
pub use control::{Card, ControlError, Driver};
pub use notice::Notice;
pub use sampler::{Event, Sampler};
pub use sensors::{GpuChoice, SensorChoice};
