//! Converts counters and histograms to deltas, for backends that do not accept running totals.

use std::sync::Arc;

use jiff::Timestamp;
use opentelemetry::KeyValue;
use rustc_hash::FxHashMap;

use super::store::{Point, Snapshot, Value};

/// The totals that the backend has received. Deltas are taken from these, so the increase in a lost
/// request is sent with the next one.
pub(crate) struct DeliveredTotals {
    pub(crate) time: Timestamp,
    totals: FxHashMap<(&'static str, Arc<[KeyValue]>), Value>,
}

impl DeliveredTotals {
    pub(crate) fn new(time: Timestamp) -> Self {
        let totals = FxHashMap::default();
        Self { time, totals }
    }

    pub(crate) fn update(&mut self, snapshot: &Snapshot) {
        let totals = snapshot
            .points
            .iter()
            .filter(|point| point.instrument.kind.is_cumulative());
        (self.totals).extend(totals.map(|point| (key(point), point.value.clone())));
        self.time = snapshot.time;
    }

    pub(crate) fn subtracted_from(&self, snapshot: &Snapshot) -> Snapshot {
        let mut points = snapshot.points.clone();
        for point in &mut points {
            match (self.totals.get(&key(point)), &mut point.value) {
                (Some(Value::Number(old)), Value::Number(total)) => *total -= old,
                (
                    Some(Value::Histogram {
                        counts: old_counts,
                        sum: old_sum,
                    }),
                    Value::Histogram { counts, sum },
                ) => {
                    for (count, old) in counts.iter_mut().zip(old_counts) {
                        *count -= old;
                    }
                    *sum -= old_sum;
                }
                _ => {}
            }
        }
        Snapshot {
            points,
            ..*snapshot
        }
    }
}

fn key(point: &Point) -> (&'static str, Arc<[KeyValue]>) {
    (point.instrument.name, point.attributes.clone())
}
