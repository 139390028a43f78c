//! Predicts the time of a step and of a run: from a description of the model, from stored runs, or
//! live, from the records of the run itself. It also plans memory, and knows what machines cost.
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
mod error;
mod file;
mod fit;
mod gpu;
mod lower;
mod names;
mod network;
mod online;
mod operator;
mod plan;
mod predictor;
mod price;
mod prior;
mod table;
mod timer;

pub use answer::{LayerPrediction, Memory, Prediction, Question};
pub use choose::{Candidate, Goal, Knowledge, LeftOut, Ranking, Search};
pub use error::Error;
pub use gpu::{CPU, Device, Gpus};
pub use lower::{Counts, count};
pub use network::{Framework, Network, Optimizer, Pass, Transformer, Workload};
pub use online::{Forecaster, News, Profile};
pub use operator::{Dtype, Family, Operator};
pub use plan::{Cap, Choice, ForRun, Front, Plan, Point, Problem, Status};
pub use predictor::Predictor;
pub use price::{A_PRICE, Prices, Quote, Replies, Shape, Terms, Usage, Whole, dollars};
pub use prior::Prior;
pub use table::{Case, Subject, Table, Timing, write_timings};
pub use timer::Timers;
