//! The simulated device's state.

use std::cell::Cell;
use std::collections::HashMap;
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

/// A `CUresult` other than success.
pub(crate) type Failure = i32;
pub(crate) const INVALID_VALUE: Failure = 1;
pub(crate) const OUT_OF_MEMORY: Failure = 2;
pub(crate) const INVALID_CONTEXT: Failure = 201;
pub(crate) const INVALID_HANDLE: Failure = 400;
pub(crate) const NOT_READY: Failure = 600;
pub(crate) const CAPTURE_UNSUPPORTED: Failure = 900;

const PER_THREAD_STREAM: usize = 2;

thread_local! {
    pub(crate) static THREAD: Thread = const {
        Thread {
            context: Cell::new(0),
            capture_mode: Cell::new(0),
            waits: Cell::new(0),
        }
    };
}

pub(crate) struct Thread {
    pub(crate) context: Cell<usize>,
    pub(crate) capture_mode: Cell<u32>,
    /// Calls that wait for the device or ask how far it is.
    pub(crate) waits: Cell<u64>,
}

#[derive(Default)]
pub(crate) struct Device {
    /// When each stream will have done all that it was given.
    streams: HashMap<usize, Instant>,
    pub(crate) events: HashMap<usize, Event>,
    pub(crate) allocations: HashMap<usize, u64>,
    handles: usize,
    pub(crate) used_bytes: u64,
    pub(crate) peak_bytes: u64,
    pub(crate) busy: Duration,
    pub(crate) launches: u64,
    /// Those of them that are copies from the host.
    pub(crate) uploads: u64,
    pub(crate) timing_events_created: u64,
    pub(crate) timing_events_recorded: u64,
    pub(crate) capturing: bool,
    pub(crate) capture_violations: u64,
    pub(crate) refuse_timing_events: bool,
}

pub(crate) struct Event {
    pub(crate) can_time: bool,
    pub(crate) completes: Option<Instant>,
}

pub(crate) fn device() -> MutexGuard<'static, Device> {
    static DEVICE: LazyLock<Mutex<Device>> = LazyLock::new(Mutex::default);
    DEVICE.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Device {
    pub(crate) fn new_handle(&mut self) -> usize {
        self.handles += 1;
        self.handles << 16
    }

    /// When work that is queued now would start.
    pub(crate) fn end_of(&mut self, stream: usize) -> &mut Instant {
        let stream = match stream {
            PER_THREAD_STREAM => THREAD.with(|thread| std::ptr::from_ref(thread).addr()),
            other => other,
        };
        let now = Instant::now();
        let end = self.streams.entry(stream).or_insert(now);
        *end = now.max(*end);
        end
    }

    pub(crate) fn launch(&mut self, stream: usize, time: Duration) {
        // Captured work goes into a graph, and does not run.
        if !self.capturing {
            *self.end_of(stream) += time;
            self.busy += time;
            self.launches += 1;
        }
    }

    /// For the libraries, which candle always puts on the per-thread stream.
    pub(crate) fn launch_here(&mut self, time: Duration) {
        self.launch(PER_THREAD_STREAM, time);
    }

    pub(crate) fn event(&mut self, handle: usize) -> Result<&mut Event, Failure> {
        self.events.get_mut(&handle).ok_or(INVALID_HANDLE)
    }

    /// During a capture, only a thread in the relaxed mode may ask about events.
    pub(crate) fn allow_query(&mut self) -> Result<(), Failure> {
        const RELAXED: u32 = 2;
        count_wait();
        if self.capturing && THREAD.with(|thread| thread.capture_mode.get()) != RELAXED {
            self.capture_violations += 1;
            return Err(CAPTURE_UNSUPPORTED);
        }
        Ok(())
    }
}

pub(crate) fn wait_until(instant: Instant) {
    count_wait();
    thread::sleep(instant.saturating_duration_since(Instant::now()));
}

pub(crate) fn wait_for(stream: usize) {
    let end = *device().end_of(stream);
    wait_until(end);
}

pub(crate) fn require_context() -> Result<(), Failure> {
    match THREAD.with(|thread| thread.context.get()) {
        0 => Err(INVALID_CONTEXT),
        _ => Ok(()),
    }
}

fn count_wait() {
    THREAD.with(|thread| thread.waits.set(thread.waits.get() + 1));
}
