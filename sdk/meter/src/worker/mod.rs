//! The meter's own thread. It waits for the device, turns traces into records, and sends those to
//! the run file, the summary, the export and the program's sinks.
//!
//! [`run_loop`] takes each trace from the queue. The [`assembler`] gets its durations from
//! [`timeline`] and its [`detail`], and hands the record to [`output`]. That detail is the marked
//! layers from [`instances`], the [`inferred`] ones, and the [`operators`].

mod assembler;
mod attribution;
mod call_graphs;
mod clock_alignment;
mod debug_build;
mod declarations;
mod detail;
mod export;
mod forecast;
mod gradient_cut;
mod graph_leak;
mod handle;
pub(crate) mod header;
mod health;
mod inferred;
mod instances;
mod memory;
mod model;
mod node_layers;
mod node_places;
mod node_slots;
mod operators;
mod output;
mod parameters;
mod paths;
mod peaks;
mod pending;
mod run_loop;
mod runtime;
mod siblings;
mod sinks;
mod slices;
mod step_counter;
mod step_graph;
mod timeline;
mod timelines;
mod used_variables;

pub(crate) use export::{Export, ExportOptions};
pub(crate) use forecast::LiveForecast;
pub(crate) use handle::Worker;
pub(crate) use output::{Destinations, Output};
pub(crate) use run_loop::Ending;
