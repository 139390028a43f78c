//! The SDK as a program uses it. Tests hold times only to bounds that no scheduling can break: a
//! sleep takes at least its time, and nothing takes longer than a stopwatch around it.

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
mod findings;
mod gradients;
#[cfg(feature = "hub")]
mod hub;
mod inference;
mod long_runs;
mod loops;
mod nvml;
mod paths;
mod perfetto;
mod phases;
mod predict;
mod recompute;
#[path = "../released/0.1/program.rs"]
mod released_0_1;
mod spans;
mod stock;
mod support;
