//! A CUDA driver that computes nothing and keeps exact time. Put it in `LD_PRELOAD`.
//!
//! Each launch takes a known time on a virtual stream, an event completes when the stream gets to
//! it, and every call that waits is counted. Calls that are not defined here reach the toolkit's stub
//! library, which fails them. The rules are NVIDIA's, each with its source. The durations are made up.

mod api;
mod cards;
mod control;
mod device;
mod memory;
