//! The simulated device's state.

use std::cell::Cell;
use std::collections::{HashMap, VecDeque};
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use crate::memory::Memory;

/// A `CUresult` other than success.
pub(crate) type Failure = i32;
pub(crate) const INVALID_VALUE: Failure = 1;
pub(crate) const OUT_OF_MEMORY: Failure = 2;
pub(crate) const INVALID_DEVICE: Failure = 101;
pub(crate) const INVALID_CONTEXT: Failure = 201;
pub(crate) const INVALID_HANDLE: Failure = 400;
pub(crate) const NOT_READY: Failure = 600;
pub(crate) const NOT_SUPPORTED: Failure = 801;
pub(crate) const CAPTURE_UNSUPPORTED: Failure = 900;

/// `CU_STREAM_PER_THREAD`, which is another stream on each thread. candle and its libraries use it.
pub(crate) const PER_THREAD_STREAM: usize = 2;
/// A call that finds so many launches and events waiting blocks the host. NVIDIA documents only that
/// any call may block for want of resources ("API synchronization behavior"). Users measure about 1,000.
const QUEUE_ENTRIES: usize = 1024;
/// Many times what a launch costs the host, so that the host runs ahead.
const KERNEL: Duration = Duration::from_micros(100);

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
    /// When each stream will have done each thing that it was given.
    streams: HashMap<usize, VecDeque<Instant>>,
    pub(crate) events: HashMap<usize, Event>,
    pub(crate) memory: Memory,
    pub(crate) is_slice: bool,
    handles: usize,
    /// The time of a small kernel, if not the usual.
    pub(crate) kernel: Option<Duration>,
    pub(crate) longest_launch: Duration,
    /// Calls that found the queue full.
    pub(crate) blocked_calls: u64,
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

    /// What the stream has yet to do.
    fn queue(&mut self, stream: usize) -> &mut VecDeque<Instant> {
        let stream = match stream {
            PER_THREAD_STREAM => THREAD.with(|thread| std::ptr::from_ref(thread).addr()),
            other => other,
        };
        let (queue, now) = (self.streams.entry(stream).or_default(), Instant::now());
        while queue.pop_front_if(|end| *end <= now).is_some() {}
        queue
    }

    /// When work that is queued now would start.
    pub(crate) fn end_of(&mut self, stream: usize) -> Instant {
        self.queue(stream)
            .back()
            .copied()
            .unwrap_or_else(Instant::now)
    }

    /// Returns when it will be done.
    pub(crate) fn enqueue(&mut self, stream: usize, time: Duration) -> Instant {
        let end = self.end_of(stream) + time;
        self.queue(stream).push_back(end);
        self.busy += time;
        end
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

/// The device, once the stream's queue has room.
pub(crate) fn device_with_room(stream: usize) -> MutexGuard<'static, Device> {
    let mut device = device();
    let queue = device.queue(stream);
    if queue.len() < QUEUE_ENTRIES {
        return device;
    }
    let room = queue[0];
    device.blocked_calls += 1;
    drop(device);
    thread::sleep(room.saturating_duration_since(Instant::now()));
    self::device()
}

/// Queues work that takes so many small kernels' time, and `more`.
pub(crate) fn launch(stream: usize, kernels: f64, more: Duration) {
    let mut device = device_with_room(stream);
    // Captured work goes into a graph, and does not run.
    if !device.capturing {
        let time = device.kernel.unwrap_or(KERNEL).mul_f64(kernels) + more;
        device.enqueue(stream, time);
        device.launches += 1;
        device.longest_launch = device.longest_launch.max(time);
    }
}

pub(crate) fn wait_until(instant: Instant) {
    count_wait();
    thread::sleep(instant.saturating_duration_since(Instant::now()));
    device().memory.release();
}

pub(crate) fn wait_for(stream: usize) {
    let end = device().end_of(stream);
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
