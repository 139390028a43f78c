//! Writes the memory through the step with the highest peak: a counter, and a slice for each layer.

use std::io;

use candle_meter_analysis::cell;
use candle_meter_record::{Interval, MemoryPoint};
use candle_meter_report::StoredRank;
use serde_json::json;

use super::tracks::{Process, Track};

const MIB: f64 = (1_u64 << 20) as f64;

pub(super) fn write(process: &mut Process<'_, '_>, rank: &StoredRank) -> io::Result<()> {
    let Some(curve) = rank
        .memory
        .as_ref()
        .and_then(|memory| memory.curve.as_deref())
    else {
        return Ok(());
    };
    let (name, peak) = (format!("allocated in step {}", curve.step), curve.peak());
    let mut start_ns = curve.start_ns;
    for points in curve.points.chunk_by(|a, b| (a.1, a.2) == (b.1, b.2)) {
        let (MemoryPoint(_, part, ..), first_ns) = (points[0], start_ns);
        for &MemoryPoint(end_ns, .., bytes) in points {
            process.counter(&name, "MiB", start_ns, Some(bytes as f64 / MIB))?;
            start_ns = start_ns.max(curve.start_ns + end_ns);
        }
        let highest = points.iter().map(|&MemoryPoint(.., bytes)| bytes).max();
        let mut arguments = json!({"pass": part, "allocated_bytes": highest});
        if peak.is_some_and(|peak| points.contains(&peak)) {
            arguments["peak_operator"] = json!(curve.peak_operator);
            for (place, held) in (1..).zip(&curve.largest) {
                let (size, layer) = (cell::bytes(Some(held.bytes)), rank.path_of(held.layer));
                arguments[format!("largest.{place:02}")] = format!(
                    "{size}: {} × {} {} in {layer}",
                    held.count, held.op, held.shape
                )
                .into();
            }
        }
        let time = Interval {
            start_ns: first_ns,
            end_ns: start_ns,
        };
        let thread = process.reserve_thread(Track::Memory, time)?;
        let title = rank.path_at(points[0]);
        process.slice(thread, &title, "memory", time, arguments)?;
    }
    // A counter keeps showing its last value, and nothing is known after this step.
    process.counter(&name, "MiB", start_ns, Some(0.0))
}
