//! Other tools' file formats, for the program's `export` and `cost` commands. It writes runs as
//! Perfetto traces, CSV tables and optimum-benchmark results, and prices Vertex AI's jobs.
//!
//! This crate is internal to `candle-meter`: its API may change in any release.

#![forbid(unsafe_code)]

mod error;
pub mod optimum;
pub mod perfetto;
pub mod tables;
pub mod vertex;

pub use error::WriteError;
