//! The SDK as a program uses it. Tests of times run on a manual clock, which only their naps move.

mod accumulation;
mod advice;
mod attribute;
mod attribution;
mod bert;
mod caps;
mod cost;
mod cuts;
mod energy;
#[cfg(feature = "otlp")]
mod export;
mod faults;
mod fetches;
mod findings;
mod gate;
mod gradients;
mod h100;
mod health;
#[cfg(feature = "hub")]
mod hub;
mod inference;
mod inferred;
mod instances;
mod long_runs;
mod loops;
mod memory;
mod nvml;
mod operator_flops;
mod operator_table;
mod operators;
mod paths;
mod perfetto;
mod phases;
mod predict;
mod predict_graphs;
#[cfg(target_os = "linux")]
mod processes;
mod recompute;
mod recompute_state;
#[path = "../released/0.1/program.rs"]
mod released_0_1;
mod rhythm;
mod sharing;
mod sink;
mod spans;
mod stock;
mod support;
mod unchanged;
