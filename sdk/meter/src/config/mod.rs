//! The meter's settings: their defaults, and the environment variables that override the builder.

mod codecarbon;
mod cost;
mod detail;
mod energy;
mod export;
mod hydra;
mod job;
mod memory_policy;
mod parse;
mod settings;
mod torchrun;

pub use detail::Detail;
pub(crate) use energy::{EXPECTED_IDLE_TIME, check_idle_time};
pub(crate) use export::ExportSettings;
pub use memory_policy::MemoryPolicy;
pub(crate) use parse::{EXPECTED_COUNT, EXPECTED_DETAIL, parse_codes};
pub(crate) use settings::Settings;
