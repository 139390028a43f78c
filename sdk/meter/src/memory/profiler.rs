//! Decides which backward passes get an account: the first, and any that holds more.

use std::time::Duration;

use candle_meter_record::clock::{self, Instant};

use super::watch::MemoryWatch;
use crate::graph::{Role, SnapshotView};

/// A pass must exceed the last by this share of it, so that a growing run has only so many.
const MIN_RISE: f64 = 0.02;
/// The meter's own memory varies by about this much.
const MIN_RISE_BYTES: u64 = 256 << 10;
/// Reading the heap walks its lists of free chunks. Passes with no larger graph may spend this long
/// on that, plus this share of the run.
const FREE_READING: Duration = Duration::from_millis(20);
const READING_SHARE: f64 = 0.0001;

pub(crate) struct MemoryProfiler {
    /// The most of any pass with an account: the size of the graph, and all that was allocated.
    graph_bytes: Option<u64>,
    allocated_bytes: u64,
    started: Instant,
    reading_time: Duration,
}

/// A pass that should get an account.
pub(crate) struct NewPeak {
    pub(crate) allocated_bytes: Option<u64>,
}

impl MemoryProfiler {
    pub(crate) fn new() -> Self {
        Self {
            graph_bytes: None,
            allocated_bytes: 0,
            started: clock::now(),
            reading_time: Duration::ZERO,
        }
    }

    /// For a pass that is about to run. Later passes are compared with any that it returns.
    pub(crate) fn new_peak(
        &mut self,
        graph: SnapshotView<'_>,
        watch: &MemoryWatch,
    ) -> Option<NewPeak> {
        let exceeds = |bytes: u64, most: u64| bytes as f64 > (1.0 + MIN_RISE) * most as f64;
        let results = graph.with_role(Role::Differentiated);
        let graph_bytes = results.map(|node| node.bytes).sum();
        let is_larger = self
            .graph_bytes
            .is_none_or(|most| exceeds(graph_bytes, most));
        let start = clock::now();
        let budget = FREE_READING + (start - self.started).mul_f64(READING_SHARE);
        if !is_larger && self.reading_time > budget {
            return None;
        }
        let allocated_bytes = watch.read();
        self.reading_time += clock::since(start);
        let bytes = allocated_bytes.unwrap_or(0);
        (is_larger || exceeds(bytes, self.allocated_bytes + MIN_RISE_BYTES)).then(|| {
            self.graph_bytes = self.graph_bytes.max(Some(graph_bytes));
            self.allocated_bytes = self.allocated_bytes.max(bytes);
            NewPeak { allocated_bytes }
        })
    }
}
