//! Predicts the time of a step and of a run: from a description of the model, or from stored
//! runs. It also plans memory and ranks machines. A training program does not compile it.
//!
//! A described model goes through these modules in order:
//!
//! 1. `network` parses it into a list of layers.
//! 2. `lower` builds candle's graph of those layers, or lists the `operator`s that PyTorch would run.
//! 3. `time_model` gives each kernel a time, from the built-in `prior` and from a `fit` to the
//!    user's own timings and runs, which the `predictor` holds.
//! 4. `answer` adds the times up to a [`Prediction`].
//!
//! A stored run has its graph already. `answer` resizes that, and carries its measured times over.
//!
//! `choose` repeats that for every machine with a price. `plan` picks the layers to recompute.
//!
//! This crate is internal to `candle-meter`: its API may change in any release. The format of a
//! saved [`Predictor`] may not.

#![forbid(unsafe_code)]
#![cfg_attr(
    not(test),
    warn(clippy::unwrap_used, clippy::expect_used, clippy::panic)
)]

mod answer;
mod case;
mod choose;
mod fit;
mod lower;
mod network;
mod operator;
mod plan;
mod predictor;
mod prior;
mod table;
mod time_model;

pub use answer::{LayerPrediction, Memory, Prediction, PredictionRequest};
pub use case::{Case, Subject, Timing};
pub use choose::{Candidate, Goal, LeftOut, Ranking, Search, TimeBasis};
pub use lower::{Counts, count};
pub use network::{Framework, Network, Optimizer, Pass, Transformer, Workload};
pub use operator::{Family, Operator};
pub use plan::{CurvePoint, Plan, Problem, RunPlan, Status};
pub use predictor::Predictor;
pub use prior::Prior;
pub use table::{Table, write_timings};
pub use time_model::TimeModels;
