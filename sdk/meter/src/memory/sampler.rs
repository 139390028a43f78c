//! Reads the allocated bytes from a thread of its own. That finds the peaks that no graph shows, as
//! in evaluation or behind a gradient cut.
//!
//! It reads rarely, except while memory rises to a new high. Then it keeps pace with the rise.

use std::io;
use std::ops::RangeInclusive;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::thread::Thread;
use std::time::Duration;

use candle_core::Device;
use candle_meter_record::clock::{self, Instant};

use super::crash_file::{CrashFile, LimitWatch};
use super::gauge;
use crate::sync::lock;
use crate::time_slice;

const MIN_PERIOD: Duration = Duration::from_micros(200);
const MAX_PERIOD: Duration = Duration::from_millis(50);
/// While memory rises, it is read each time that it has risen by about this share.
const RESOLUTION: f64 = 0.01;
/// Otherwise each period is this many times the last.
const SLOWING: f64 = 1.03;
/// Reading the heap locks it. A period is at least this many times as long as that takes: while
/// memory rises, and at rest.
const PERIOD_PER_COST: [u32; 2] = [10, 1000];
/// Several times as fast as a process can fill new pages. So it is read again before its limit.
const MAX_BYTES_PER_S: f64 = 20e9;
/// With this many readings that no trace has claimed, pairs of them are merged.
const MAX_READINGS: usize = 1 << 12;

#[derive(Clone, Copy)]
pub(crate) struct MemoryReading {
    pub(crate) at: Instant,
    pub(crate) bytes: u64,
}

struct Shared {
    device: Device,
    /// In order.
    readings: Mutex<Vec<MemoryReading>>,
    /// The peak of a CUDA pool, as far as the readings have it.
    pool_peak_bytes: AtomicU64,
    expects_rise: AtomicBool,
    is_stopped: AtomicBool,
}

/// A handle to the thread.
#[derive(Clone)]
pub(crate) struct MemorySampler {
    shared: Arc<Shared>,
    thread: Thread,
}

impl MemorySampler {
    pub(crate) fn spawn(device: &Device, crash_file: Arc<CrashFile>) -> io::Result<Self> {
        let shared = Arc::new(Shared {
            device: device.clone(),
            readings: Mutex::default(),
            pool_peak_bytes: gauge::pool_peak_bytes(device).unwrap_or(0).into(),
            expects_rise: true.into(),
            is_stopped: false.into(),
        });
        let own = shared.clone();
        let thread = clock::spawn("candle-meter-mem", move || {
            own.run(LimitWatch::new(crash_file))
        })?;
        let thread = thread.thread().clone();
        Ok(Self { shared, thread })
    }

    /// Says that new work begins, whose peak may be below those so far.
    pub(crate) fn expect_rise(&self) {
        self.shared.expects_rise.store(true, Relaxed);
        clock::unpark(&self.thread);
    }

    /// Takes a reading on the caller's thread, and returns what is allocated now.
    pub(crate) fn read(&self) -> Option<u64> {
        self.shared.read()
    }

    /// Removes and returns the readings of this time.
    pub(crate) fn claim(&self, time: RangeInclusive<Instant>) -> Vec<MemoryReading> {
        let mut readings = lock(&self.shared.readings);
        let start = readings.partition_point(|reading| reading.at < *time.start());
        let end = readings.partition_point(|reading| reading.at <= *time.end());
        readings.drain(start..end.max(start)).collect()
    }

    /// Ends the thread.
    pub(crate) fn stop(&self) {
        self.shared.is_stopped.store(true, Relaxed);
        clock::unpark_to_end(&self.thread);
    }
}

impl Shared {
    fn run(&self, mut limit: LimitWatch) {
        time_slice::shorten_own();
        let (mut period, mut highs) = (MIN_PERIOD, [0; 2]);
        while !self.is_stopped.load(Relaxed) {
            if self.expects_rise.swap(false, Relaxed) {
                (period, highs) = (MIN_PERIOD, [0; 2]);
            }
            let start = clock::now();
            let allocated = self.read();
            let cost = clock::since(start);
            let resident = gauge::anonymous_bytes();
            let room_bytes = limit.check(resident, allocated.filter(|_| self.device.is_cpu()));

            let mut rise = 0.0_f64;
            for (high, bytes) in highs
                .iter_mut()
                .zip([allocated, resident].map(Option::unwrap_or_default))
            {
                rise = rise.max(bytes as f64 / (*high).max(1) as f64 - 1.0);
                *high = bytes.max(*high);
            }
            let [shortest, longest] = PERIOD_PER_COST.map(|times| cost * times);
            period = period.mul_f64(SLOWING.min(RESOLUTION / rise));
            if let Some(bytes) = room_bytes {
                period = period.min(Duration::from_secs_f64(bytes as f64 / MAX_BYTES_PER_S));
            }
            period = period.clamp(MIN_PERIOD.max(shortest), MAX_PERIOD.max(longest));
            clock::park_timeout(period);
        }
    }

    /// A CUDA pool knows its own peak, so a new one is never missed. The next reading has it.
    fn read(&self) -> Option<u64> {
        let now_bytes = gauge::allocated_bytes(&self.device)?;
        let peak = gauge::pool_peak_bytes(&self.device);
        let new_peak = peak.filter(|&peak| self.pool_peak_bytes.swap(peak, Relaxed) < peak);
        let mut readings = lock(&self.readings);
        if readings.len() >= MAX_READINGS {
            let higher =
                |pair: &[MemoryReading]| pair.iter().copied().max_by_key(|reading| reading.bytes);
            *readings = readings.chunks(2).filter_map(higher).collect();
        }
        readings.push(MemoryReading {
            at: clock::now(),
            bytes: new_peak.unwrap_or(now_bytes),
        });
        Some(now_bytes)
    }
}
