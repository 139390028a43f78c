//! codecarbon's settings and its `emissions.csv`, as of its version 3.3.
//!
//! This crate is internal to `candle-meter`: its API may change in any release.

#![forbid(unsafe_code)]

mod config;
mod file;
mod row;

pub use config::{Config, Value};
pub use file::{AppendError, append, is_emissions_file, table};
pub use row::Row;
