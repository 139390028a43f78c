//! Predicts the time of a step and of a run: from a description of the model, or from stored
//! runs. It also plans memory and ranks machines. A training program does not compile it.
//!
//! This crate is internal to `candle-meter`: its API may change in any release. The format of a
//! saved [`Predictor`] may not.

#![forbid(unsafe_code)]
#![cfg_attr(
    not(test),
    warn(clippy::unwrap_used, clippy::expect_used, clippy::panic)
)]

mod answer;
mod choose;
mod fit;
mod lower;
mod network;
mod operator;
mod plan;
mod predictor;
mod prior;
mod table;
mod timer;

pub use answer::{LayerPrediction, Memory, Prediction, PredictionRequest};
pub use choose::{Candidate, Goal, Knowledge, LeftOut, Ranking, Search};
pub use lower::{Counts, count};
pub use network::{Framework, Network, Optimizer, Pass, Transformer, Workload};
pub use operator::{Family, Operator};
pub use plan::{ForRun, Plan, Point, Problem, Status};
pub use predictor::Predictor;
pub use prior::Prior;
pub use table::{Case, Subject, Table, Timing, write_timings};
pub use timer::Timers;
