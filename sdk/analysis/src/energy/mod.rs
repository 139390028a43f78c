//! Joins the sensors' readings with the steps and phases that they were taken during.

mod account;
mod carbon;
mod component;
mod curve;
pub(crate) mod figures;
mod overlaps;
mod shares;
mod step_power;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use candle_meter_record::{
    Basis, Hardware, Interval, Nanos, Phase, Reference, Run, Sensor, Step, Window,
};

use self::account::Account;
use self::carbon::Carbon;
use self::component::{ComponentTally, Mean};
use self::curve::{Curve, Draw, peak_at_least};
use self::overlaps::Overlaps;
use self::shares::Load;
pub(crate) use self::step_power::StepPower;
use crate::{Emissions, Energy, LayerSummary, Usage};

/// A stretch of fewer of the slowest sensor's periods is mostly its neighbours' energy.
const MIN_PERIODS: u64 = 3;
/// After a change of load, a sensor takes its resolution and about this much more to show it.
const SETTLING: Nanos = Nanos(300_000_000);
/// With less of its time to itself, a phase's energy is a share and no measurement.
const MIN_OWN_SHARE: f64 = 0.99;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct AccountId(usize);

#[derive(Default)]
pub(crate) struct Ledger {
    components: Vec<ComponentTally>,
    curve: Curve,
    total: Draw,
    latest_w: Option<f64>,
    accounts: Vec<Account>,
    waiting: BTreeSet<AccountId>,
    overlaps: Overlaps,
    references: BTreeMap<Reference, AccountId>,
    carbon: Carbon,
    busy_threads: Mean,
    sampler_threads: Mean,
    resident_bytes: Mean,
}

impl Ledger {
    pub(crate) fn declare(&mut self, sensor: &Sensor) {
        self.components.push(ComponentTally::new(sensor.clone()));
    }

    pub(crate) fn add(&mut self, window: &Window, run: &Run) {
        let duration = window.duration();
        let fits =
            window.readings.len() == self.components.len() && window.start_ns >= self.curve.end();
        if !fits || duration == Nanos::ZERO {
            return;
        }
        let shortest_tick = Nanos(self.resolutions().min().unwrap_or_default().0 / 2);
        let draw = self.curve.extend(window, shortest_tick);
        self.total.add(&draw);
        self.latest_w = draw.watts();
        self.carbon.add(draw.joules().unwrap_or(0.0), window, run);
        for (component, reading) in self.components.iter_mut().zip(&window.readings) {
            reading
                .iter()
                .for_each(|reading| component.add(reading, window, shortest_tick));
        }
        let threads = |cpu: Option<Nanos>| Some(cpu?.as_secs() / duration.as_secs());
        self.busy_threads
            .add(threads(window.process_cpu_ns), duration);
        self.sampler_threads
            .add(threads(window.sampler_cpu_ns), duration);
        self.resident_bytes
            .add(window.resident_bytes.map(|bytes| bytes as f64), duration);

        for account in std::mem::take(&mut self.waiting) {
            self.settle(account);
        }
    }

    pub(crate) fn open(&mut self) -> AccountId {
        self.accounts.push(Account::default());
        AccountId(self.accounts.len() - 1)
    }

    pub(crate) fn charge(&mut self, account: AccountId, phase: &Arc<str>, interval: Interval) {
        self.overlaps.add(account, phase, interval);
        self.charge_whole(account, interval);
    }

    fn charge_whole(&mut self, account: AccountId, interval: Interval) {
        self.accounts[account.0].charge(interval);
        self.settle(account);
    }

    /// Learns the power of a stay that held a steady load, from when the sensors had caught up.
    pub(crate) fn learn_from(&mut self, stay: &Phase) {
        let Some(reference) = &stay.reference else {
            return;
        };
        let mut interval = stay.interval();
        let known = self.references.get(reference).copied();
        let account = known.unwrap_or_else(|| self.open());
        self.references.insert(reference.clone(), account);
        interval.start_ns += self.resolution() + SETTLING;
        self.charge_whole(account, interval);
    }

    fn settle(&mut self, id: AccountId) {
        let lag = self.resolution();
        let account = &mut self.accounts[id.0];
        account.settle(&self.curve, lag);
        if account.is_waiting() {
            self.waiting.insert(id);
        }
    }

    fn resolutions(&self) -> impl Iterator<Item = Nanos> {
        self.components
            .iter()
            .map(|component| component.sensor.resolution_ns)
    }

    /// The slowest sensor's.
    fn resolution(&self) -> Nanos {
        self.resolutions().max().unwrap_or_default()
    }

    fn is_too_short(&self, stretch: Nanos) -> bool {
        stretch.0 / MIN_PERIODS < self.resolution().0
    }

    /// The accounts as one, less the shares of phases that other threads were in at the same time.
    fn merge(&self, accounts: &[AccountId]) -> Account {
        let mut sum = Account::merge(accounts.iter().map(|id| &self.accounts[id.0]));
        let of_others = accounts.iter().flat_map(|&id| self.overlaps.of_others(id));
        sum.leave_out(&of_others.collect::<Vec<_>>(), &self.curve);
        sum
    }

    /// Of the run, and of each account that the sensors could follow.
    fn highest_mean_w(&self, own: &[Account], watts: impl Fn(&Draw) -> Option<f64>) -> Option<f64> {
        let followed = (own.iter())
            .filter(|account| !self.is_too_short(account.mean_stretch()))
            .map(|account| &account.draw);
        let draws = followed.chain([&self.total]);
        draws.filter_map(watts).reduce(f64::max)
    }

    fn idle(&self) -> Option<&Draw> {
        Some(&self.accounts[self.references.get(&Reference::Idle)?.0].draw)
    }

    fn calibrations(&self) -> impl Iterator<Item = (&str, &Draw)> {
        self.references
            .iter()
            .filter_map(|(reference, id)| match reference {
                Reference::Kind(kind) => Some((&**kind, &self.accounts[id.0].draw)),
                Reference::Idle => None,
            })
    }

    fn above_idle_j(&self, draw: &Draw) -> Option<f64> {
        let (idle, joules) = (self.idle()?, draw.joules()?);
        let read = draw
            .amounts
            .iter()
            .enumerate()
            .filter(|(_, amount)| amount.seconds > 0.0);
        let at_idle = read.map(|(sensor, amount)| Some(idle.of(sensor).watts()? * amount.seconds));
        Some(joules - at_idle.sum::<Option<f64>>()?)
    }

    /// The components that have an energy, each with it.
    fn known(&self) -> impl Iterator<Item = (&ComponentTally, f64)> {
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

    /// `phases` are the accounts of the outermost phases.
    pub(crate) fn energy(&self, run: &Run, duration: Nanos, phases: &[AccountId]) -> Energy {
        let (total_j, too_short) = (self.total_j(), self.is_too_short(duration));
        let in_phases_j = self.merge(phases).draw.joules().unwrap_or(0.0);
        let own: Vec<_> = (0..self.accounts.len())
            .map(|index| self.merge(&[AccountId(index)]))
            .collect();
        let calibrated = |(kind, draw): (&str, &Draw)| Some((kind.to_owned(), draw.watts()?));
        let load = self.busy_threads.get().zip(run.host.cpu_limit());
        Energy {
            total_j,
            basis: self.basis(),
            modelled_j: self.modelled_j(),
            outside_j: total_j.map(|total_j| (total_j - in_phases_j).max(0.0)),
            above_idle_j: self.above_idle_j(&self.total),
            power_avg_w: self.total.watts(),
            power_peak_w: peak_at_least(self.total.peak_w, self.highest_mean_w(&own, Draw::watts)),
            idle_w: self.idle().and_then(Draw::watts),
            too_short,
            components: (self.components.iter().enumerate())
                .map(|(sensor, component)| {
                    let highest_mean_w = self.highest_mean_w(&own, |draw| draw.of(sensor).watts());
                    component.summary(self.total.of(sensor), highest_mean_w, duration)
                })
                .collect(),
            calibrated_w: self.calibrations().filter_map(calibrated).collect(),
            cpu_utilization_percent: load.map(|(busy, allowed)| 100.0 * busy / allowed),
            resident_bytes: self.resident_bytes.get().map(|bytes| bytes as u64),
            sampler_cpu_percent: self.sampler_threads.get().map(|threads| 100.0 * threads),
        }
    }

    pub(crate) fn usage(&self, accounts: &[AccountId]) -> Usage {
        let account = self.merge(accounts);
        let at_best = match account.own_share() < MIN_OWN_SHARE {
            true => Basis::Apportioned,
            false => Basis::Measured,
        };
        let basis = self.basis_over(account.mean_stretch());
        let (draw, too_short) = (&account.draw, self.is_too_short(account.mean_stretch()));
        let by_name = self.components.iter().zip(&draw.amounts);
        Usage {
            energy_j: draw.joules(),
            energy_basis: draw.joules().and(basis).map(|basis| basis.max(at_best)),
            component_energy_j: by_name
                .filter_map(|(component, amount)| {
                    Some((component.sensor.name.clone(), amount.known_j()?))
                })
                .collect(),
            energy_above_idle_j: self.above_idle_j(draw).filter(|_| !too_short),
            coverage: (0..self.components.len())
                .map(|sensor| (draw.of(sensor).seconds / account.own_seconds()).min(1.0))
                .reduce(f64::min),
            power_avg_w: draw.watts().filter(|_| !too_short),
            power_peak_w: peak_at_least(draw.peak_w, draw.watts()).filter(|_| !too_short),
            too_short,
        }
    }

    /// An account's energy if every sensor that saw some of it had seen it all.
    pub(crate) fn expected_j(&self, account: AccountId) -> Option<f64> {
        let account = self.merge(&[account]);
        Some(account.draw.watts()? * account.own_seconds())
    }

    /// Shares the energy of the mean of an account's `steps` among `rows`, and adds the idle row.
    pub(crate) fn share_step(&self, account: AccountId, steps: u64, rows: &mut Vec<LayerSummary>) {
        let account = self.merge(&[account]);
        shares::add_idle_row(rows);
        shares::apportion(
            rows,
            &self.loads(&account.draw),
            account.own_seconds() / steps as f64,
        );
    }

    /// Gives `rows`, which cover only some of the accounts' time, the energy of that much time.
    pub(crate) fn share_time(&self, accounts: &[AccountId], rows: &mut [LayerSummary]) {
        let account = self.merge(accounts);
        let seconds: f64 = rows.iter().map(|row| row.self_ms / 1e3).sum();
        shares::apportion(
            rows,
            &self.loads(&account.draw),
            seconds * account.own_share(),
        );
    }

    /// How far the readings go.
    pub(crate) fn read_until(&self) -> Nanos {
        self.curve.end()
    }

    pub(crate) fn during(&self, step: &Step) -> StepPower<'_> {
        let (mut draw, mut time) = (Draw::default(), Nanos::ZERO);
        for interval in step.intervals() {
            self.curve.read(interval, interval.end_ns, &mut draw);
            time += interval.duration();
        }
        StepPower {
            loads: self.loads(&draw),
            seconds: time.as_secs(),
            basis: self.basis_over(time).unwrap_or_default(),
        }
    }

    /// What is too short for the sensors has only a share of the energy around it.
    fn basis_over(&self, stretch: Nanos) -> Option<Basis> {
        let at_best = match self.is_too_short(stretch) {
            true => Basis::Apportioned,
            false => Basis::Measured,
        };
        Some(self.basis()?.max(at_best))
    }

    fn loads(&self, draw: &Draw) -> Vec<Load<'_>> {
        let components = self.components.iter().enumerate();
        let loads = components.filter_map(|(sensor, component)| {
            let calibrated = |(kind, draw): (_, &Draw)| Some((kind, draw.of(sensor).watts()?));
            Some(Load {
                mean_w: draw.of(sensor).watts()?,
                peak_w: component.peak_w,
                idle_w: self.idle().and_then(|idle| idle.of(sensor).watts()),
                calibrated_w: self.calibrations().filter_map(calibrated).collect(),
                idles_during_data: component.sensor.hardware == Hardware::Gpu,
            })
        });
        loads.collect()
    }
}
