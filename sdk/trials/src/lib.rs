//! Runs an instrumented command many times, and analyses the results. A *trial* is one such run, in
//! a fresh process that a [`Runner`] starts.
//!
//! - [`gate`] compares two versions of a program, to catch regressions in CI.
//! - [`sweep`] compares many settings of one program, to find the one that uses the least energy.
//! - [`tune`] finds the environment variables with which one program is fastest.
//!
//! This crate is internal to `candle-meter`: its API may change in any release. The file formats
//! of a baseline and of a sweep's folder are stable.

#![forbid(unsafe_code)]
#![cfg_attr(
    not(test),
    warn(clippy::unwrap_used, clippy::expect_used, clippy::panic)
)]

mod error;
pub mod gate;
mod output_log;
mod process_group;
mod runner;
mod statistics;
pub mod sweep;
mod text_file;
mod trial;
pub mod tune;

pub use error::Error;
pub use runner::Runner;
pub use trial::Trial;
