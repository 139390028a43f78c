//! Counters and histograms as what is new, for stores that take no running totals.

use std::sync::Arc;

use jiff::Timestamp;
use opentelemetry::KeyValue;
use rustc_hash::FxHashMap;

use super::{Kind, Point, Snapshot, Value};

/// The totals that a store has, so that what a lost request had goes with the next.
pub(crate) struct Delivered {
    pub(crate) time: Timestamp,
    totals: FxHashMap<(&'static str, Arc<[KeyValue]>), Value>,
}

impl Delivered {
    pub(crate) fn nothing(time: Timestamp) -> Self {
        let totals = FxHashMap::default();
        Self { time, totals }
    }

    pub(crate) fn note(&mut self, snapshot: &Snapshot) {
        let totals = snapshot.points.iter().filter(|point| is_a_total(point));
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
                    counts
                        .iter_mut()
                        .zip(old_counts)
                        .for_each(|(count, old)| *count -= old);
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

fn is_a_total(point: &Point) -> bool {
    matches!(point.instrument.kind, Kind::Counter | Kind::Histogram)
}

fn key(point: &Point) -> (&'static str, Arc<[KeyValue]>) {
    (point.instrument.name, point.attributes.clone())
}
