//! What the meter reads from a CUDA device: a clock made of events, which are timestamped when the
//! device reaches them, its memory pool, and a few values.

#[cfg(not(feature = "cuda"))]
mod absent;
#[cfg(feature = "cuda")]
mod cuda;
#[cfg(feature = "cuda")]
mod memory_pool;
mod readback;

use candle_core::DeviceLocation;

#[cfg(not(feature = "cuda"))]
pub(crate) use absent::{DeviceClock, Event, PoolRetention, pool_bytes, reset_pool_peaks};
#[cfg(feature = "cuda")]
pub(crate) use cuda::{DeviceClock, Event};
#[cfg(feature = "cuda")]
pub(crate) use memory_pool::{PoolRetention, pool_bytes, reset_pool_peaks};
pub(crate) use readback::Readback;

/// Why the device could not be timed, in words for the user.
pub(crate) type Fault = String;

/// A device's name in run files and messages, such as `cuda:0`.
pub(crate) fn device_label(device: DeviceLocation) -> String {
    match device {
        DeviceLocation::Cpu => "cpu".to_owned(),
        DeviceLocation::Cuda { gpu_id } => format!("cuda:{gpu_id}"),
        DeviceLocation::Metal { gpu_id } => format!("metal:{gpu_id}"),
    }
}
