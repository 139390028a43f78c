//! Runs an instrumented command many times, and judges the results.
//!
//! This crate is internal to `candle-meter`: its API may change in any release. The format of a
//! baseline and of a sweep's folder may not.

#![forbid(unsafe_code)]
#![cfg_attr(
    not(test),
    warn(clippy::unwrap_used, clippy::expect_used, clippy::panic)
)]

mod error;
mod file;
pub mod gate;
mod log;
mod process_group;
mod runner;
pub mod sweep;
mod trial;

pub use error::Error;
pub use runner::Runner;
pub use trial::Trial;
