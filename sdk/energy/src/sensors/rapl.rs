//! The processor's own energy counters, which cover the whole machine.

use candle_meter_record::{Basis, Hardware, Nanos, Reading, Scope, Sensor};
use quanta::Instant;

use super::host::Host;
use super::powercap::Zone;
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
    local_ranks: f64,
    resolution: Nanos,
    host_busy_seconds: Option<f64>,
    has_moved: bool,
    watts: Vec<Option<f64>>,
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
            allowance: host.allowed_threads as f64 / host.threads() as f64,
            host,
            local_ranks: choice.most_local_ranks.max(1).into(),
            resolution: choice.period.into(),
            host_busy_seconds: None,
            has_moved: false,
            watts: Vec::new(),
        }
    }

    fn name(&self) -> &'static str {
        match self.hardware {
            Hardware::Ram => "ram",
            _ => "cpu",
        }
    }

    /// This process's part of the machine: by processor time if others are at work on it, and never
    /// more than it may use. The parts of all the processes on a machine so count it once.
    fn share(&mut self, window: &Elapsed<'_>) -> f64 {
        let before = std::mem::replace(&mut self.host_busy_seconds, self.host.busy_seconds());
        let by_time = || {
            let own = window.process_cpu?.as_secs();
            let others = self.host_busy_seconds? - before? - own;
            if self.local_ranks > 1.0 {
                // Ranks that wait would each take the others for background, and claim it all.
                let own_slack = STAT_SLACK_SECONDS / self.local_ranks;
                return Some((own + own_slack) / (own + others.max(0.0) + STAT_SLACK_SECONDS));
            }
            let background = BACKGROUND_THREADS * window.seconds() + STAT_SLACK_SECONDS;
            (others > background).then(|| own / (own + others))
        };
        by_time()
            .unwrap_or(1.0 / self.local_ranks)
            .min(self.allowance)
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
        let names = Vec::from_iter(self.zones.iter().map(|(zone, _)| &*zone.name));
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
    }

    fn tick(&mut self, length: Nanos) {
        let (seconds, mut sum) = (length.as_secs(), Some(0.0));
        for (zone, count) in &mut self.zones {
            let before = std::mem::replace(count, zone.energy_uj());
            let counts = before.zip(*count);
            let joules = counts.and_then(|(a, b)| joules_between(a, b, zone.range_uj, seconds));
            sum = sum.zip(joules).map(|(sum, joules)| sum + joules);
        }
        self.watts
            .push(sum.map(|joules| joules / seconds.max(f64::EPSILON)));
    }

    fn close(&mut self, window: &Elapsed<'_>, notices: &mut Vec<Notice>) -> Option<Reading> {
        let share = self.share(window);
        let watts = self.watts.drain(..).map(|watts| Some(watts? * share));
        let Some(watts) = watts.collect::<Option<Vec<f64>>>() else {
            notices.push(Notice::Gap {
                sensor: self.name().to_owned(),
                cause: "a RAPL counter could not be read, or jumped".into(),
            });
            return None;
        };
        // Some virtual machines have counters that never move.
        let moved = watts.iter().any(|&watts| watts > 0.0) || share == 0.0;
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
        Some(Reading {
            share: (share < 1.0).then_some(share as f32),
            ..reading(window.integrate(&watts), &watts)
        })
    }
}
