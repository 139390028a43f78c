//! One module for each subcommand. Each has a struct of its flags, whose doc comments are the
//! `--help` text, and a `run` method that calls the library and prints the result.

pub(crate) mod choose;
pub(crate) mod completions;
pub(crate) mod cost;
pub(crate) mod doctor;
pub(crate) mod export;
pub(crate) mod gate;
pub(crate) mod plan;
pub(crate) mod predict;
pub(crate) mod report;
pub(crate) mod runs;
pub(crate) mod sweep;
pub(crate) mod tune;
pub(crate) mod watch;
