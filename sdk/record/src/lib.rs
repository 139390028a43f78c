//! The records of a run, the [`RecordSink`] trait that consumes them, and the run file that stores them.
//!
//! # From the meter to the run file
//!
//! 1. The meter's worker thread turns what the training thread and the sensors measured into
//!    [`Record`]s, and passes each to its sinks. One of those is the [`RunWriter`] (`writer`).
//! 2. The writer downsamples a long run (`downsample`): it aggregates layer detail, merges sensor
//!    windows and skips most forecasts. The totals of every step are kept.
//! 3. What remains is serialized into a buffer, one JSON line for each record (`writer/buffer.rs`).
//! 4. [`RunWriter::flush`] appends the buffer to `rank-N.jsonl` in the run's folder.
//!
//! [`RunReader`] goes the other way. It replays a file into any sink, so the same analysis code
//! serves a live run and a stored one.
//!
//! This crate is internal to `candle-meter`: its API may change in any release. The run file's
//! format may not.

mod aggregate;
mod basis;
pub mod clock;
mod compact_step;
mod downsample;
pub mod files;
mod finding;
mod finding_code;
mod folder;
mod forecast;
mod graph;
mod grid;
mod health;
mod host;
mod inference;
mod layer;
mod memory;
mod number;
mod operators;
mod power;
mod reader;
mod record;
mod run;
mod runtime;
mod secrets;
pub mod sort;
mod step;
mod tariff;
mod timeline;
mod units;
mod writer;

pub use aggregate::{AggregatedDetail, DetailSums, EvalForward};
pub use basis::Basis;
pub use finding::{Finding, Gradients};
pub use finding_code::FindingCode;
pub use folder::{Restart, file_name, find_run_files, find_runs, join_run_folder, run_folder_name};
pub use forecast::{Estimate, Forecast, Score};
pub use graph::{
    Backend, Convolution, Dimensions, Function, Graph, Kernel, KernelKind, Layout, Node, NodeWork,
    Operator, Reduction, Retained, SecondShape, Stride, Work, contiguous_strides,
};
pub use grid::{Grid, Hourly, Intensity, Place};
pub use health::{Checks, Health, LayerHealth};
pub use host::{Host, POOL_THREADS, RAYON_THREADS};
pub use inference::{
    DECODE_PHASE, FORWARD_PHASE, Inference, MemoryPeaks, PREFILL_PHASE, WAIT_PHASE,
};
pub use layer::{Call, CallGraph, Layer, LayerCost, LayerId, RESERVED_KIND, Times, UNOWNED_PATH};
pub use memory::{
    DtypeChange, Footprint, HeldTensor, KillCount, Memory, MemoryCurve, MemoryLevel, MemoryPoint,
    MemoryResizer, NodeLevel, OutOfMemory, Pass, Peak, PhasePeak, Shortage, Stage, VariableSizes,
};
pub use number::Number;
pub use operators::{
    DeviceLimits, OperatorCost, OperatorName, OperatorSpan, OperatorSums, StepOperators, UNTRACKED,
};
pub use power::{GpuState, Hardware, Reading, Scope, Sensor, Window};
pub use reader::{ReadError, RunReader};
pub use record::{Dropped, End, OutOfStepCalls, Phase, Record, RecordSink, Reference};
pub use run::{Build, Clock, FORMAT_VERSION, GpuSpecs, Job, Run, StoredJob};
pub use runtime::{
    CpuCosts, MIN_PARALLEL_ELEMENTS, MIN_PARALLEL_PRODUCT, ParallelCosts, Runtime, ThreadTotals,
    ThreadUsage,
};
pub use secrets::{Secrets, is_secret};
pub use step::{
    DEFAULT_PHASE, LEARNING_RATE, LOSS, Parts, Step, StepGroup, Values, is_learning_rate,
};
pub use tariff::{PriceOrigin, Tariff};
pub use timeline::{Part, Segment};
pub use units::{Interval, JOULES_PER_KWH, Nanos};
pub use writer::RunWriter;
