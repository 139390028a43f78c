//! Memory: how much is in use, what a pass's share of it is made of, and what is left behind when it
//! runs out. Capture uses this for the report, and recomputation to keep under a cap.

mod abort;
mod account;
mod crash_file;
mod flatten;
pub(crate) mod gauge;
pub(crate) mod heap;
mod profiler;
mod running;
mod sampler;
mod watch;

pub(crate) use account::{BlockCall, Blocks, HeldOutside, MemorySnapshot, OptimizerMemory};
pub(crate) use flatten::BlockGraph;
pub(crate) use profiler::MemoryProfiler;
pub(crate) use running::{RunningWork, short_type_name};
pub(crate) use sampler::MemorySampler;
pub(crate) use watch::MemoryWatch;
