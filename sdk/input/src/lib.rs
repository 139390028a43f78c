//! Reads what users give the meter and the program: text files, CSV sheets, names and environment
//! variables. Every other crate reports bad input through this crate's [`Error`].
//!
//! This crate is internal to `candle-meter`: its API may change in any release.

#![forbid(unsafe_code)]
#![cfg_attr(
    not(test),
    warn(clippy::unwrap_used, clippy::expect_used, clippy::panic)
)]

mod error;
mod gpu_name;
mod names;
mod sheet;
mod text;
mod variables;

pub use error::{Error, in_file};
pub use gpu_name::gpu_key;
pub use names::{find_variant, plain, unknown};
pub use sheet::{IsHeader, Row, Sheet};
pub use text::{CsvTable, csv_text, excerpt, find_header, printable, read_file, read_text};
pub use variables::{SettingError, Variables};
