//! The running value of every series.

use std::collections::BTreeMap;
use std::sync::Arc;

use jiff::Timestamp;
use opentelemetry::KeyValue;
use opentelemetry::metrics::Meter;
use rustc_hash::FxHashMap;

use super::instruments::{BUCKETS_S, Instrument, Kind};
use crate::queue::Load;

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

/// Every series at one time, by instrument.
pub(crate) struct Snapshot {
    pub(crate) time: Timestamp,
    pub(crate) points: Vec<Point>,
}

impl Load for Snapshot {
    fn weight(&self) -> usize {
        self.points.len()
    }
}

/// Passes a measurement on to an instrument of the program's own provider.
type Forward = Box<dyn Fn(f64, &[KeyValue]) + Send>;

struct Family {
    /// By their attributes without the run's.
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

    /// Adds to a counter or a histogram, and sets a gauge or a level.
    pub(super) fn measure(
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
            (Value::Number(level), Kind::Level) => forwarded -= std::mem::replace(level, amount),
            (Value::Number(latest), _) => *latest = amount,
        }
        if let Some(forward) = &family.forward {
            forward(forwarded, &point.attributes);
        }
    }

    /// As [`measure`](Self::measure), but what is no longer known stops being sent. A provider has
    /// no way to forget it.
    pub(super) fn update(
        &mut self,
        instrument: &'static Instrument,
        attributes: &[KeyValue],
        amount: Option<impl Into<f64>>,
    ) {
        match (amount, self.families.get_mut(instrument.name)) {
            (Some(amount), _) => self.measure(instrument, attributes, amount.into()),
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
    let &Instrument {
        name,
        kind,
        unit,
        description,
    } = instrument;
    match kind {
        Kind::Counter => {
            let counter = meter
                .f64_counter(name)
                .with_unit(unit)
                .with_description(description)
                .build();
            Box::new(move |amount, attributes| counter.add(amount, attributes))
        }
        Kind::Level => {
            let level = meter
                .f64_up_down_counter(name)
                .with_unit(unit)
                .with_description(description)
                .build();
            Box::new(move |change, attributes| level.add(change, attributes))
        }
        Kind::Gauge => {
            let gauge = meter
                .f64_gauge(name)
                .with_unit(unit)
                .with_description(description)
                .build();
            Box::new(move |value, attributes| gauge.record(value, attributes))
        }
        Kind::Histogram => {
            let histogram = meter
                .f64_histogram(name)
                .with_unit(unit)
                .with_description(description);
            let histogram = histogram.with_boundaries(BUCKETS_S.to_vec()).build();
            Box::new(move |value, attributes| histogram.record(value, attributes))
        }
    }
}
