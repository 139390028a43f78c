//! Collects sensor windows and the intervals of steps and phases, and answers how much energy the
//! run or any part of it used.

use std::collections::BTreeMap;
use std::sync::Arc;

use candle_meter_record::{
    Basis, Hardware, Interval, Nanos, Phase, Reference, Run, Sensor, Step, Window,
};
use rustc_hash::FxHashMap;

use super::bucket::{Bucket, BucketId};
use super::carbon::EmissionsTracker;
use super::component::{ComponentStats, Mean};
use super::curve::{Consumption, EnergyCurve, peak_at_least};
use super::overlaps::PhaseOverlaps;
use super::shares::{self, SensorPower};
use super::step_power::StepPower;
use crate::{Emissions, Energy, LayerSummary, Usage};

/// A span shorter than this many periods of the slowest sensor mostly gets its neighbours' energy.
const MIN_PERIODS: u64 = 3;
/// After a change of load, a sensor takes its resolution plus about this long to show it.
const SETTLING: Nanos = Nanos(300_000_000);
/// A phase that has less than this share of its time to itself gets an apportioned energy, not a
/// measured one.
const MIN_OWN_SHARE: f64 = 0.99;

/// The energy of a run so far, and of each bucket of intervals in it.
#[derive(Default)]
pub(crate) struct EnergyTracker {
    components: Vec<ComponentStats>,
    curve: EnergyCurve,
    total: Consumption,
    latest_w: Option<f64>,
    buckets: Vec<Bucket>,
    /// The buckets with intervals that the curve has not reached yet, in ascending order.
    waiting: Vec<BucketId>,
    overlaps: PhaseOverlaps,
    /// The bucket of each reference load: the idle machine, or a calibrated kind of layer.
    references: FxHashMap<Reference, BucketId>,
    carbon: EmissionsTracker,
    busy_threads: Mean,
    sampler_threads: Mean,
    resident_bytes: Mean,
}

impl EnergyTracker {
    pub(crate) fn declare(&mut self, sensor: &Sensor) {
        self.components.push(ComponentStats::new(sensor.clone()));
    }

    pub(crate) fn add(&mut self, window: &Window, run: &Run) {
        let duration = window.duration();
        let fits =
            window.readings.len() == self.components.len() && window.start_ns >= self.curve.end();
        if !fits || duration == Nanos::ZERO {
            return;
        }
        let shortest_tick = Nanos(self.resolutions().min().unwrap_or_default().0 / 2);
        let consumption = self.curve.extend(window, shortest_tick);
        self.total.add(&consumption);
        self.latest_w = consumption.watts();
        self.carbon
            .add(consumption.joules().unwrap_or(0.0), window, run);
        for (component, reading) in self.components.iter_mut().zip(&window.readings) {
            if let Some(reading) = reading {
                component.add(reading, window, shortest_tick);
            }
        }
        let threads = |cpu: Option<Nanos>| Some(cpu?.as_secs() / duration.as_secs());
        self.busy_threads
            .add(threads(window.process_cpu_ns), duration);
        self.sampler_threads
            .add(threads(window.sampler_cpu_ns), duration);
        self.resident_bytes
            .add(window.resident_bytes.map(|bytes| bytes as f64), duration);

        for bucket in std::mem::take(&mut self.waiting) {
            self.update_bucket(bucket);
        }
    }

    pub(crate) fn new_bucket(&mut self) -> BucketId {
        self.buckets.push(Bucket::default());
        BucketId(self.buckets.len() - 1)
    }

    /// Adds to `bucket` an interval that was spent in `phase`.
    pub(crate) fn add_interval(&mut self, bucket: BucketId, phase: &Arc<str>, interval: Interval) {
        self.overlaps.add(bucket, phase, interval);
        self.add_unshared(bucket, interval);
    }

    fn add_unshared(&mut self, bucket: BucketId, interval: Interval) {
        self.buckets[bucket.0].add_interval(interval);
        self.update_bucket(bucket);
    }

    /// If `visit` ran a reference load, measures its power from when the sensors had settled.
    pub(crate) fn add_reference_phase(&mut self, visit: &Phase) {
        let Some(reference) = &visit.reference else {
            return;
        };
        let mut interval = visit.interval();
        let known = self.references.get(reference).copied();
        let bucket = known.unwrap_or_else(|| self.new_bucket());
        self.references.insert(reference.clone(), bucket);
        interval.start_ns += self.resolution() + SETTLING;
        self.add_unshared(bucket, interval);
    }

    fn update_bucket(&mut self, id: BucketId) {
        let lag = self.resolution();
        let bucket = &mut self.buckets[id.0];
        bucket.read_from(&self.curve, lag);
        if bucket.is_waiting()
            && let Err(index) = self.waiting.binary_search(&id)
        {
            self.waiting.insert(index, id);
        }
    }

    fn resolutions(&self) -> impl Iterator<Item = Nanos> {
        self.components
            .iter()
            .map(|component| component.sensor.resolution_ns)
    }

    /// The resolution of the slowest sensor.
    fn resolution(&self) -> Nanos {
        self.resolutions().max().unwrap_or_default()
    }

    fn is_too_short(&self, span: Nanos) -> bool {
        span.0 / MIN_PERIODS < self.resolution().0
    }

    /// Sums the buckets, minus the shares of phases that other threads were in at the same time.
    fn merge(&self, buckets: &[BucketId]) -> Bucket {
        let mut sum = Bucket::merge(buckets.iter().map(|id| &self.buckets[id.0]));
        let of_others: Vec<_> = buckets
            .iter()
            .flat_map(|&id| self.overlaps.of_others(id))
            .collect();
        sum.subtract_overlaps(&of_others, &self.curve);
        sum
    }

    /// The highest mean power of the run, or of any bucket that is long enough for the sensors.
    fn highest_mean_w(
        &self,
        own: &[Bucket],
        watts: impl Fn(&Consumption) -> Option<f64>,
    ) -> Option<f64> {
        let long_enough = (own.iter())
            .filter(|bucket| !self.is_too_short(bucket.mean_span()))
            .map(|bucket| &bucket.consumption);
        let consumptions = long_enough.chain([&self.total]);
        consumptions.filter_map(watts).reduce(f64::max)
    }

    fn idle(&self) -> Option<&Consumption> {
        Some(&self.buckets[self.references.get(&Reference::Idle)?.0].consumption)
    }

    fn calibrations(&self) -> impl Iterator<Item = (&str, &Consumption)> {
        self.references
            .iter()
            .filter_map(|(reference, id)| match reference {
                Reference::Kind(kind) => Some((&**kind, &self.buckets[id.0].consumption)),
                Reference::Idle => None,
            })
    }

    fn above_idle_j(&self, consumption: &Consumption) -> Option<f64> {
        let (idle, joules) = (self.idle()?, consumption.joules()?);
        let amounts = consumption.amounts.iter().enumerate();
        let read = amounts.filter(|(_, amount)| amount.seconds > 0.0);
        let at_idle = read.map(|(sensor, amount)| Some(idle.of(sensor).watts()? * amount.seconds));
        Some(joules - at_idle.sum::<Option<f64>>()?)
    }

    /// The components whose energy is known, each with its joules.
    fn known(&self) -> impl Iterator<Item = (&ComponentStats, f64)> {
        let amounts = self.components.iter().zip(&self.total.amounts);
        amounts.filter_map(|(component, amount)| Some((component, amount.known_j()?)))
    }

    pub(crate) fn total_j(&self) -> Option<f64> {
        self.total.joules()
    }

    pub(crate) fn modelled_j(&self) -> Option<f64> {
        let modelled = self
            .known()
            .filter(|(component, _)| component.basis() == Basis::Modelled);
        self.total_j()
            .and(Some(modelled.fold(0.0, |sum, (_, joules)| sum + joules)))
    }

    pub(crate) fn latest_w(&self) -> Option<f64> {
        self.latest_w
    }

    pub(crate) fn basis(&self) -> Option<Basis> {
        self.known().map(|(component, _)| component.basis()).max()
    }

    pub(crate) fn kg_co2e(&self, run: &Run) -> Option<f64> {
        self.total_j().and(self.carbon.kg_co2e(run))
    }

    pub(crate) fn emissions(&self, run: &Run) -> Emissions {
        Emissions {
            kg_co2e: self.kg_co2e(run),
            ..self.carbon.factors(run)
        }
    }

    /// The energy section of the summary. `phases` are the buckets of the outermost phases.
    pub(crate) fn energy(&self, run: &Run, duration: Nanos, phases: &[BucketId]) -> Energy {
        let (total_j, too_short) = (self.total_j(), self.is_too_short(duration));
        let in_phases_j = self.merge(phases).consumption.joules().unwrap_or(0.0);
        let own: Vec<_> = (0..self.buckets.len())
            .map(|index| self.merge(&[BucketId(index)]))
            .collect();
        let calibrated = |(kind, consumption): (&str, &Consumption)| {
            Some((kind.to_owned(), consumption.watts()?))
        };
        let highest_mean_w = self.highest_mean_w(&own, Consumption::watts);
        let load = self.busy_threads.get().zip(run.host.cpu_limit());
        Energy {
            total_j,
            basis: self.basis(),
            modelled_j: self.modelled_j(),
            outside_j: total_j.map(|total_j| (total_j - in_phases_j).max(0.0)),
            above_idle_j: self.above_idle_j(&self.total),
            power_avg_w: self.total.watts(),
            power_peak_w: peak_at_least(self.total.peak_w, highest_mean_w),
            idle_w: self.idle().and_then(Consumption::watts),
            too_short,
            components: (self.components.iter().enumerate())
                .map(|(sensor, component)| {
                    let highest_mean_w =
                        self.highest_mean_w(&own, |consumption| consumption.of(sensor).watts());
                    component.summary(self.total.of(sensor), highest_mean_w, duration)
                })
                .collect(),
            calibrated_w: by_name(&mut self.calibrations().filter_map(calibrated)),
            cpu_utilization_percent: load.map(|(busy, allowed)| 100.0 * busy / allowed),
            resident_bytes: self.resident_bytes.get().map(|bytes| bytes as u64),
            sampler_cpu_percent: self.sampler_threads.get().map(|threads| 100.0 * threads),
        }
    }

    /// The energy of a phase, whose time is in `buckets`.
    pub(crate) fn usage(&self, buckets: &[BucketId]) -> Usage {
        let bucket = self.merge(buckets);
        let at_best = match bucket.own_share() < MIN_OWN_SHARE {
            true => Basis::Apportioned,
            false => Basis::Measured,
        };
        let basis = self.basis_over(bucket.mean_span());
        let (consumption, too_short) = (&bucket.consumption, self.is_too_short(bucket.mean_span()));
        let components = self.components.iter().zip(&consumption.amounts);
        let mut component_j = components.filter_map(|(component, amount)| {
            Some((component.sensor.name.clone(), amount.known_j()?))
        });
        Usage {
            energy_j: consumption.joules(),
            energy_basis: consumption
                .joules()
                .and(basis)
                .map(|basis| basis.max(at_best)),
            component_energy_j: by_name(&mut component_j),
            energy_above_idle_j: self.above_idle_j(consumption).filter(|_| !too_short),
            coverage: (0..self.components.len())
                .map(|sensor| (consumption.of(sensor).seconds / bucket.own_seconds()).min(1.0))
                .reduce(f64::min),
            power_avg_w: consumption.watts().filter(|_| !too_short),
            power_peak_w: peak_at_least(consumption.peak_w, consumption.watts())
                .filter(|_| !too_short),
            too_short,
        }
    }

    /// A bucket's energy, with gaps in the readings filled in at each sensor's mean power.
    pub(crate) fn expected_j(&self, bucket: BucketId) -> Option<f64> {
        let bucket = self.merge(&[bucket]);
        Some(bucket.consumption.watts()? * bucket.own_seconds())
    }

    /// Divides the mean energy of a bucket's `steps` among `rows`, and adds the idle row.
    pub(crate) fn share_step(&self, bucket: BucketId, steps: u64, rows: &mut Vec<LayerSummary>) {
        let bucket = self.merge(&[bucket]);
        shares::add_idle_row(rows);
        let sensors = self.sensor_powers(&bucket.consumption);
        shares::apportion(rows, &sensors, bucket.own_seconds() / steps as f64);
    }

    /// Gives `rows` the energy of their own time, which is only a part of the buckets' time.
    pub(crate) fn share_time(&self, buckets: &[BucketId], rows: &mut [LayerSummary]) {
        let bucket = self.merge(buckets);
        let seconds: f64 = rows.iter().map(|row| row.self_ms / 1e3).sum();
        let sensors = self.sensor_powers(&bucket.consumption);
        shares::apportion(rows, &sensors, seconds * bucket.own_share());
    }

    /// The end of the latest reading.
    pub(crate) fn read_until(&self) -> Nanos {
        self.curve.end()
    }

    pub(crate) fn step_power(&self, step: &Step) -> StepPower<'_> {
        let (mut consumption, mut time) = (Consumption::default(), Nanos::ZERO);
        for interval in step.intervals() {
            self.curve.read(interval, interval.end_ns, &mut consumption);
            time += interval.duration();
        }
        StepPower {
            sensor_powers: self.sensor_powers(&consumption),
            seconds: time.as_secs(),
            basis: self.basis_over(time).unwrap_or_default(),
        }
    }

    /// The basis of the energy of a `span`. One that is too short for the sensors gets only a share
    /// of the energy around it.
    fn basis_over(&self, span: Nanos) -> Option<Basis> {
        let at_best = match self.is_too_short(span) {
            true => Basis::Apportioned,
            false => Basis::Measured,
        };
        Some(self.basis()?.max(at_best))
    }

    fn sensor_powers(&self, consumption: &Consumption) -> Vec<SensorPower<'_>> {
        let components = self.components.iter().enumerate();
        let sensor_powers = components.filter_map(|(sensor, component)| {
            let calibrated = |(kind, consumption): (_, &Consumption)| {
                Some((kind, consumption.of(sensor).watts()?))
            };
            Some(SensorPower {
                mean_w: consumption.of(sensor).watts()?,
                peak_w: component.peak_w,
                idle_w: self.idle().and_then(|idle| idle.of(sensor).watts()),
                calibrated_w: self.calibrations().filter_map(calibrated).collect(),
                idles_during_data: component.sensor.hardware == Hardware::Gpu,
            })
        });
        sensor_powers.collect()
    }
}

/// Like `collect`, which for a `BTreeMap` would compile a sort at each use.
fn by_name(figures: &mut dyn Iterator<Item = (String, f64)>) -> BTreeMap<String, f64> {
    let mut map = BTreeMap::new();
    map.extend(figures);
    map
}
