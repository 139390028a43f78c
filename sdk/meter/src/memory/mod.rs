//! Memory: how much is in use ([`gauge`]), and what a backward pass's share of it is made of
//! ([`account`]). Capture uses this for the report, and recomputation to keep under a cap.

mod account;
pub(crate) mod gauge;
mod profiler;

pub(crate) use account::{Baseline, BlockCall, InnerGraph, MemorySnapshot, block_footprint};
pub(crate) use profiler::MemoryProfiler;
