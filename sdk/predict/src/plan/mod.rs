//! Plans which layers to recompute, so that a step fits a memory cap at the least extra cost.
//!
//! A stored `run` is planned with the same search that the meter uses. A `chain` or a `graph` from
//! a file becomes a [`Problem`], which the `solver` solves exactly.

mod chain;
mod graph;
mod pareto;
mod problem;
mod result;
mod run;
mod schedule;
mod slowdown;
mod solver;
mod text;
mod topological;

pub use self::problem::Problem;
pub use self::result::{CurvePoint, Plan, RunPlan, Status};

#[cfg(test)]
mod tests;
