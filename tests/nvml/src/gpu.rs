//! A GPU whose true power is known, behind a sensor that is slow and late.

use std::collections::HashMap;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use crate::clock;

/// What a call returns.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
#[allow(missing_docs, reason = "the names are NVML's")]
pub enum Status {
    Success = 0,
    InvalidArgument = 2,
    NotSupported = 3,
    NoPermission = 4,
    NotFound = 6,
    InsufficientSize = 7,
    GpuIsLost = 15,
    NotReady = 27,
}

/// How readings follow the true power.
#[derive(Clone, Copy)]
pub struct Sensor {
    /// How often they change. With zero, they follow the power at once.
    pub period: Duration,
    /// How long ago the time that a new reading covers ended.
    pub lag: Duration,
    /// What the counter keeps of the true energy.
    pub counter_gain: f64,
}

/// One card.
pub struct Gpu {
    /// Its sensor.
    pub sensor: Sensor,
    /// Calls that fail, by the end of their names. The empty name fails them all.
    pub failures: HashMap<&'static str, Status>,
    /// How often each call was made.
    pub calls: HashMap<&'static str, u64>,
    /// The processes that have a context on it.
    pub processes: Vec<u32>,
    /// Those that draw on it.
    pub graphics_processes: Vec<u32>,
    /// What the processor and the memory of its module draw. Its counter then includes them.
    pub rest_of_module_w: Option<f64>,
    /// The UUID of a MIG slice of it.
    pub slice: Option<String>,
    /// NVML's bits for what holds its clocks down.
    pub throttle_reasons: u64,
    /// How much of the time it says that a kernel runs.
    pub utilization_percent: u32,
    pub(crate) uuid: String,
    /// What the counter showed at the epoch.
    counter_offset_j: f64,
    /// The clock of the program that made the card. The loaded library has statics of its own.
    now: fn() -> Instant,
    epoch: Instant,
    /// From each time on, in seconds from the epoch: the power, and the energy until then.
    load: Vec<(f64, f64, f64)>,
}

/// The UUID that the simulated CUDA driver gives its device of this ordinal.
pub fn uuid(ordinal: u8) -> String {
    format!("GPU-a0a1a2a3-a4a5-a6a7-a8a9-aaabacadae{ordinal:02x}")
}

/// The cards, in NVML's order.
pub(crate) type Machine = Mutex<Vec<Gpu>>;

pub(crate) fn lock(machine: &Machine) -> MutexGuard<'_, Vec<Gpu>> {
    machine.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Gpu {
    /// A card that has long been drawing `watts`, with a sensor like an A100's.
    pub fn new(ordinal: u8, watts: f64) -> Self {
        const LONG_AGO: f64 = -10.0;
        Self {
            sensor: Sensor {
                period: Duration::from_millis(100),
                lag: Duration::ZERO,
                counter_gain: 1.0,
            },
            failures: HashMap::new(),
            calls: HashMap::new(),
            processes: Vec::new(),
            graphics_processes: Vec::new(),
            rest_of_module_w: None,
            slice: None,
            throttle_reasons: 0,
            utilization_percent: 90,
            uuid: uuid(ordinal),
            counter_offset_j: 7e6,
            now: clock::now,
            epoch: clock::now(),
            load: vec![(LONG_AGO, watts, 0.0)],
        }
    }

    /// Draws `watts` from `time` on, which must not be before the last change.
    pub fn draw_from(&mut self, time: Instant, watts: f64) {
        let from = self.seconds(time);
        self.load.push((from, watts, self.energy_until(from)));
    }

    /// The true energy between two times.
    pub fn joules_between(&self, from: Instant, to: Instant) -> f64 {
        self.energy_until(self.seconds(to)) - self.energy_until(self.seconds(from))
    }

    /// Starts the counter again from nothing, as reloading the driver does.
    pub fn reset_counter(&mut self) {
        self.counter_offset_j -= self.counter_j();
    }

    pub(crate) fn counter_j(&self) -> f64 {
        let time = self.last_update();
        let joules = self.energy_until(time) + self.rest_of_module_w.unwrap_or(0.0) * time;
        self.counter_offset_j + self.sensor.counter_gain * joules
    }

    /// The mean over `window`, up to the last update.
    pub(crate) fn mean_w(&self, window: Duration) -> f64 {
        let (end, window) = (self.last_update(), window.as_secs_f64());
        match window {
            0.0 => self.change_before(end).1,
            _ => (self.energy_until(end) - self.energy_until(end - window)) / window,
        }
    }

    fn last_update(&self) -> f64 {
        // In whole nanoseconds, so that a reading at the very time of an update has it.
        let now = (self.now)().saturating_duration_since(self.epoch);
        let since_update = now.as_nanos().checked_rem(self.sensor.period.as_nanos());
        let update = now - Duration::from_nanos(since_update.unwrap_or(0) as u64);
        update.as_secs_f64() - self.sensor.lag.as_secs_f64()
    }

    fn seconds(&self, time: Instant) -> f64 {
        time.saturating_duration_since(self.epoch).as_secs_f64()
    }

    fn change_before(&self, time: f64) -> (f64, f64, f64) {
        self.load[self.load.partition_point(|change| change.0 <= time).max(1) - 1]
    }

    fn energy_until(&self, time: f64) -> f64 {
        let (from, watts, joules) = self.change_before(time);
        joules + watts * (time - from)
    }
}
