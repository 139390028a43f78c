//! Holds the current value of every metric series, and forwards measurements to the program's own
//! provider if there is one.

use std::collections::BTreeMap;
use std::sync::Arc;

use jiff::Timestamp;
use opentelemetry::KeyValue;
use opentelemetry::metrics::Meter;
use rustc_hash::FxHashMap;

use super::instruments::{BUCKETS_S, Instrument, Kind};
use crate::queue::QueueItem;

#[derive(Clone)]
pub(crate) enum Value {
    Number(f64),
    Histogram { counts: Vec<u64>, sum: f64 },
}

#[derive(Clone)]
pub(crate) struct Point {
    pub(crate) instrument: &'static Instrument,
    pub(crate) attributes: Arc<[KeyValue]>,
    pub(crate) value: Value,
}

/// The value of every series at one time, grouped by instrument.
pub(crate) struct Snapshot {
    pub(crate) time: Timestamp,
    pub(crate) points: Vec<Point>,
}

impl QueueItem for Snapshot {
    fn size(&self) -> usize {
        self.points.len()
    }
}

/// Passes a measurement on to an instrument of the program's own provider.
type Forward = Box<dyn Fn(f64, &[KeyValue]) + Send>;

/// All the series of one instrument.
struct Family {
    /// Keyed by their attributes, without those that identify the run.
    series: FxHashMap<Box<[KeyValue]>, Point>,
    forward: Option<Forward>,
}

pub(super) struct Store {
    identity: [KeyValue; 2],
    provider: Option<Meter>,
    families: BTreeMap<&'static str, Family>,
}

impl Store {
    pub(super) fn new(identity: [KeyValue; 2], provider: Option<Meter>) -> Self {
        Self {
            identity,
            provider,
            families: BTreeMap::new(),
        }
    }

    /// Adds to a counter or a histogram, or sets a gauge or an up-down counter.
    pub(super) fn record(
        &mut self,
        instrument: &'static Instrument,
        attributes: &[KeyValue],
        amount: f64,
    ) {
        let family = self
            .families
            .entry(instrument.name)
            .or_insert_with(|| Family {
                series: FxHashMap::default(),
                forward: self
                    .provider
                    .as_ref()
                    .map(|meter| forward(meter, instrument)),
            });
        let point = match family.series.get_mut(attributes) {
            Some(point) => point,
            None => family.series.entry(attributes.into()).or_insert(Point {
                instrument,
                attributes: self.identity.iter().chain(attributes).cloned().collect(),
                value: match instrument.kind {
                    Kind::Histogram => Value::Histogram {
                        counts: vec![0; BUCKETS_S.len() + 1],
                        sum: 0.0,
                    },
                    _ => Value::Number(0.0),
                },
            }),
        };
        let mut forwarded = amount;
        match (&mut point.value, instrument.kind) {
            (Value::Histogram { counts, sum }, _) => {
                counts[BUCKETS_S.partition_point(|&bound| bound < amount)] += 1;
                *sum += amount;
            }
            (Value::Number(total), Kind::Counter) => *total += amount,
            (Value::Number(level), Kind::UpDownCounter) => {
                forwarded -= std::mem::replace(level, amount)
            }
            (Value::Number(latest), _) => *latest = amount,
        }
        if let Some(forward) = &family.forward {
            forward(forwarded, &point.attributes);
        }
    }

    /// Like [`record`](Self::record), but `None` removes the series, so that a stale value is not
    /// sent. A provider has no way to remove one.
    pub(super) fn record_or_remove(
        &mut self,
        instrument: &'static Instrument,
        attributes: &[KeyValue],
        amount: Option<f64>,
    ) {
        match (amount, self.families.get_mut(instrument.name)) {
            (Some(amount), _) => self.record(instrument, attributes, amount),
            (None, Some(family)) if family.forward.is_none() => {
                drop(family.series.remove(attributes))
            }
            (None, _) => {}
        }
    }

    pub(super) fn snapshot(&self, time: Timestamp) -> Snapshot {
        let points = self
            .families
            .values()
            .flat_map(|family| family.series.values());
        Snapshot {
            time,
            points: points.cloned().collect(),
        }
    }
}

fn forward(meter: &Meter, instrument: &Instrument) -> Forward {
    // The builders of the four kinds have the same methods, but share no trait.
    macro_rules! builder {
        ($kind:ident) => {
            (meter.$kind(instrument.name).with_unit(instrument.unit))
                .with_description(instrument.description)
        };
    }
    match instrument.kind {
        Kind::Counter => {
            let counter = builder!(f64_counter).build();
            Box::new(move |amount, attributes| counter.add(amount, attributes))
        }
        Kind::UpDownCounter => {
            let counter = builder!(f64_up_down_counter).build();
            Box::new(move |change, attributes| counter.add(change, attributes))
        }
        Kind::Gauge => {
            let gauge = builder!(f64_gauge).build();
            Box::new(move |value, attributes| gauge.record(value, attributes))
        }
        Kind::Histogram => {
            let histogram = builder!(f64_histogram).with_boundaries(BUCKETS_S.to_vec());
            let histogram = histogram.build();
            Box::new(move |value, attributes| histogram.record(value, attributes))
        }
    }
}
