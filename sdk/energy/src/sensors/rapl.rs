//! The processor's own energy counters, which cover the whole machine.

use candle_meter_record::{Basis, Hardware, Nanos, Reading, Scope, Sensor};
use quanta::Instant;

use super::host::Host;
use super::locks::Registration;
use super::powercap::Zone;
use super::usage::watch_new_processes;
use super::{Elapsed, SensorChoice, Source, reading};
use crate::Notice;

/// No zone draws this much. A counter that seems to has started again, as it does after a suspend.
const MAX_ZONE_WATTS: f64 = 2000.0;
/// The counters move about once a millisecond, so a shorter tick can hold a whole step of theirs.
const UPDATE_SECONDS: f64 = 0.002;
/// A counter that has moved before is given this long to move again.
const STANDS_STILL_SECONDS: f64 = 0.5;
/// Other processes' load up to this many busy threads is the operating system's background.
const BACKGROUND_THREADS: f64 = 0.25;
/// The kernel counts busy time in steps of 10 ms, so a very short window needs this much slack.
const STAT_SLACK_SECONDS: f64 = 0.02;

pub(super) struct Rapl {
    hardware: Hardware,
    /// Each zone with its last count.
    zones: Vec<(Zone, Option<u64>)>,
    host: Host,
    /// The part of the machine that this process may use.
    allowance: f64,
    local_ranks: u32,
    /// On the first zone, where every run that reads it has one.
    registration: Option<Registration>,
    last_runs: Runs,
    resolution: Nanos,
    host_busy_seconds: Option<f64>,
    has_moved: bool,
    /// The machine's power in each tick, and the runs that share it.
    ticks: Vec<(Option<f64>, Runs)>,
}

/// How many runs read the same counters, this one included.
#[derive(Clone, Copy, Default)]
struct Runs {
    on_machine: u32,
    in_process: u32,
}

/// The processor time of a window, in seconds.
struct Load {
    own: f64,
    machine: f64,
    /// So much is the operating system's.
    background: f64,
}

impl Load {
    /// One run's part of the machine. The parts of all the runs add up to no more than 1.
    fn share(&self, runs: Runs) -> f64 {
        let own = self.own / f64::from(runs.in_process);
        let by_time = own / self.machine.max(self.own).max(f64::EPSILON);
        if runs.on_machine == 1 {
            let has_company = self.machine - self.own > self.background;
            return if has_company { by_time } else { 1.0 };
        }
        // An idle machine is split evenly. The change to a split by time is gradual, as the runs'
        // windows do not coincide, and two of them must not go by different rules.
        let busy = (self.machine.max(self.own) / self.background - 1.0).clamp(0.0, 1.0);
        busy * by_time + (1.0 - busy) / f64::from(runs.on_machine)
    }
}

impl Rapl {
    pub(super) fn new(
        hardware: Hardware,
        zones: Vec<Zone>,
        host: Host,
        choice: &SensorChoice,
    ) -> Self {
        Self {
            hardware,
            zones: zones.into_iter().map(|zone| (zone, None)).collect(),
            allowance: host.allowed_threads / host.threads() as f64,
            host,
            local_ranks: choice.most_local_ranks,
            registration: None,
            last_runs: Runs::default(),
            resolution: choice.period.into(),
            host_busy_seconds: None,
            has_moved: false,
            ticks: Vec::new(),
        }
    }

    fn name(&self) -> &'static str {
        match self.hardware {
            Hardware::Ram => "ram",
            _ => "cpu",
        }
    }

    fn runs(&self) -> Runs {
        let registered = self.registration.as_ref();
        let count = registered.map_or(1, Registration::count);
        Runs {
            // Ranks in containers of their own may not see each other's locks.
            on_machine: count.max(self.local_ranks),
            in_process: (registered.filter(|_| count > 1))
                .map_or(1, Registration::count_in_process),
        }
    }

    fn load(&mut self, window: &Elapsed<'_>) -> Option<Load> {
        let before = std::mem::replace(&mut self.host_busy_seconds, self.host.busy_seconds());
        Some(Load {
            own: window.process_cpu?.as_secs(),
            machine: self.host_busy_seconds? - before?,
            background: BACKGROUND_THREADS * window.seconds() + STAT_SLACK_SECONDS,
        })
    }

    /// This run's part of each tick, which is never more than the process may use.
    fn shares(&mut self, window: &Elapsed<'_>) -> Vec<f64> {
        let load = self.load(window);
        let share = |&(_, runs): &(_, Runs)| {
            let even = 1.0 / f64::from(runs.on_machine);
            let share = load.as_ref().map_or(even, |load| load.share(runs));
            share.min(self.allowance / f64::from(runs.in_process))
        };
        self.ticks.iter().map(share).collect()
    }
}

/// `None` if the count cannot be trusted.
fn joules_between(before: u64, now: u64, range_uj: Option<u64>, seconds: f64) -> Option<f64> {
    let rise = match now.checked_sub(before) {
        Some(rise) => rise,
        None => range_uj?.checked_sub(before)?.checked_add(now)?,
    };
    let (joules, most) = (
        rise as f64 / 1e6,
        MAX_ZONE_WATTS * (seconds + UPDATE_SECONDS),
    );
    let may_hide_a_wrap = range_uj.is_some_and(|range| most >= joules + range as f64 / 1e6);
    (joules <= most && !may_hide_a_wrap).then_some(joules)
}

impl Source for Rapl {
    fn sensor(&self) -> Sensor {
        let names: Vec<_> = self.zones.iter().map(|(zone, _)| &*zone.name).collect();
        Sensor {
            name: self.name().to_owned(),
            hardware: self.hardware,
            basis: Basis::Measured,
            scope: Scope::Device,
            method: format!("RAPL ({})", names.join(", ")),
            resolution_ns: self.resolution,
            ..Sensor::default()
        }
    }

    fn begin(&mut self, _: Instant) {
        self.host_busy_seconds = self.host.busy_seconds();
        for (zone, count) in &mut self.zones {
            *count = zone.energy_uj();
        }
        self.registration = (self.zones.first())
            .and_then(|(zone, _)| Registration::new(&zone.name_file(), self.host.process_key));
        self.last_runs = self.runs();
    }

    fn tick(&mut self, length: Nanos) {
        let (seconds, mut sum) = (length.as_secs(), Some(0.0));
        for (zone, count) in &mut self.zones {
            let before = std::mem::replace(count, zone.energy_uj());
            let counts = before.zip(*count);
            let joules = counts.and_then(|(a, b)| joules_between(a, b, zone.range_uj, seconds));
            sum = sum.zip(joules).map(|(sum, joules)| sum + joules);
        }
        let now = self.runs();
        let before = std::mem::replace(&mut self.last_runs, now);
        // A run that began or ended in the tick counts a part of it.
        let runs = Runs {
            on_machine: now.on_machine.max(before.on_machine),
            in_process: now.in_process.max(before.in_process),
        };
        let watts = sum.map(|joules| joules / seconds.max(f64::EPSILON));
        self.ticks.push((watts, runs));
        if self.hardware == Hardware::Cpu {
            watch_new_processes();
        }
    }

    fn close(&mut self, window: &Elapsed<'_>, notices: &mut Vec<Notice>) -> Option<Reading> {
        let shares = self.shares(window);
        let watts = self.ticks.drain(..).map(|(watts, _)| watts);
        let Some(watts) = watts.collect::<Option<Vec<f64>>>() else {
            notices.push(Notice::Gap {
                sensor: self.name().to_owned(),
                cause: "a RAPL counter could not be read, or jumped".into(),
            });
            return None;
        };
        // Some virtual machines have counters that never move.
        let moved = watts.iter().any(|&watts| watts > 0.0);
        self.has_moved |= moved;
        if !moved && (!self.has_moved || window.seconds() > STANDS_STILL_SECONDS) {
            notices.push(Notice::Gap {
                sensor: self.name().to_owned(),
                cause: "its RAPL counters stand still. For a model instead, set \
                        CANDLE_METER_POWERCAP_DIR to an empty folder"
                    .into(),
            });
            return None;
        }
        let watts: Vec<f64> = watts
            .iter()
            .zip(&shares)
            .map(|(all, part)| all * part)
            .collect();
        let mean_share = window.integrate(&shares) / window.seconds().max(f64::EPSILON);
        Some(Reading {
            share: (shares.iter().any(|&share| share < 1.0)).then_some(mean_share as f32),
            ..reading(window.integrate(&watts), &watts)
        })
    }
}
