//! Reads a machine's power sensors on a background thread ([`Sampler`]), and finds the carbon
//! intensity of a place ([`GridChoice`]). To add a sensor, see the `sensors` module.
//!
//! This crate is internal to `candle-meter`: its API may change in any release.

#![deny(unsafe_code)]
#![cfg_attr(
    not(test),
    warn(clippy::unwrap_used, clippy::expect_used, clippy::panic)
)]

mod carbon;
#[cfg(feature = "nvml")]
mod nvml;
mod sampler;
mod sensors;
mod warning;

pub use carbon::{GridChoice, GridError, Setting, is_region};
#[cfg(feature = "nvml")]
pub use nvml::{ControlError, Driver, GpuControl};
pub use sampler::{Sampler, SamplerEvent};
pub use sensors::{GpuChoice, SensorChoice};
pub use warning::SensorWarning;
