//! The thread that reads the sensors and sends their readings as events. It has its own thread
//! because a driver can be slow to answer.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, SyncSender};
use std::thread::Thread;
use std::time::Duration;

use candle_meter_record::clock::{self, Instant};
use candle_meter_record::{Nanos, Sensor, Window};
use cpu_time::ThreadTime;

use crate::sensors::{self, FinishedWindow, SensorChoice, SensorReader, Usage};
use crate::warning::SensorWarning;

/// How often energy is recorded. Some GPUs lose energy from a counter that is read much more often.
const WINDOW: Duration = Duration::from_secs(1);
/// An hour of windows, in case the receiver stalls. Windows that do not fit become a gap.
const QUEUE_CAPACITY: usize = 3600;
/// How long the end of a run waits for a driver that hangs.
const STOP_TIMEOUT: Duration = Duration::from_secs(2);

/// A message from the sampler's thread.
#[derive(Clone, Debug, PartialEq)]
pub enum SamplerEvent {
    /// Describes a sensor. All of these come before the first window.
    Sensor(Sensor),
    /// About a second of readings, with one for each sensor.
    Window(Window),
    /// A problem with a sensor.
    SensorWarning(SensorWarning),
}

/// Reads the sensors until it is stopped or dropped.
pub struct Sampler {
    events: Receiver<SamplerEvent>,
    stop_guard: StopGuard,
}

/// Wakes and stops the thread when dropped.
struct StopGuard {
    thread: Thread,
    stopped: Arc<AtomicBool>,
}

impl Drop for StopGuard {
    fn drop(&mut self) {
        self.stopped.store(true, Relaxed);
        clock::unpark_to_end(&self.thread);
    }
}

impl Sampler {
    /// Starts the thread and returns at once. Times count from `origin`.
    pub fn start(choice: SensorChoice, origin: Instant) -> io::Result<Self> {
        let (sender, events) = mpsc::sync_channel(QUEUE_CAPACITY);
        let stopped = Arc::<AtomicBool>::default();
        let sampling = SamplingLoop {
            period: choice.period,
            origin,
            sender,
            stopped: stopped.clone(),
        };
        let handle = clock::spawn("candle-meter-power", move || {
            sensors::with_sensors(&choice, |readers, warnings| sampling.run(readers, warnings));
        })?;
        let thread = handle.thread().clone();
        let stop_guard = StopGuard { thread, stopped };
        Ok(Self { events, stop_guard })
    }

    /// The events that have arrived since the last call.
    pub fn events(&self) -> impl Iterator<Item = SamplerEvent> {
        self.events.try_iter()
    }

    /// Ends the current window now, stops the thread, and returns the remaining events.
    pub fn stop(self) -> Vec<SamplerEvent> {
        drop(self.stop_guard);
        let mut events = Vec::new();
        loop {
            match self.events.recv_timeout(STOP_TIMEOUT) {
                Ok(event) => events.push(event),
                Err(RecvTimeoutError::Disconnected) => return events,
                Err(RecvTimeoutError::Timeout) => break,
            }
        }
        events.push(SamplerEvent::SensorWarning(SensorWarning::Gap {
            sensor: "the run".into(),
            cause: "a sensor did not answer in time".into(),
        }));
        events
    }
}

/// The state of the sampler's thread.
struct SamplingLoop {
    period: Duration,
    origin: Instant,
    sender: SyncSender<SamplerEvent>,
    stopped: Arc<AtomicBool>,
}

impl SamplingLoop {
    fn run(&self, readers: &mut [Box<dyn SensorReader + '_>], mut warnings: Vec<SensorWarning>) {
        for reader in &*readers {
            self.send(SamplerEvent::Sensor(reader.describe()));
        }
        let (mut start, mut usage) = (clock::now(), Usage::now());
        let mut own_time = thread_cpu();
        for reader in &mut *readers {
            reader.start(start);
        }
        self.send_warnings(&mut warnings);
        loop {
            let (ticks, end, is_last) = self.tick_through_window(readers, start);
            let before = std::mem::replace(&mut usage, Usage::now());
            let window = FinishedWindow {
                ticks: &ticks,
                end,
                is_last,
                process_cpu: usage.cpu_since(&before),
                resident_bytes: usage.resident_bytes,
            };
            let readings = readers
                .iter_mut()
                .map(|reader| reader.end_window(&window, &mut warnings))
                .collect();
            let own_before = std::mem::replace(&mut own_time, thread_cpu());
            self.send(SamplerEvent::Window(Window {
                start_ns: (start - self.origin).into(),
                readings,
                process_cpu_ns: window.process_cpu,
                sampler_cpu_ns: own_time.zip(own_before).map(|(now, before)| now - before),
                resident_bytes: usage.resident_bytes,
                ticks_ns: ticks,
            }));
            self.send_warnings(&mut warnings);
            if is_last {
                return;
            }
            start = end;
        }
    }

    /// Runs one window's ticks. Returns their lengths, the time when the last one ended, and
    /// whether the run ended with it.
    fn tick_through_window(
        &self,
        readers: &mut [Box<dyn SensorReader + '_>],
        start: Instant,
    ) -> (Vec<Nanos>, Instant, bool) {
        let (mut ticks, mut last) = (Vec::new(), start);
        loop {
            let is_last = self.wait_for_tick();
            let now = clock::now();
            let tick = Nanos::from(now - std::mem::replace(&mut last, now));
            readers.iter_mut().for_each(|reader| reader.tick(tick));
            ticks.push(tick);
            if is_last || now - start + self.period / 2 >= WINDOW {
                return (ticks, now, is_last);
            }
        }
    }

    /// Sleeps until the next tick. Returns `true` if the sampler was stopped first.
    fn wait_for_tick(&self) -> bool {
        // Ticks are aligned to multiples of the period. If they drifted, they would miss sensor
        // updates.
        let now = clock::now();
        let into_period = (now - self.origin).as_nanos() % self.period.as_nanos();
        let deadline = now + (self.period - Duration::from_nanos(into_period as u64));
        while !self.stopped.load(Relaxed) {
            match deadline.saturating_duration_since(clock::now()) {
                Duration::ZERO => return false,
                wait => clock::park_timeout(wait),
            }
        }
        true
    }

    fn send_warnings(&self, warnings: &mut Vec<SensorWarning>) {
        for warning in warnings.drain(..) {
            self.send(SamplerEvent::SensorWarning(warning));
        }
    }

    /// Never blocks: the event is dropped if the queue is full.
    fn send(&self, event: SamplerEvent) {
        let _ = self.sender.try_send(event);
    }
}

fn thread_cpu() -> Option<Nanos> {
    Some(ThreadTime::try_now().ok()?.as_duration().into())
}
