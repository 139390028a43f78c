//! The records of a run, the sink that consumes them, and the run file that stores them.
//!
//! This crate is internal to `candle-meter`: its API may change in any release. The run file's
//! format may not.

mod backlog;
pub mod clock;
mod destination;
pub mod files;
mod finding;
mod finding_code;
mod folder;
mod forecast;
mod grid;
mod host;
mod inference;
mod layer;
mod line;
mod memory;
mod number;
mod power;
mod reader;
mod record;
mod run;
mod secrets;
mod step;
mod sums;
mod tariff;
mod thinning;
mod timeline;
mod totals;
mod units;
mod writer;

pub use finding::{Finding, Gradients};
pub use finding_code::FindingCode;
pub use folder::{Restart, file_name, find_run_files, join_run_folder, run_folder_name};
pub use forecast::{Estimate, Forecast, Score};
pub use grid::{Grid, Hourly, Intensity, Place};
pub use host::Host;
pub use inference::{
    DECODE_PHASE, FORWARD_PHASE, Inference, MemoryPeaks, PREFILL_PHASE, WAIT_PHASE,
};
pub use layer::{Call, Graph, Layer, LayerCost, LayerId, RESERVED_KIND, Times, UNOWNED_PATH};
pub use memory::{Footprint, Level, Memory, Peak, Stage};
pub use number::Number;
pub use power::{GpuState, Hardware, Reading, Scope, Sensor, Window};
pub use reader::{ReadError, RunReader};
pub use record::{Dropped, End, OutOfStepCalls, Phase, Record, Reference, Sink};
pub use run::{Build, Clock, FORMAT_VERSION, GpuSpecs, Job, Run};
pub use secrets::{Secrets, is_secret};
pub use step::{Basis, DEFAULT_PHASE, Parts, Step, Values};
pub use sums::{AggregatedDetail, DetailSums, LateForward, StepGroup};
pub use tariff::{PriceOrigin, Tariff};
pub use timeline::{Part, Segment};
pub use units::{Interval, JOULES_PER_KWH, Nanos};
pub use writer::RunWriter;
