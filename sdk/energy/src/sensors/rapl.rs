//! The sensor for RAPL, the processor's own energy counters. They cover the whole machine, so each
//! run on it is attributed a share.

use candle_meter_record::clock::Instant;
use candle_meter_record::{Basis, Hardware, Nanos, Reading, Scope, Sensor};

use super::choice::SensorChoice;
use super::host::Host;
use super::locks::Registration;
use super::powercap::Zone;
use super::reader::{FinishedWindow, SensorReader, rounded_reading};
use super::usage::watch_new_processes;
use crate::warning::SensorWarning;

/// No zone draws this much. A counter that implies it has been reset, as happens after a suspend.
const MAX_ZONE_WATTS: f64 = 2000.0;
/// The counters update about once a millisecond, so even a shorter tick can contain a whole update.
const UPDATE_SECONDS: f64 = 0.002;
/// A counter that has advanced before counts as stalled if it does not advance in this time.
const MAX_STALL_SECONDS: f64 = 0.5;
/// Load from other processes up to this many busy threads counts as the operating system's.
const BACKGROUND_THREADS: f64 = 0.25;
/// The kernel counts busy time in steps of 10 ms, so a very short window needs this much slack.
const STAT_SLACK_SECONDS: f64 = 0.02;

/// Reads one group of zones: the packages, the DRAM or the platform.
pub(super) struct Rapl {
    hardware: Hardware,
    /// Each zone with its last count.
    zones: Vec<(Zone, Option<u64>)>,
    host: Host,
    /// The share of the machine's threads that this process may use.
    allowed_share: f64,
    local_ranks: u32,
    /// A lock on the first zone, through which the runs that read it count each other.
    registration: Option<Registration>,
    last_runs: RunCounts,
    resolution: Nanos,
    host_busy_seconds: Option<f64>,
    has_advanced: bool,
    /// The machine's power in each tick of the current window, and the runs that shared it.
    ticks: Vec<(Option<f64>, RunCounts)>,
}

/// How many runs read the same counters, this one included.
#[derive(Clone, Copy, Default)]
struct RunCounts {
    on_machine: u32,
    in_process: u32,
}

/// The CPU time used in a window, in seconds.
struct CpuTimes {
    own: f64,
    machine: f64,
    /// How much of other processes' time is put down to the operating system.
    background: f64,
}

impl CpuTimes {
    /// One run's share of the machine's energy. The shares of all runs add up to at most 1.
    fn share(&self, runs: RunCounts) -> f64 {
        let own = self.own / f64::from(runs.in_process);
        let by_time = own / self.machine.max(self.own).max(f64::EPSILON);
        if runs.on_machine == 1 {
            let has_other_load = self.machine - self.own > self.background;
            return if has_other_load { by_time } else { 1.0 };
        }
        // An idle machine is split evenly, and a busy one by CPU time. The transition is gradual,
        // because the runs' windows are not aligned and two runs must not use different rules.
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
            allowed_share: host.allowed_threads / host.threads() as f64,
            host,
            local_ranks: choice.max_local_ranks,
            registration: None,
            last_runs: RunCounts::default(),
            resolution: choice.period.into(),
            host_busy_seconds: None,
            has_advanced: false,
            ticks: Vec::new(),
        }
    }

    fn name(&self) -> &'static str {
        match self.hardware {
            Hardware::Ram => "ram",
            _ => "cpu",
        }
    }

    fn runs(&self) -> RunCounts {
        let registered = self.registration.as_ref();
        let count = registered.map_or(1, Registration::count);
        RunCounts {
            // Ranks in containers of their own may not see each other's locks.
            on_machine: count.max(self.local_ranks),
            in_process: (registered.filter(|_| count > 1))
                .map_or(1, Registration::count_in_process),
        }
    }

    fn cpu_times(&mut self, window: &FinishedWindow<'_>) -> Option<CpuTimes> {
        let before = std::mem::replace(&mut self.host_busy_seconds, self.host.busy_seconds());
        Some(CpuTimes {
            own: window.process_cpu?.as_secs(),
            machine: self.host_busy_seconds? - before?,
            background: BACKGROUND_THREADS * window.seconds() + STAT_SLACK_SECONDS,
        })
    }

    /// This run's share of each tick, capped at the share of the machine that the process may use.
    fn shares(&mut self, window: &FinishedWindow<'_>) -> Vec<f64> {
        let cpu_times = self.cpu_times(window);
        let share = |&(_, runs): &(_, RunCounts)| {
            let even = 1.0 / f64::from(runs.on_machine);
            let share = cpu_times
                .as_ref()
                .map_or(even, |cpu_times| cpu_times.share(runs));
            share.min(self.allowed_share / f64::from(runs.in_process))
        };
        self.ticks.iter().map(share).collect()
    }
}

/// The energy between two counter values, allowing for one wrap. Returns `None` if the counter was
/// reset, or could have wrapped unnoticed.
fn joules_between(before: u64, now: u64, range_uj: Option<u64>, seconds: f64) -> Option<f64> {
    let increase = match now.checked_sub(before) {
        Some(increase) => increase,
        None => range_uj?.checked_sub(before)?.checked_add(now)?,
    };
    let joules = increase as f64 / 1e6;
    let max_j = MAX_ZONE_WATTS * (seconds + UPDATE_SECONDS);
    let may_hide_a_wrap = range_uj.is_some_and(|range| max_j >= joules + range as f64 / 1e6);
    (joules <= max_j && !may_hide_a_wrap).then_some(joules)
}

impl SensorReader for Rapl {
    fn describe(&self) -> Sensor {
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

    fn start(&mut self, _: Instant) {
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
            let joules = counts
                .and_then(|(before, now)| joules_between(before, now, zone.range_uj, seconds));
            sum = sum.zip(joules).map(|(sum, joules)| sum + joules);
        }
        let now = self.runs();
        let before = std::mem::replace(&mut self.last_runs, now);
        // A run that began or ended during the tick also has a share of it.
        let runs = RunCounts {
            on_machine: now.on_machine.max(before.on_machine),
            in_process: now.in_process.max(before.in_process),
        };
        let watts = sum.map(|joules| joules / seconds.max(f64::EPSILON));
        self.ticks.push((watts, runs));
        if self.hardware == Hardware::Cpu {
            watch_new_processes();
        }
    }

    fn end_window(
        &mut self,
        window: &FinishedWindow<'_>,
        warnings: &mut Vec<SensorWarning>,
    ) -> Option<Reading> {
        let shares = self.shares(window);
        let watts = self.ticks.drain(..).map(|(watts, _)| watts);
        let Some(watts) = watts.collect::<Option<Vec<f64>>>() else {
            warnings.push(SensorWarning::Gap {
                sensor: self.name().to_owned(),
                cause: "a RAPL counter could not be read, or jumped".into(),
            });
            return None;
        };
        // Some virtual machines have counters that never move.
        let advanced = watts.iter().any(|&watts| watts > 0.0);
        self.has_advanced |= advanced;
        if !advanced && (!self.has_advanced || window.seconds() > MAX_STALL_SECONDS) {
            warnings.push(SensorWarning::Gap {
                sensor: self.name().to_owned(),
                cause: "its RAPL counters are not advancing. To use a model instead, set \
                        CANDLE_METER_POWERCAP_DIR to an empty folder"
                    .into(),
            });
            return None;
        }
        let watts: Vec<f64> = watts
            .iter()
            .zip(&shares)
            .map(|(machine_w, share)| machine_w * share)
            .collect();
        let mean_share = window.integrate(&shares) / window.seconds().max(f64::EPSILON);
        Some(Reading {
            share: (shares.iter().any(|&share| share < 1.0)).then_some(mean_share as f32),
            ..rounded_reading(window.integrate(&watts), &watts)
        })
    }
}
