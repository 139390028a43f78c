//! Other tools' files.
//!
//! This crate is internal to `candle-meter`: its API may change in any release.

#![forbid(unsafe_code)]

mod error;
pub mod optimum;
pub mod perfetto;
pub mod tables;
pub mod vertex;

pub use error::WriteError;
