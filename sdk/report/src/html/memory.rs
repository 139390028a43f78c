//! The memory through one step, as the page's chart takes it.

use candle_meter_record::{MemoryPoint, Part};
use serde::Serialize;

use crate::stored_rank::StoredRank;

#[derive(Serialize)]
pub(super) struct MemoryThroughStep {
    step: u64,
    points: Vec<Point>,
}

#[derive(Serialize)]
struct Point {
    ms: f64,
    pass: Part,
    path: String,
    bytes: u64,
}

impl MemoryThroughStep {
    pub(super) fn of(rank: &StoredRank) -> Option<Self> {
        let curve = rank.memory.as_ref()?.curve.as_deref()?;
        let point = |&point @ MemoryPoint(time, pass, _, bytes): &MemoryPoint| Point {
            ms: time.as_millis(),
            pass,
            path: rank.path_at(point),
            bytes,
        };
        Some(Self {
            step: curve.step,
            points: curve.points.iter().map(point).collect(),
        })
    }
}
