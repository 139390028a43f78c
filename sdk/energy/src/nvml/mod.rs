//! Access to NVML, the management library of NVIDIA's driver. The GPU sensor reads through it, and
//! sweeps use it to change power limits and clocks.

mod control;
mod error;
mod library;
pub(crate) mod raw;

pub use self::control::{Driver, GpuControl};
pub use self::error::ControlError;
pub(crate) use self::library::Library;
