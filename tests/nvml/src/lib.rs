//! A simulated NVML library, and the handle through which a test sets its scene and reads the truth.
//!
//! Loaded as it is, it has two GPUs at a steady load, listed in the opposite order to the simulated
//! CUDA driver's. Its return codes and structures are those of `nvml.h`.

mod api;
mod clock;
mod gpu;
mod settings;
mod simulator;

pub use clock::{now, set_clock};
pub use gpu::{Gpu, Sensor, Status, uuid};
pub use settings::{DEMAND, SETTINGS, Settings, TWO_CARDS, UNPRIVILEGED};
pub use simulator::Simulator;
