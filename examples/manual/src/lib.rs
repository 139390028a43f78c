//! The Rust snippets of `README.md` and `docs/`, each with the context that it needs to compile.
//!
//! `tests/snippets.rs` fails if a page has a snippet that is in none of this crate's sources. To add
//! or change a snippet, write it in the module that is named after its page, and copy it to the
//! page. Indentation and blank lines may differ. Use `#[rustfmt::skip]` to keep a page's own layout.

#![allow(
    dead_code,
    unused_variables,
    reason = "the snippets are compiled, but never called"
)]

mod cuda;
mod energy;
mod findings;
mod forecasts;
mod inference;
mod instrumenting;
mod long_runs;
mod memory;
mod quickstart;
mod readme;
mod sinks;
mod stubs;
mod symptoms;
