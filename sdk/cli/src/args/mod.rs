//! The flags and value parsers that several commands share.

pub(crate) mod parse;
pub(crate) mod runs;
pub(crate) mod timings;
pub(crate) mod workload;
