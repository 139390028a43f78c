//! The records of a run, the sink that consumes them, and the run file that stores them.
//!
//! This crate is internal to `candle-meter`: its API may change in any release. The run file's
//! format may not.

mod folder;
mod layer;
mod number;
mod reader;
mod record;
mod run;
mod step;
mod units;
mod writer;

pub use folder::{FILE_NAME, find_run_file, run_folder_name};
pub use layer::{Call, Graph, Layer, LayerCost, LayerId, RESERVED_KIND, Times, UNOWNED_PATH};
pub use number::Number;
pub use reader::{ReadError, RunReader};
pub use record::{Dropped, End, Finding, LooseLayers, Phase, Record, Sink};
pub use run::{Build, Clock, FORMAT_VERSION, Host, Run};
pub use step::{Basis, DEFAULT_PHASE, Parts, Step, Values};
pub use units::Nanos;
pub use writer::RunWriter;
